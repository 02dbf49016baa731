"""A sweep's command, taken apart: what varies, what every job gets, and what is for Hydra."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override, ValueType

from alignlib.config import paths
from alignlib.config.compose.overrides import is_for_hydra, is_for_sweep, parse_override, text_of
from alignlib.config.compose.request import Request
from alignlib.core.bounds import Count
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree, flatten
from alignlib.core.validation import validated

# A job is the same one when these change, and so goes on where it was.
INCIDENTAL = re.compile(
    r"(stages\.[\w-]+\.)?((parallel|log|checkpoint)(\..*)?|train\.(max_\w+|epochs|micro_batch_tokens))|output_dir"
)


@dataclass
class SweepSettings:
    metric: str | None = None  # what a job returns to Hydra, and what the table is sorted by
    best_is: Literal["highest", "lowest"] | None = None  # by default what the metric's name suggests
    jobs: Count | None = None  # the most at once; by default as many as the GPUs allow, or 1 on a CPU


@dataclass(frozen=True)
class SweepRequest:
    common: Request
    swept: list[Override]
    settings: SweepSettings
    hydra: Tree  # from the file
    hydra_words: list[str]  # from the command
    plugins: dict[str, str]  # Hydra's groups, such as hydra/sweeper

    @classmethod
    def of(cls, request: Request) -> "SweepRequest":
        experiment, typed = request.experiment(), {each.key_or_group: each for each in request.overrides}
        hydra, own = (experiment.values.get(key) or {} for key in ("hydra", "sweep"))
        if not (isinstance(hydra, dict) and isinstance(own, dict)):
            raise UserError("hydra and sweep are sections, as in `sweep: {metric: eval/reward}`.")
        plugins = {group: name for group, name in experiment.choices.items() if group.startswith("hydra/")}
        plugins |= {
            f"hydra/{key}": hydra.pop(key) for key in ("sweeper", "launcher") if isinstance(hydra.get(key), str)
        }
        listed = (hydra.get("sweeper") or {}).pop("params", None) or {}
        if not isinstance(listed, dict):
            raise UserError("hydra.sweeper.params must give each key its values, as in `optimizer.lr: 1e-6,1e-5`.")
        overrides = [
            _listed(key, values, experiment.folders[0])
            for key, values in flatten(listed).items()
            if key.lstrip("+") not in typed
        ]
        overrides += [each for each in request.overrides if not is_for_sweep(each)]
        swept = list(filter(Override.is_sweep_override, overrides))
        for override in filter(lambda each: each.value_type is ValueType.GLOB_CHOICE_SWEEP, swept):
            raise UserError(f"{override.input_line}: list the presets, with commas between them.")
        if any(each.key_or_group == "output_dir" for each in swept):
            raise UserError("output_dir cannot be swept: it is the folder that holds all the jobs.")
        own |= {key.removeprefix("sweep."): each.value() for key, each in typed.items() if key.startswith("sweep.")}
        return cls(
            replace(request, overrides=[each for each in overrides if each not in swept]),
            swept,
            validated("sweep", SweepSettings, own),
            hydra,
            [str(each.input_line) for key, each in typed.items() if key.startswith("hydra.")],
            plugins | {key: text_of(each) for key, each in typed.items() if is_for_hydra(each) and "/" in key},
        )

    @property
    def is_grid(self) -> bool:
        return self.plugins.get("hydra/sweeper", "basic") == "basic"

    def job(self, words: Sequence[str]) -> Request:
        return replace(self.common, overrides=[*self.common.overrides, *map(parse_override, words)])

    def known_jobs(self) -> list[Request]:
        """All of a grid. Of a search, one at the start of each range."""
        ranges = [each for each in self.swept if each.is_interval_sweep()]
        if ranges and self.is_grid:
            raise UserError(f"{ranges[0].input_line} is no list. List the values, or add hydra/sweeper=optuna.")
        starts = [f"{each.key_or_group}={each.value().start}" for each in ranges]  # type: ignore[union-attr]
        grid = BasicSweeper.split_arguments([each for each in self.swept if each not in ranges], None)[0]
        return [self.job([*words, *starts]) for words in grid[: None if self.is_grid else 1]]

    def identity(self, words: Sequence[str]) -> list[str]:
        lasting = [each for each in self.common.overrides if not INCIDENTAL.fullmatch(each.key_or_group)]
        overrides = (*map(parse_override, words), *lasting)  # so that 1e-5 and 0.00001 are one job
        return sorted(f"{each.key_or_group}={'~' if each.is_delete() else text_of(each)}" for each in overrides)

    def folder(self) -> Path:
        """By default it follows from the command, so that the same command finds its jobs again."""
        if given := self.common.output_dir():
            return given
        swept = sorted(each.key_or_group for each in self.swept)
        command = [swept, self.identity([]), [file.name for file in self.common.files]]
        usual = self.common.experiment().output_dir or Path("runs/sweep")
        return usual.with_name(f"{usual.name}-{hashlib.sha256(ascii(command).encode()).hexdigest()[:8]}")


def _listed(key: str, values: Any, folder: Path) -> Override:
    """An entry of a file's grid. Its paths are looked for beside the file, as the file's others are."""
    override, last = parse_override(f"{key}={values}"), key.rpartition(".")[2]
    if last not in paths.KEYS or not override.is_choice_sweep():
        return override
    trees = {str(number): {last: value} for number, value in enumerate(override.sweep_iterator())}
    paths.anchor(trees, folder)
    return parse_override(f"{key}=" + ",".join(repr(each[last]) for each in trees.values()))
