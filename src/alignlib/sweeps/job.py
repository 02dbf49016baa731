"""One job of a sweep, as Hydra's launchers call it."""

import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from alignlib.cli.train import train
from alignlib.core import storage
from alignlib.core.errors import Interrupted, RunError, UserError, first_line
from alignlib.core.secrets import redact_file, redacted
from alignlib.distributed.ranks import is_launched
from alignlib.launch.workers import count_devices
from alignlib.planning.dry_run import checked
from alignlib.reporting.redirect import redirect_output
from alignlib.reporting.terminal import printable
from alignlib.store.results import Result, ranking_metric
from alignlib.store.sweep_folder import SweepFolder
from alignlib.sweeps.request import SweepRequest
from alignlib.sweeps.side_by_side import Devices, side_by_side


@dataclass
class SweepJob:
    sweep: SweepRequest
    folder: SweepFolder
    attempt: str  # tells this command's jobs from those of an earlier one
    beside_others: bool = False

    def __call__(self, _: DictConfig) -> float | None:
        """Returns the metric. A failure is noted and not raised, so that every sweeper goes on with the others."""
        words = HydraConfig.get().overrides.task
        ((number, label),) = self._enter([words])
        print(printable(f"{label} starts" if self.beside_others else f"\n{label}"), flush=True)
        try:
            metric, value = self._train(words, number)
        except Interrupted as interruption:
            if interruption.status == 128 + signal.SIGUSR2 and callable(signal.getsignal(signal.SIGUSR2)):
                signal.raise_signal(signal.SIGUSR2)  # submitit requeues the job, which has now saved
            raise
        except Exception as error:
            known = isinstance(error, UserError | RunError)
            self._fail(number, label, str(error) if known else f"{type(error).__name__}: {first_line(error)}")
            return None
        self.folder.note(number, status="finished")
        print(printable(f"{label} has finished" + ("" if value is None else f": {metric} {value:.4g}")), flush=True)
        return value

    def _enter(self, jobs: Sequence[Sequence[str]]) -> list[tuple[int, str]]:
        """Each job's number and label."""
        numbers = self.folder.numbers([self.sweep.identity(words) for words in jobs])
        labels = [
            f"Job {at} ({' '.join(word.lstrip('+') for word in words)})"
            for at, words in zip(numbers, jobs, strict=True)
        ]
        for number, label in zip(numbers, labels, strict=True):
            self.folder.note(number, label=label, attempt=self.attempt, status="unfinished", error=None, result="")
        return list(zip(numbers, labels, strict=True))

    def _fail(self, number: int, label: str, error: str) -> None:
        print(printable(f"{label} failed: {error}"), file=sys.stderr, flush=True)
        self.folder.note(number, status="failed", error=redacted(error))

    def _train(self, words: Sequence[str], number: int) -> tuple[str, float | None]:
        path, log = self.folder.path / str(number), self.folder.path / f"{number}.log"
        request = replace(self.sweep.job(words), group=self.folder.path.name).with_values({"output_dir": str(path)})
        with ExitStack() as stack:
            if not is_launched():  # a search may try the same values twice at once
                stack.enter_context(storage.one_at_a_time(path, "output_dir"))
            if self.beside_others:
                stack.callback(redact_file, log)
                stack.enter_context(redirect_output(log))
            last = train(request, more_follows=True)
        self.folder.note(number, result=str(last.relative_to(path)))
        result = Result.read(last)
        metric = ranking_metric([result], self.sweep.settings.metric, "sweep.metric")
        return metric, result.final.get(metric)

    def launch_here(self, launch: Callable[..., Any], jobs: Sequence[Sequence[str]], first: int) -> list[Any]:
        """`launch` is Hydra's own, which runs its jobs one after another."""
        entered = self._enter(jobs)  # in order, whichever starts first
        devices = Devices.here(self.sweep.settings.jobs)
        work = [(self._ranks(words), partial(launch, [words], first + at)) for at, words in enumerate(jobs)]
        self.beside_others = devices.allow_two(work)
        if not self.beside_others:
            return [job()[0] for _, job in work]
        returns = side_by_side(work, devices, lambda at: self._fail(*entered[at], "Its process was killed."))
        return [each[0] if each else JobReturn(status=JobStatus.COMPLETED) for each in returns]

    def _ranks(self, words: Sequence[str]) -> int:
        try:
            return max(count_devices(config.parallel) for config in checked(self.sweep.job(words)))
        except UserError:
            return 1  # the job says what is wrong
