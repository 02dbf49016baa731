"""Launching a sweep's jobs, and running each one."""

import signal
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from alignlib.core import storage
from alignlib.core.errors import Interrupted, RunError, UserError, first_line
from alignlib.core.secrets import redact_file, redacted
from alignlib.distributed.ranks import is_launched
from alignlib.engines.settings import ParallelSettings
from alignlib.launch.stages import train_stages
from alignlib.launch.workers import count_devices
from alignlib.planning.dry_run import checked
from alignlib.reporting.redirect import redirect_output
from alignlib.reporting.terminal import printable
from alignlib.store.results import Result, ranking_metric
from alignlib.store.sweep_folder import Entry, SweepFolder
from alignlib.sweeps.request import SweepRequest, Words
from alignlib.sweeps.side_by_side import Devices, Work, side_by_side


@dataclass
class JobRunner:
    """Runs the jobs of one `alignlib -m` command, which makes it and gives it to Hydra as the task function.

    `launch` gets each batch of jobs in the command's own process. Hydra's launcher then calls the runner once for each
    job, perhaps as a pickled copy on another node, so a job reports how it ended through sweep.json.
    """

    sweep: SweepRequest
    folder: SweepFolder
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)  # tells this command's jobs from an earlier one's
    is_side_by_side: bool = False  # then each job prints to a log of its own
    layouts: dict[tuple[str, ...], list[ParallelSettings]] = field(default_factory=dict)  # of checked jobs' stages

    def check(self, words: Words) -> list[ParallelSettings]:
        """Raises a job's mistakes as a `UserError`, or returns the layout of each of its stages."""
        if tuple(words) not in self.layouts:
            self.layouts[tuple(words)] = [config.parallel for config in checked(self.sweep.job(words))]
        return self.layouts[tuple(words)]

    def launch(self, launcher: Launcher, jobs: Sequence[Words], first_index: int) -> Sequence[JobReturn]:
        """Numbers a batch of jobs, and has `launcher` run them. `first_index` is Hydra's index of the first."""
        # Numbers are given here, in the sweeper's order, because a queue may start the jobs in any order.
        numbers = self.folder.numbers([self.sweep.identity(words) for words in jobs])
        if self.sweep.names_launcher:
            return launcher.launch(jobs, first_index)
        for number, words in zip(numbers, jobs, strict=True):
            self._note_unfinished(number, words)  # a job whose process dies early must still be reported

        # Hydra's basic launcher runs its jobs in turn, so it is given one at a time.
        work = [
            Work(self._count_ranks(words), partial(launcher.launch, [words], index))
            for index, words in enumerate(jobs, first_index)
        ]
        devices = Devices.here(self.sweep.settings.jobs)
        self.is_side_by_side = devices.allow_two(work)
        if not self.is_side_by_side:
            return [job.run()[0] for job in work]
        returns = side_by_side(work, devices, lambda at: self._fail(numbers[at], jobs[at], "Its process was killed."))
        return [each[0] if each else JobReturn(status=JobStatus.COMPLETED) for each in returns]

    def __call__(self, _: DictConfig) -> float | None:
        """Runs the job that Hydra has started, and returns its metric.

        A failure is noted and not raised, so that every sweeper goes on with the other jobs.
        """
        words = list(HydraConfig.get().overrides.task)
        (number,) = self.folder.numbers([self.sweep.identity(words)])
        self._note_unfinished(number, words)
        label = _label(number, words)
        print(printable(f"{label} starts" if self.is_side_by_side else f"\n{label}"), flush=True)
        try:
            metric, value = self._train(number, words)
        except Interrupted as interruption:
            if interruption.status == 128 + signal.SIGUSR2 and callable(signal.getsignal(signal.SIGUSR2)):
                signal.raise_signal(signal.SIGUSR2)  # the run has saved, so submitit's handler may now requeue it
            raise
        except Exception as error:
            is_explained = isinstance(error, UserError | RunError)
            self._fail(number, words, str(error) if is_explained else f"{type(error).__name__}: {first_line(error)}")
            return None
        self.folder.note(number, status="finished")
        outcome = "" if value is None else f": {metric} {value:.4g}"
        print(printable(f"{label} has finished{outcome}"), flush=True)
        return value

    def entries(self) -> dict[int, Entry]:
        """What sweep.json says of the jobs that this command has taken up, by their numbers."""
        return {number: each for number, each in enumerate(self.folder.jobs()) if each.get("attempt") == self.attempt}

    def _train(self, number: int, words: Words) -> tuple[str, float | None]:
        """Trains a job's stages. Returns the name and the last value of the metric that ranks it."""
        path, log = self.folder.path / str(number), self.folder.path / f"{number}.log"
        request = replace(self.sweep.job(words), group=self.folder.path.name).with_values({"output_dir": str(path)})
        with ExitStack() as stack:
            if not is_launched():  # a search may try the same values twice at once
                stack.enter_context(storage.one_at_a_time(path, "output_dir"))
            if self.is_side_by_side:
                stack.callback(redact_file, log)
                stack.enter_context(redirect_output(log))
            checked(request)  # again, as this may be hours later and on another node
            last = train_stages(request, more_follows=True)
        self.folder.note(number, result=str(last.relative_to(path)))
        result = Result.read(last)
        metric = ranking_metric([result], self.sweep.settings.metric, "sweep.metric")
        return metric, result.final.get(metric)

    def _count_ranks(self, words: Words) -> int:
        try:
            return max(map(count_devices, self.check(words)))
        except UserError:
            return 1  # the job reports the mistake when it runs

    def _note_unfinished(self, number: int, words: Words) -> None:
        label = _label(number, words)
        self.folder.note(number, label=label, attempt=self.attempt, status="unfinished", error=None, result="")

    def _fail(self, number: int, words: Words, error: str) -> None:
        print(printable(f"{_label(number, words)} failed: {error}"), file=sys.stderr, flush=True)
        self.folder.note(number, status="failed", error=redacted(error))


def _label(number: int, words: Words) -> str:
    return f"Job {number} ({' '.join(word.lstrip('+') for word in words)})"
