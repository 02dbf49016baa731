"""Finding a sweep's mistakes before its first job starts, in a time that does not grow with the grid."""

import re
import time
from dataclasses import dataclass, field

from alignlib.config.config import Config
from alignlib.core.errors import Problem, UserError, suggest
from alignlib.engines.settings import ParallelSettings
from alignlib.launch.workers import count_devices
from alignlib.planning.dry_run import checked
from alignlib.sweeps.grid import Words
from alignlib.sweeps.request import SweepRequest
from alignlib.training.metric_names import MetricNames

EARLY_SECONDS = 4.0  # the jobs that this leaves unchecked are checked as they start
_SETS_LAYOUT = re.compile(r"\+*(stages\.[\w-]+\.)?(parallel|experiment|stage)\b")


@dataclass
class JobChecks:
    """Checks the jobs of one sweep, and remembers their layouts, by which they get their devices."""

    sweep: SweepRequest
    layouts: dict[tuple[str, ...], list[ParallelSettings]] = field(default_factory=dict)  # of each stage, by words

    def check_early(self) -> int:
        """Raises the mistakes of the first faulty job that it finds. Returns the number of jobs that it checked."""
        jobs, deadline = self.sweep.grid().new_values_first(), None
        for count, words in enumerate(jobs):
            if deadline and time.monotonic() > deadline:
                return count
            self._check(words)
            deadline = deadline or time.monotonic() + EARLY_SECONDS  # the first may import a slow plugin
        return len(jobs)

    def count_ranks(self, words: Words) -> int:
        """The number of workers that a job starts. An unchecked one is taken to be like any with its layout's words."""
        try:
            layouts = self.layouts.get(tuple(words)) or self.layouts.get(_layout_words(words)) or self._check(words)
            return max(map(count_devices, layouts))
        except UserError:
            return 1  # the job reports the mistake when it runs

    def _check(self, words: Words) -> list[ParallelSettings]:
        configs = checked(self.sweep.job(words))
        check_metric(self.sweep.settings.metric, configs[-1])
        layouts = self.layouts[tuple(words)] = [config.parallel for config in configs]
        self.layouts.setdefault(_layout_words(words), layouts)
        return layouts


def check_metric(metric: str | None, config: Config) -> None:
    """Refuses a `sweep.metric` that the run which gives a job's result cannot log."""
    names = MetricNames.of(config)
    if metric and not names.may_include(metric):
        algorithm = config.tree["algorithm"]["name"]
        if measurer := names.measurer_of(metric):
            advice = f"Add {measurer} to eval.metrics."
        else:
            advice = suggest(metric, names.known)
        raise Problem("sweep.metric", f"sweep.metric: {metric} is not a metric of this {algorithm} run. {advice}")


def _layout_words(words: Words) -> tuple[str, ...]:
    return tuple(filter(_SETS_LAYOUT.match, words))
