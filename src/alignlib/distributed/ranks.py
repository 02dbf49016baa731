"""The processes of a run, and the exchange of small values among them."""

from __future__ import annotations

import atexit
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from alignlib.core.clock import Clock
from alignlib.core.errors import RunError, UserError
from alignlib.core.lazy import torch
from alignlib.distributed.gpus import refuse_shared_gpus, take_gpu
from alignlib.distributed.mesh import Mesh

Value = TypeVar("Value")

STORE_VARIABLE = "ALIGNLIB_STORE"  # a file through which our own workers meet, so that no port is opened for it
LOOPBACK_ONLY = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
LONGEST_WAIT = timedelta(hours=2)  # one rank may be hashing or writing a large model; a failure is noticed otherwise


def is_launched() -> bool:
    """Whether a launcher made this process one rank of a run. Under Slurm, this also sets torch's variables."""
    environ = os.environ
    if "RANK" not in environ and int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        if "MASTER_ADDR" not in environ:
            # The first host of a list such as gpu[03-05,09],login1.
            first = re.match(r"(?:[^,\[]|\[[^]]*])*", environ["SLURM_STEP_NODELIST"])
            environ["MASTER_ADDR"] = re.sub(r"\[(\d+)[^]]*]", r"\1", first[0] if first else "")
        environ.setdefault("MASTER_PORT", str(20_000 + int(environ["SLURM_JOB_ID"]) % 10_000))
        environ.update(RANK=environ["SLURM_PROCID"], LOCAL_RANK=environ["SLURM_LOCALID"])
        environ["WORLD_SIZE"] = environ["SLURM_STEP_NUM_TASKS"]
        if alike := re.fullmatch(r"(\d+)(\(x\d+\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
            environ["LOCAL_WORLD_SIZE"] = alike[1]
    return "RANK" in environ


@dataclass(frozen=True)
class Ranks:
    """This process among all those of a run. Every rank must call a method that exchanges values."""

    device: torch.device
    rank: int = 0
    size: int = 1
    clock: Clock = field(default_factory=Clock, compare=False)

    @classmethod
    def join(cls) -> Ranks:
        """Picks this process's device, and connects to any other ranks that a launcher started."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        device = take_gpu() if torch.cuda.is_available() else torch.device("cpu")
        ranks = cls(device, rank, size)
        if size > 1:
            ranks.connect()
            if device.type == "cuda":
                refuse_shared_gpus(device, rank, size)
        return ranks

    def connect(self) -> None:
        """Starts the process group, which DeepSpeed needs even on one rank."""
        os.environ.setdefault("LOCAL_RANK", "0")
        if not torch.distributed.is_initialized():
            self._start_group()
        _lengthen_waits()

    def _start_group(self) -> None:
        distributed = torch.distributed
        store: Any = None
        if self.size == 1:
            os.environ.update(LOOPBACK_ONLY)
            store = distributed.HashStore()
        elif STORE_VARIABLE in os.environ:
            store = distributed.FileStore(os.environ[STORE_VARIABLE], self.size)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=LONGEST_WAIT)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def mesh(self, tensor_parallel: int, sequence_parallel: int = 1, pipeline: int = 1) -> Mesh:
        return Mesh(self.rank, self.size, tensor_parallel, sequence_parallel, pipeline)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.clock.phase("waiting"):
            torch.distributed.all_gather_object(values, value)
        return values

    def any(self, flag: bool) -> bool:
        """Whether the flag is true on any rank."""
        return self.any_of(flag)[0]

    def any_of(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is true on any rank."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(list(map(int, flags)), device=self.device)
        with self.clock.phase("waiting"):
            torch.distributed.all_reduce(counts)
        return list(map(bool, counts.tolist()))

    def on_main(self, action: Callable[[], Value]) -> Value:
        """Runs `action` on the main rank alone. Every rank gets its result, or raises its error: see `_attempt`."""
        if self.size == 1:
            return action()
        outcome = [_attempt(action, self.rank) if self.is_main else None]
        with self.clock.phase("waiting"):
            torch.distributed.broadcast_object_list(outcome, 0)
        self.any(False)  # NCCL only queues a broadcast, and the main rank must not exit before the others have it
        return _result(outcome[0])

    def on_each(self, action: Callable[[], Value]) -> list[Value]:
        """Runs `action`, which may use no collective, on every rank. All get every result, or raise the first error."""
        if self.size == 1:
            return [action()]
        return [_result(outcome) for outcome in self.gather(_attempt(action, self.rank))]

    def merge(self, mine: dict[int, Value]) -> Sequence[Value]:
        """The results of all rows in order, from each rank's results by row index."""
        merged = {index: value for share in self.gather(mine) for index, value in share.items()}
        return [merged[index] for index in range(len(merged))]


class DiskError(OSError):
    """The `OSError` of one `rank`, as every rank raises it."""

    rank: int


def _attempt(action: Callable[[], Any], rank: int) -> Any:
    """An action's result, or its error in a form that can be sent. Any other error ends the run from this rank."""
    try:
        return action()
    except (UserError, RunError) as error:
        return error
    except OSError as error:
        # Not the error itself, since a library's own kind may not unpickle.
        failure = DiskError(error.errno, error.strerror, error.filename) if error.errno else DiskError(str(error))
        failure.rank = rank
        failure.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        return failure


def _result(outcome: Any) -> Any:
    if isinstance(outcome, UserError | RunError | DiskError):
        raise outcome
    return outcome


def _lengthen_waits() -> None:
    """Gives `LONGEST_WAIT` to every process group, present and future, and to the store.

    DeepSpeed makes its groups with torch's default, which is ten minutes on NCCL. A group's first collective also
    waits in the store, whose own default is five.
    """
    c10d = torch.distributed.distributed_c10d
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = LONGEST_WAIT  # type: ignore[attr-defined]
    c10d._get_default_store().set_timeout(LONGEST_WAIT)
    for group in c10d._world.pg_map:  # a user's script may have made these
        c10d._set_pg_timeout(LONGEST_WAIT, group)
