"""`generator.sync=nccl`: vLLM's own transfer of weights between GPUs. It has never run on one.

The main rank is rank 0 of one NCCL group with every server's workers. They meet by NCCL's unique id, so neither side
opens a store. Each side blocks until the other has come, which is why the servers are asked from other threads.
"""

import base64
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from alignlib.generation.generator import GeneratorFailure
from alignlib.generation.vllm.api import Server, ServerError
from alignlib.generation.vllm.keeper import Shipment

BUCKET_BYTES = 2**29  # of the tensors that one request announces
UNIQUE_ID = "0"  # the key under which torch's first NCCL communicator leaves its id


def open_group(store: Any, size: int, timeout: timedelta) -> Any:
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout  # as torch's own `new_group` sets it
    return torch.distributed.ProcessGroupNCCL(store, 0, size, options)


class NcclSender:
    """Broadcasts weights from `device` to the servers. Only the main rank has one."""

    def __init__(self, servers: Sequence[Server], device: torch.device) -> None:
        self.servers, self.device = servers, device
        self._group: Any = None

    def send(self, tensors: Iterable[tuple[str, Tensor]], shipment: Shipment) -> None:
        """`tensors` are named as in a model's files."""
        try:
            self._group = self._group or self._connect()
            for server in self.servers:
                server.set_label(shipment.label_while_loading)
                server.post("/start_weight_update")
            for bucket in _buckets(tensors):
                self._broadcast(bucket)
            for server in self.servers:
                server.post("/finish_weight_update", {})
                server.forget_prefixes()
                server.set_label(shipment.label)
        except (ServerError, torch.distributed.DistError) as error:
            raise GeneratorFailure(
                f"The weights could not be sent by NCCL: {error}. Check that each server was started with "
                """--weight-transfer-config '{"backend": "nccl"}', or use generator.sync=folder."""
            ) from error

    def _connect(self) -> Any:
        *offsets, size = itertools.accumulate((server.workers() for server in self.servers), initial=1)
        store, timeout = torch.distributed.HashStore(), timedelta(seconds=self.servers[0].timeout)
        store.set_timeout(timeout)

        def join(server: Server) -> None:
            unique_id = base64.b64encode(store.get(UNIQUE_ID)).decode()
            place = {"rank_offset": offsets[self.servers.index(server)], "world_size": size}
            info = {"nccl_unique_id_b64": unique_id, **place, "packed": False}
            server.post("/init_weight_transfer_engine", {"init_info": info})

        with self._meanwhile(join):
            group = open_group(store, size, timeout)
            group.allreduce([torch.zeros(1, device=self.device)]).wait()  # vLLM's workers begin with one too
        return group

    def _broadcast(self, bucket: dict[str, Tensor]) -> None:
        info = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.values()],
        }
        with self._meanwhile(lambda server: server.post("/update_weights", {"update_info": info})):
            for tensor in bucket.values():
                self._group.broadcast([tensor.to(self.device).contiguous()]).wait()  # from rank 0

    @contextmanager
    def _meanwhile(self, ask: Callable[[Server], object]) -> Iterator[None]:
        with ThreadPoolExecutor(len(self.servers)) as threads:
            answers = threads.map(ask, self.servers)
            yield
            list(answers)


def _buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    for name, tensor in tensors:
        bucket[name] = tensor
        if sum(each.nbytes for each in bucket.values()) >= BUCKET_BYTES:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket
