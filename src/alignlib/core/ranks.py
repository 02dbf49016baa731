"""The processes of a run, and the exchange of small values among them."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from alignlib.core.lazy import torch

Value = TypeVar("Value")

STORE_VARIABLE = "ALIGNLIB_STORE"  # a file through which our own workers meet, so that no port is opened for it


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> Ranks:
        """Meets the other processes that a launcher started, if there are any."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        ranks = cls(device, rank, size)
        if size > 1:
            ranks.connect()
        return ranks

    def connect(self) -> None:
        """Starts the process group, which DeepSpeed needs even on one rank."""
        distributed = torch.distributed
        os.environ.setdefault("LOCAL_RANK", "0")
        if distributed.is_initialized():
            return
        store: Any = None
        if self.size == 1:
            store = distributed.HashStore()
        elif STORE_VARIABLE in os.environ:
            store = distributed.FileStore(os.environ[STORE_VARIABLE], self.size)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return values

    def from_main(self, value: Value) -> Value:
        return self.gather(value)[0]

    def merge(self, mine: dict[int, Value]) -> Sequence[Value]:
        """The results of all rows in order, from each rank's results by row index."""
        merged = {index: value for share in self.gather(mine) for index, value in share.items()}
        return [merged[index] for index in range(len(merged))]
