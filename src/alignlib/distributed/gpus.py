"""Which GPU a rank takes, and the check that no other rank has the same one."""

from __future__ import annotations

import os
import socket
from collections import Counter

from alignlib.core.errors import UserError
from alignlib.core.lazy import torch


def take_gpu() -> torch.device:
    """Makes this rank's GPU the current device. A launcher may show a process all of a node's GPUs, or its own."""
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed takes this for the GPU's index
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def refuse_shared_gpus(device: torch.device, rank: int, size: int) -> None:
    """Raises on every rank if two have the same GPU. Every rank must call this, before any collective.

    Only a GPU's UUID tells one GPU for each task from one for all. The ranks compare them through the store at which
    they met, since NCCL's first collective would already fail.
    """
    store = torch.distributed.PrefixStore("alignlib-gpus", torch.distributed.distributed_c10d._get_default_store())
    uuid = torch.cuda.get_device_properties(device).uuid
    store.set(str(rank), f"{socket.gethostname()} {device.index} {uuid}")
    gpus = [gpu.decode() for gpu in store.multi_get([str(each) for each in range(size)])]
    shared, users = Counter(gpus).most_common(1)[0]
    if users == 1:
        return
    store.set(f"{rank} knows", "")
    if rank == 0:  # the store may live in this process, and the others still need it
        store.wait([f"{each} knows" for each in range(size)])
    node = shared.split()[0]
    on_node = [gpu for gpu in gpus if gpu.split()[0] == node]
    raise UserError(
        f"More processes were launched on {node} ({len(on_node)}) than they have GPUs ({len(set(on_node))}). Start one "
        "for each GPU, with torchrun's --nproc-per-node or Slurm's --ntasks-per-node, and check CUDA_VISIBLE_DEVICES."
    )
