"""Running jobs at the same time, each in a process that sees only its own devices."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from alignlib.core.errors import Interrupted
from alignlib.launch.supervisor import Child, Fork, supervising
from alignlib.launch.workers import count_gpus


class Work(NamedTuple):
    """A job to be given devices."""

    ranks: int  # the number of workers that it starts
    run: Callable[[], Any]


@dataclass
class Devices:
    """The slots that this node can lend to jobs. A slot is one GPU or, with no GPUs, one share of the CPU's cores."""

    gpus: list[str]  # as CUDA_VISIBLE_DEVICES names them
    most_jobs: int | None  # sweep.jobs

    @classmethod
    def here(cls, most_jobs: int | None) -> "Devices":
        count = count_gpus()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        return cls(visible.split(",")[:count], most_jobs)

    def __post_init__(self) -> None:
        cores, shares = sorted(os.sched_getaffinity(0)), self.most_jobs or 1
        self.free: list[Any] = list(self.gpus) or [cores[at % len(cores) :: shares] for at in range(shares)]

    def needed(self, job: Work) -> int:
        """The number of slots that a job takes: a GPU for each rank, or one share of the cores for all of them."""
        return job.ranks if self.gpus else 1

    def allow_two(self, jobs: Sequence[Work]) -> bool:
        """Whether any two of the jobs could run at the same time."""
        smallest = sorted(map(self.needed, jobs))[:2]
        return len(jobs) > 1 and self.most_jobs != 1 and sum(smallest) <= len(self.free)

    def take(self, job: Work) -> list[Any] | None:
        """Removes and returns the slots for a job, or returns None if too few are free."""
        count = self.needed(job)
        if count > len(self.free):
            return None
        slots, self.free = self.free[:count], self.free[count:]
        return slots

    def run_confined(self, job: Work, slots: list[Any]) -> Any:
        """Confines this process, and the workers that it will start, to `slots`. Then runs the job."""
        threads = len(os.sched_getaffinity(0)) // len(self.gpus) if self.gpus else len(slots[0]) // job.ranks
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads)))
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slots)
        else:
            os.sched_setaffinity(0, slots[0])
        return job.run()


def side_by_side(jobs: Sequence[Work], devices: Devices, on_death: Callable[[int], None]) -> list[Any]:
    """Starts the jobs in order, each as soon as it can have its devices, and returns what each one returned.

    If a job's process dies, `on_death` gets the job's index at once, and its result is None. After a stop request no
    job is started, and `Interrupted` is raised when the running ones have saved.
    """
    waiting, most = deque(jobs), devices.most_jobs or len(jobs)
    started: list[Fork] = []
    lent: dict[Child, tuple[int, list[Any]]] = {}  # the index and the slots of each running job
    with supervising() as supervisor:
        while lent or (waiting and not supervisor.stop_signal):
            may_start = waiting and len(lent) < most and not supervisor.stop_signal
            if may_start and (slots := devices.take(waiting[0])):
                started.append(supervisor.fork(partial(devices.run_confined, waiting.popleft(), slots)))
                lent[started[-1]] = len(started) - 1, slots
                continue
            for child in supervisor.wait():
                index, slots = lent.pop(child)
                devices.free += slots
                if child.status and not supervisor.stop_signal:
                    on_death(index)
    if supervisor.stop_signal:
        raise Interrupted(supervisor.stop_signal)
    return [child.result for child in started]
