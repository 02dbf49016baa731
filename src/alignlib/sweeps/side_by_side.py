"""Running jobs at the same time, each in a process that sees only its own devices."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from alignlib.core.errors import Interrupted
from alignlib.core.signals import STOP_SIGNALS, StopRequest, die_with_parent, handling
from alignlib.launch.workers import count_gpus

Work = tuple[int, Callable[[], Any]]  # the processes that it starts, and what it does


@dataclass
class Devices:
    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    most_jobs: int | None

    @classmethod
    def here(cls, most_jobs: int | None) -> "Devices":
        count = count_gpus()
        return cls(
            os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count], most_jobs
        )

    def __post_init__(self) -> None:
        cores, shares = sorted(os.sched_getaffinity(0)), self.most_jobs or 1
        self.free: list[Any] = list(self.gpus) or [cores[at % len(cores) :: shares] for at in range(shares)]

    def needed(self, ranks: int) -> int:
        """GPUs, or else one share of the cores."""
        return ranks if self.gpus else 1

    def allow_two(self, jobs: Sequence[Work]) -> bool:
        smallest = sorted(self.needed(ranks) for ranks, _ in jobs)[:2]
        return len(jobs) > 1 and self.most_jobs != 1 and sum(smallest) <= len(self.free)

    def confine(self, own: list[Any], ranks: int) -> None:
        cores = len(os.sched_getaffinity(0)) // len(self.gpus) if self.gpus else len(own[0]) // ranks
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores)))
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        else:
            os.sched_setaffinity(0, own[0])


def side_by_side(jobs: Sequence[Work], devices: Devices, died: Callable[[int], None]) -> list[Any]:
    """What each returned, or None if its process died. They start in order, as devices come free."""
    results: list[Any] = [None] * len(jobs)
    waiting, stop, passed_on = deque(enumerate(jobs)), StopRequest(patient=True), False
    running: dict[Any, tuple[int, Any, list[Any]]] = {}
    context, most = multiprocessing.get_context("fork"), devices.most_jobs or len(jobs)
    try:
        with handling(STOP_SIGNALS, stop):
            while running or (waiting and not stop.signal):
                count = devices.needed(waiting[0][1][0]) if waiting else 0
                if count and count <= len(devices.free) and len(running) < most and not stop.signal:
                    own, devices.free = devices.free[:count], devices.free[count:]
                    (index, job), (reader, writer) = waiting.popleft(), context.Pipe(duplex=False)
                    process = context.Process(target=_do, args=(job, devices, own, writer))
                    process.start()
                    writer.close()
                    running[reader] = index, process, own
                    continue
                if stop.signal and not passed_on:
                    passed_on = True
                    for _, process, _ in running.values():
                        process.terminate()
                ended: Any
                for ended in wait(list(running), timeout=0.2):
                    index, process, own = running.pop(ended)
                    with ended, suppress(EOFError):
                        results[index] = ended.recv()
                    process.join()
                    if process.exitcode and not stop.signal:
                        died(index)
                    devices.free += own
    finally:
        for _, process, _ in running.values():
            process.kill()
    if stop.signal:
        raise Interrupted(stop.signal)
    return results


def _do(job: Work, devices: Devices, own: list[Any], writer: Connection) -> None:
    die_with_parent()
    os.setsid()  # so that Ctrl-C reaches it once, through its parent
    devices.confine(own, job[0])
    with suppress(KeyboardInterrupt), handling(STOP_SIGNALS, StopRequest()):
        writer.send(job[1]())
    sys.stdout.flush()
