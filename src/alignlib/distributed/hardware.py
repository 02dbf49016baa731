"""The devices of a run, as far as planning needs to know them."""

import math
import socket
from dataclasses import dataclass

from alignlib.core.lazy import torch
from alignlib.distributed.ranks import Ranks


@dataclass(frozen=True)
class Hardware:
    """A description of the devices. A real job measures it, while `check` and `plan` describe any machine."""

    device_type: str  # `cuda` or `cpu`
    devices: int = 1  # over all nodes; on a CPU, processes
    memory: float = math.inf  # bytes in the smallest device
    has_bf16: bool = False
    host_memory: float = math.inf  # bytes of a node's own memory, for each of its ranks

    @classmethod
    def measure(cls, ranks: Ranks) -> "Hardware":
        """The hardware that these ranks run on. Every rank must call this."""
        import psutil

        neighbours = ranks.gather(socket.gethostname()).count(socket.gethostname())
        on_gpu = ranks.device.type == "cuda"
        host = psutil.virtual_memory().total / neighbours  # the ranks of one node share it
        memory = torch.cuda.get_device_properties(ranks.device).total_memory if on_gpu else host
        has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        return cls(ranks.device.type, ranks.size, min(ranks.gather(memory)), has_bf16, min(ranks.gather(host)))

    @classmethod
    def of_gpus(cls, devices: int, memory: float = math.inf, host_memory: float = math.inf) -> "Hardware":
        """A number of recent GPUs."""
        return cls("cuda", devices, memory, has_bf16=True, host_memory=host_memory)
