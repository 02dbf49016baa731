"""Launching a sweep's jobs, and running each one."""

import signal
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from alignlib.config.compose.request import Request
from alignlib.core import storage, urls
from alignlib.core.errors import Interrupted, RunError, UserError, first_line
from alignlib.core.secrets import redact_file, redacted
from alignlib.distributed.ranks import is_launched
from alignlib.launch.stages import train_stages
from alignlib.planning.destinations import check_later_stages
from alignlib.planning.dry_run import checked
from alignlib.reporting.redirect import redirect_output
from alignlib.reporting.terminal import printable
from alignlib.store.results import Result, ranking_metric
from alignlib.store.sweep_folder import Entry, SweepFolder
from alignlib.sweeps.checks import JobChecks, check_metric, shared_repository
from alignlib.sweeps.finished import JobFiles, has_stamp
from alignlib.sweeps.grid import Words
from alignlib.sweeps.request import SweepRequest
from alignlib.sweeps.side_by_side import Devices, Work, side_by_side


@dataclass
class JobRunner:
    """Runs the jobs of one `alignlib -m` command, which makes it and gives it to Hydra as the task function.

    `launch` gets each batch of jobs in the command's own process. Hydra's launcher then calls the runner once for each
    job, perhaps as a pickled copy on another node, so a job reports how it ended through sweep.json.
    """

    sweep: SweepRequest
    folder: SweepFolder
    checks: JobChecks
    total: int | None  # the number of a grid's jobs
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)  # tells this command's jobs from an earlier one's
    is_side_by_side: bool = False  # then each job prints to a log of its own
    taken: dict[int, Words] = field(default_factory=dict)  # this command's jobs so far, by their numbers
    skipped: set[int] = field(default_factory=set)  # those of them that an earlier command had finished

    def launch(self, launcher: Launcher, jobs: Sequence[Words], first_index: int) -> Sequence[JobReturn]:
        """Numbers a batch of jobs, and has `launcher` run the unfinished ones. Hydra counts from `first_index`."""
        self.folder.hide_queries()
        # Numbers are given here, in the sweeper's order, because a queue may start the jobs in any order.
        numbers = self.folder.numbers([self.sweep.identity(words) for words in jobs])
        self.taken |= dict(zip(numbers, jobs, strict=True))
        entries = self.folder.jobs()
        returns = {at: found for at, number in enumerate(numbers) if (found := self._skip(number, entries[number]))}
        if waiting := [at for at in range(len(jobs)) if at not in returns]:
            if self.sweep.names_launcher:
                ran = launcher.launch([jobs[at] for at in waiting], first_index)
            else:
                ran = self._run_here(launcher, numbers, first_index, waiting)
            returns |= dict(zip(waiting, ran, strict=True))
        return [returns[at] for at in range(len(jobs))]

    def __call__(self, _: DictConfig) -> float | None:
        """Runs the job that Hydra has started, and returns its metric.

        A failure is noted and not raised, so that every sweeper goes on with the other jobs.
        """
        words = list(HydraConfig.get().overrides.task)
        (number,) = self.folder.numbers([self.sweep.identity(words)])
        self.folder.note(number, **self._unfinished(number, words))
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
        print(printable(f"{label} has finished{_outcome(metric, value)} ({self.progress()})"), flush=True)
        return value

    def entries(self) -> dict[int, Entry]:
        """What sweep.json says of this command's jobs, by their numbers. One that has not started is unfinished."""
        saved = self.folder.jobs()
        return {
            number: saved[number]
            if number in self.skipped or saved[number].get("attempt") == self.attempt
            else saved[number] | self._unfinished(number, words)
            for number, words in sorted(self.taken.copy().items())  # a copy, as another thread may be adding to it
        }

    def progress(self) -> str:
        """How many of the jobs have ended. A search's total is not known."""
        statuses = [entry["status"] for entry in self.entries().values()]
        ended = len(statuses) - statuses.count("unfinished")
        total = f" of {self.total:,}" if self.total else ""
        failures = f", {statuses.count('failed'):,} failed" if "failed" in statuses else ""
        return f"{ended:,}{total} done{failures}"

    def _skip(self, number: int, entry: Entry) -> JobReturn | None:
        """What a job returned to Hydra, if an earlier command finished it and nothing has changed since."""
        words = self.taken[number]
        if entry.get("status") != "finished" or not has_stamp(self._request(number, words), entry.get("stamp")):
            return None
        try:
            metric, value = self._measure(self.folder.path / str(number) / entry["result"])
        except UserError:
            return None  # the job reports the mistake when it runs
        self.skipped.add(number)
        print(printable(f"{_label(number, words)} had already finished{_outcome(metric, value)}"), flush=True)
        return JobReturn(overrides=list(words), status=JobStatus.COMPLETED, _return_value=value)

    def _run_here(
        self, launcher: Launcher, numbers: list[int], first_index: int, waiting: list[int]
    ) -> list[JobReturn]:
        """Runs the jobs at the `waiting` places of a batch on this node, side by side where its devices allow."""
        jobs = [self.taken[number] for number in numbers]
        # Hydra's basic launcher runs its jobs in turn, so it is given one at a time.
        work = [
            Work(self.checks.count_ranks(words), partial(launcher.launch, [words], index))
            for index, words in enumerate(jobs, first_index)
        ]
        devices = Devices.here(self.sweep.settings.jobs)
        # The finished jobs count too, so that one which is tried again alone keeps its log and its share of the cores.
        self.is_side_by_side = devices.allow_two(work)
        if not self.is_side_by_side:
            return [work[at].run()[0] for at in waiting]

        def on_death(place: int) -> None:
            self._fail(numbers[waiting[place]], jobs[waiting[place]], "Its process was killed.")

        returns = side_by_side([work[at] for at in waiting], devices, on_death)
        return [each[0] if each else JobReturn(status=JobStatus.COMPLETED) for each in returns]

    def _request(self, number: int, words: Words) -> Request:
        path = self.folder.path / str(number)
        return replace(self.sweep.job(words), group=self.folder.path.name).with_values({"output_dir": str(path)})

    def _train(self, number: int, words: Words) -> tuple[str, float | None]:
        """Trains a job's stages. Returns the name and the last value of the metric that ranks it."""
        path, log = self.folder.path / str(number), self.folder.path / f"{number}.log"
        request, stamp = self._request(number, words), None
        with ExitStack() as stack:
            if not is_launched():  # a search may try the same values twice at once
                stack.enter_context(storage.one_at_a_time(path, "output_dir"))
            if self.is_side_by_side:
                stack.callback(redact_file, log)
                stack.enter_context(redirect_output(log))
            started = time.time()
            configs = checked(request)  # now, as this may be hours after any early check, and on another node
            check_metric(self.sweep.settings.metric, configs[-1])
            if taken := self.folder.claim(number, [config.export.hub for config in configs if config.export.hub]):
                raise shared_repository(taken)  # the early checks may not have reached this job
            check_later_stages(configs)
            last = train_stages(request, more_follows=True)
            self.folder.note(number, result=str(last.relative_to(path)))
            if all(config.buffer_job == "both" for config in configs):  # or it is meant to stop and wait for rollouts
                files = JobFiles.of(request)
                files.check_results()
                stamp = files.stamp(started)
        measured = self._measure(last)
        self.folder.note(number, status="finished", stamp=stamp)
        return measured

    def _measure(self, run: Path) -> tuple[str, float | None]:
        result = Result.read(run)
        metric = ranking_metric([result], self.sweep.settings.metric, "sweep.metric")
        return metric, result.final.get(metric)

    def _unfinished(self, number: int, words: Words) -> Entry:
        label = _label(number, words)
        return {"label": label, "attempt": self.attempt, "status": "unfinished", "error": None, "result": ""}

    def _fail(self, number: int, words: Words, error: str) -> None:
        label, error = _label(number, words), redacted(error)
        print(printable(f"{label} failed: {error}"), file=sys.stderr, flush=True)
        self.folder.note(number, label=label, attempt=self.attempt, status="failed", error=error)


def _outcome(metric: str, value: float | None) -> str:
    return "" if value is None else f": {metric} {value:.4g}"


def _label(number: int, words: Words) -> str:
    return f"Job {number} ({' '.join(urls.hidden_in(word.lstrip('+')) for word in words)})"
