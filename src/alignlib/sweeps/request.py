"""A sweep's command, taken apart: what varies, what every job gets, and what is for Hydra."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override, ValueType

from alignlib.config import paths
from alignlib.config.changeable import may_change_in_sweep
from alignlib.config.compose.overrides import is_for_hydra, is_for_sweep, parse_override, text_of
from alignlib.config.compose.request import Request
from alignlib.config.limits import PastLimit
from alignlib.config.sweep_settings import SweepSettings
from alignlib.core.errors import Problem, UserError
from alignlib.core.trees import Tree, flatten
from alignlib.core.validation import validated
from alignlib.sweeps.grid import Grid, Words


@dataclass(frozen=True)
class SweepRequest:
    """What `alignlib -m` is asked to run. `SweepRequest.of` makes one from the command's `Request`.

    A sweep is a grid, whose jobs are all known at the start, or a search, whose sweeper picks them as it goes.
    """

    common: Request  # what every job gets
    swept: list[Override]  # the overrides that have several values
    settings: SweepSettings
    hydra: Tree  # the experiment file's `hydra` section
    hydra_words: list[str]  # the command's `hydra.KEY=VALUE` overrides
    plugins: dict[str, str]  # the choice for each of Hydra's own groups, such as hydra/sweeper

    @classmethod
    def of(cls, request: Request) -> "SweepRequest":
        experiment, typed = request.experiment(), {each.key_or_group: each for each in request.overrides}
        hydra, settings = (experiment.values.get(key) or {} for key in ("hydra", "sweep"))
        if not (isinstance(hydra, dict) and isinstance(settings, dict)):
            raise UserError("hydra and sweep are sections, as in `sweep: {metric: eval/reward}`.")

        plugins = {group: name for group, name in experiment.choices.items() if group.startswith("hydra/")}
        for kind in ("sweeper", "launcher"):
            if isinstance(hydra.get(kind), str):
                plugins[f"hydra/{kind}"] = hydra.pop(kind)
        plugins |= {key: text_of(each) for key, each in typed.items() if is_for_hydra(each) and "/" in key}
        if plugins.get("hydra/launcher") == "alignlib":  # the name of the default, which is not one of Hydra's
            del plugins["hydra/launcher"]

        try:
            overrides = [
                _grid_entry(key, values, experiment.folders[0])
                for key, values in _pop_grid(hydra).items()
                if key.lstrip("+") not in typed
            ]
        except PastLimit as error:
            raise UserError(f"{request.place}: {error}") from error
        overrides += [each for each in request.overrides if not is_for_sweep(each)]
        swept = [each for each in overrides if each.is_sweep_override()]
        _check_sweepable(swept)

        settings |= {key.removeprefix("sweep."): typed[key].value() for key in typed if key.startswith("sweep.")}
        return cls(
            common=replace(request, overrides=[each for each in overrides if each not in swept]),
            swept=swept,
            settings=validated("sweep", SweepSettings, settings),
            hydra=hydra,
            hydra_words=[str(each.input_line) for key, each in typed.items() if key.startswith("hydra.")],
            plugins=plugins,
        )

    @property
    def is_grid(self) -> bool:
        return self.plugins.get("hydra/sweeper", "basic") == "basic"

    @property
    def names_launcher(self) -> bool:
        """Whether the user chose one of Hydra's launchers, such as submitit's, to run the jobs."""
        return "hydra/launcher" in self.plugins

    def job(self, words: Words) -> Request:
        """The request for one job."""
        return replace(self.common, overrides=[*self.common.overrides, *map(parse_override, words)])

    def grid(self) -> Grid:
        """The jobs that can be checked before the sweep starts: all those of a grid, and one of a search."""
        return (Grid.of if self.is_grid else Grid.of_search)(self.swept, self.common.place)

    def identity(self, words: Words) -> list[str]:
        """What sweep.json knows a job by: its own overrides, and the common ones that a resume must not change."""
        lasting = [each for each in self.common.overrides if not may_change_in_sweep(each.key_or_group)]
        overrides = (*map(parse_override, words), *lasting)  # parsed, so that 1e-5 and 0.00001 are one job
        return sorted(f"{each.key_or_group}={'~' if each.is_delete() else text_of(each)}" for each in overrides)

    def folder(self) -> Path:
        """The sweep's folder. Its default name hashes the command, so that the same command finds its jobs again."""
        if given := self.common.output_dir():
            return given
        swept_keys = sorted(each.key_or_group for each in self.swept)
        command = [swept_keys, self.identity([]), [file.name for file in self.common.files]]
        stem = self.common.experiment().output_dir or Path("runs/sweep")
        return stem.with_name(f"{stem.name}-{hashlib.sha256(ascii(command).encode()).hexdigest()[:8]}")


def _pop_grid(hydra: Tree) -> dict[str, Any]:
    """Takes `sweeper.params` out of a file's `hydra` section, and returns its entries by dotted key."""
    if not isinstance(sweeper := hydra.get("sweeper") or {}, dict):
        raise Problem("hydra.sweeper", "hydra.sweeper must be a name or a section, as in `sweeper: {params: ...}`.")
    grid = sweeper.pop("params", None) or {}
    if not isinstance(grid, dict):
        message = "hydra.sweeper.params must give each key its values, as in `optimizer.lr: 1e-6,1e-5`."
        raise Problem("hydra.sweeper.params", message)
    return flatten(grid)


def _grid_entry(key: str, values: Any, folder: Path) -> Override:
    """An entry of a file's grid as an override. Its paths are looked for in the file's `folder`, like the others."""
    override, name = parse_override(f"{key}={values}"), key.rpartition(".")[2]
    if name not in paths.KEYS or not override.is_choice_sweep():
        return override
    sections = {str(number): {name: value} for number, value in enumerate(override.sweep_iterator())}
    paths.anchor(sections, folder)
    return parse_override(f"{key}=" + ",".join(repr(each[name]) for each in sections.values()))


def _check_sweepable(swept: list[Override]) -> None:
    for override in swept:
        if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
            raise Problem(override.key_or_group, f"{override.input_line}: list the presets, with commas between them.")
        if override.key_or_group == "output_dir":
            raise Problem("output_dir", "output_dir cannot be swept: it is the folder that holds all the jobs.")
