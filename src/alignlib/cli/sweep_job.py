"""One job of a sweep, as Hydra's launchers call it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from alignlib.cli.sweep_request import SweepRequest
from alignlib.cli.train import checked, train
from alignlib.core import disk
from alignlib.core.errors import RunError, UserError
from alignlib.core.ranks import is_launched
from alignlib.runs.chatter import output_to
from alignlib.runs.launch import count_devices
from alignlib.runs.results import Result, ranking_metric
from alignlib.runs.side_by_side import Devices, side_by_side
from alignlib.runs.sweep_folder import SweepFolder
from alignlib.runs.terminal import printable


@dataclass
class SweepJob:
    sweep: SweepRequest
    folder: SweepFolder
    attempt: str  # tells this command's jobs from those of an earlier one
    beside_others: bool = False

    def __call__(self, _: DictConfig) -> float | None:
        """Returns the metric. A failure is noted and not raised, so that every sweeper goes on with the others."""
        words = [word.lstrip("+") for word in HydraConfig.get().overrides.task]
        (number,) = self.folder.numbers([self.sweep.identity(words)])
        label, path = f"Job {number} ({' '.join(words)})", self.folder.path / str(number)
        print(printable(f"{label} starts" if self.beside_others else f"\n{label}"), flush=True)
        with ExitStack() as stack:
            if not is_launched():  # a search may try the same values twice at once
                stack.enter_context(disk.one_at_a_time(path, "output_dir"))
            self.folder.note(number, label=label, attempt=self.attempt, status="running", error=None)
            try:
                with output_to(self.folder.path / f"{number}.log" if self.beside_others else None):
                    metric, value = self._train(words, str(path))
            except (UserError, RunError) as error:
                self.folder.note(number, status="failed", error=str(error))
                print(printable(f"{label} failed: {error}"), file=sys.stderr, flush=True)
                return None
            self.folder.note(number, status="finished")
        print(printable(f"{label} has finished" + ("" if value is None else f": {metric} {value:.4g}")), flush=True)
        return value

    def _train(self, words: list[str], path: str) -> tuple[str, float | None]:
        request = self.sweep.job(words).with_values({"output_dir": path})
        if not any(
            stage.compose().get("log", {}).get("group") for name, stage in request.by_stage().items() if not name
        ):
            request = request.with_values({"log": {"group": self.folder.path.name}})
        result = Result.read(train(request))
        metric = ranking_metric([result], self.sweep.settings.metric, "sweep.metric")
        return metric, result.final.get(metric)

    def launch_here(self, launch: Callable[..., Any], jobs: Sequence[Sequence[str]], first: int) -> list[Any]:
        """`launch` is Hydra's own, which runs its jobs one after another."""
        self.folder.numbers([self.sweep.identity(words) for words in jobs])  # in order, whichever starts first
        devices = Devices.here(self.sweep.settings.jobs)
        work = [(self._ranks(words), partial(launch, [words], first + at)) for at, words in enumerate(jobs)]
        self.beside_others = devices.allow_two(work)
        returns = side_by_side(work, devices) if self.beside_others else [job() for _, job in work]
        return [each[0] if each else JobReturn(status=JobStatus.COMPLETED) for each in returns]

    def _ranks(self, words: Sequence[str]) -> int:
        try:
            return max(count_devices(config.parallel) for config in checked(self.sweep.job(words)))
        except UserError:
            return 1  # the job says what is wrong
