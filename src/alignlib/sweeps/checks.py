"""Finding a sweep's mistakes before its first job starts, in a time that does not grow with the grid."""

import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from alignlib.config.config import Config
from alignlib.config.settings import ExportSettings
from alignlib.core.errors import Problem, UserError, suggest
from alignlib.engines.settings import ParallelSettings
from alignlib.generation.settings import GeneratorSettings
from alignlib.launch.workers import count_devices, count_gpus
from alignlib.planning.dry_run import checked
from alignlib.sweeps.grid import Words
from alignlib.sweeps.request import SweepRequest
from alignlib.training.job import Job
from alignlib.training.metric_names import MetricNames

Layout = tuple[ParallelSettings, GeneratorSettings | None]  # the second if the job samples on vLLM

EARLY_SECONDS = 4.0  # the jobs that this leaves unchecked are checked as they start
_SETS_LAYOUT = re.compile(r"\+*(stages\.[\w-]+\.)?(parallel|generator|experiment|stage)\b")


@dataclass
class Repositories:
    """The hub repositories that a sweep's jobs push to, of which no two jobs may share one."""

    sweep: SweepRequest
    settings: dict[str, ExportSettings] = field(default_factory=dict)  # by the name in lower case, as the hub compares
    _jobs: dict[str, list[str]] = field(default_factory=dict)  # the identity of the job that has each

    def add(self, words: Words, configs: Sequence[Config]) -> None:
        """Adds the repositories of one job's stages, and refuses one that another job has."""
        for settings in (config.export for config in configs):
            if settings.hub:
                name, job = settings.hub.lower(), self.sweep.identity(words)
                self.settings.setdefault(name, settings)
                if self._jobs.setdefault(name, job) != job or self._is_same_throughout_search(words, settings.hub):
                    raise shared_repository(settings.hub)

    def _is_same_throughout_search(self, words: Words, name: str) -> bool:
        """Whether all of a search's jobs would push to `name`, since it is written out in full and is not swept."""
        if self.sweep.is_grid or any(each.key_or_group.endswith("export.hub") for each in self.sweep.swept):
            return False
        stages = self.sweep.job(words).by_stage().values()
        return any(stage.compose().get("export", {}).get("hub") == name for stage in stages)


def shared_repository(name: str) -> Problem:
    return Problem(
        "export.hub",
        f"export.hub: several jobs would overwrite each other in {name}. Put the swept keys in the name, as in "
        "'export.hub=me/model-${seed}', or remove it and push the best job with `alignlib export RUN --hub NAME`.",
    )


@dataclass
class JobChecks:
    """Checks the jobs of one sweep, and remembers their layouts, by which they get their devices."""

    sweep: SweepRequest
    layouts: dict[tuple[str, ...], list[Layout]] = field(default_factory=dict)  # of each stage, by words

    def __post_init__(self) -> None:
        self.repositories = Repositories(self.sweep)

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
        """The number of devices that a job takes. An unchecked one is taken to be like any with its layout's words."""
        try:
            layouts = self.layouts.get(tuple(words)) or self.layouts.get(_layout_words(words)) or self._check(words)
            return max(itertools.starmap(_devices_taken, layouts))
        except UserError:
            return 1  # the job reports the mistake when it runs

    def _check(self, words: Words) -> list[Layout]:
        configs = checked(self.sweep.job(words))
        check_metric(self.sweep.settings.metric, configs[-1])
        self.repositories.add(words, configs)
        layouts = self.layouts[tuple(words)] = [
            (config.parallel, config.generator if Job.for_training(config).uses_vllm(config) else None)
            for config in configs
        ]
        self.layouts.setdefault(_layout_words(words), layouts)
        return layouts


def _devices_taken(parallel: ParallelSettings, generator: GeneratorSettings | None) -> int:
    """A job's workers, and on GPUs those of its own servers too."""
    ranks, gpus = count_devices(parallel, generator), count_gpus()
    if not (gpus and generator and generator.starts_servers):
        return ranks
    servers = [index for server in generator.devices_of_servers(gpus, ranks) for index in server]
    if generator.sleep or isinstance(generator.devices, list):
        return max(ranks, max(servers) + 1)
    return ranks + len(servers)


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
