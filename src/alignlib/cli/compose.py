"""Hydra composition: presets, an experiment file and overrides become one checked config.

Hydra composes only what differs from the defaults. The defaults themselves, and every check, come afterwards from
the dataclasses (runs/config.py), so a key is judged alike wherever it was written.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignlib.cli.experiment import Experiment, read_experiment
from alignlib.core.errors import UserError, first_line, suggest
from alignlib.core.registry import registered
from alignlib.core.trees import escaped
from alignlib.data.settings import DEMO
from alignlib.runs.config import COMPONENTS, ROLES, build_config

PACKAGE = Path(__file__).parents[1]
SHIPPED = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # in a wheel, or a checkout
GROUPS = (*COMPONENTS, *ROLES, "parallel", "data")
DEFAULT_CHOICES = {"algorithm": "ppo", "model": "distilgpt2", "parallel": "auto", "data": "demo"}
PRIMARY = "alignlib_primary"


def compose(arguments: Sequence[str] = (), *, config_dir: str | Path | None = None) -> DictConfig:
    """The whole config for command-line arguments: `KEY=VALUE` overrides, and perhaps an experiment file."""
    return OmegaConf.create(escaped(build_config(Request.parse(arguments, config_dir).compose()).tree))


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="overrides, and perhaps an experiment file")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with your own presets and experiments")


@dataclass(frozen=True)
class Request:
    files: list[Path]
    folders: list[Path]  # where presets are looked for, in order
    overrides: list[Override]

    @classmethod
    def parse(cls, arguments: Sequence[str], config_dir: str | Path | None = None) -> "Request":
        if config_dir and not Path(config_dir).is_dir():
            raise UserError(f"--config-dir: there is no folder {config_dir}.")
        files = [Path(word) for word in arguments if _is_file(word)]
        folders = [*(file.parent for file in files), *([Path(config_dir)] if config_dir else []), SHIPPED]
        return cls(files, folders, [parse_override(word) for word in arguments if not _is_file(word)])

    def search_path(self) -> ConfigSearchPath:
        path = create_config_search_path(None)
        for folder in reversed(self.folders):
            path.prepend("alignlib", f"file://{folder.absolute()}")
        return path

    def presets(self, group: str) -> dict[str, Path]:
        files = (file for folder in reversed(self.folders) for file in (folder / _folder_of(group)).glob("*.yaml"))
        return {file.stem: file for file in files}

    def experiment(self) -> Experiment:
        files = list(self.files)
        for override in self.overrides:
            if override.key_or_group == "experiment" and not override.is_sweep_override():
                name, presets = _preset_name(override), self.presets("experiment")
                if name not in presets:
                    raise UserError(f"experiment={name} is in no experiment/ folder. {suggest(name, presets)}")
                files.append(presets[name])
        experiment = Experiment()
        for file in files:
            experiment = experiment.overlaid(read_experiment(file, GROUPS))
        return experiment

    def compose(self) -> dict[str, Any]:
        """Later wins: the file's presets, the file's values, the command line's presets, the command line's values."""
        for override in filter(Override.is_sweep_override, self.overrides):
            raise UserError(
                f"{override.input_line} lists several values. Add -m to sweep, or quote a value with a comma."
            )
        experiment = self.experiment()
        values = {key: value for key, value in experiment.values.items() if key != "hydra"}
        typed = {o.key_or_group: _preset_name(o) for o in self.overrides if _picks_preset(o)}
        before: list[dict[str, str]] = []
        after: list[dict[str, str]] = []
        for group, name in (DEFAULT_CHOICES | experiment.choices | typed).items():
            if group.startswith("hydra/"):
                continue
            section = values.get(group)
            if (
                group in typed
                and group in COMPONENTS
                and isinstance(section, dict)
                and section.get("name", name) != name
            ):
                del values[group]  # it describes another component
            entry = {f"{_folder_of(group)}@{group}": name}
            if name in self.presets(group):
                (after if group in typed and group not in COMPONENTS else before).append(entry)
            elif group in COMPONENTS and name in registered(COMPONENTS[group]):
                values[group] = {"name": name} | (values.get(group) or {})
            else:
                raise self._no_such_preset(group, name)
        ConfigStore.instance().store(name=PRIMARY, node={"defaults": [*before, "_self_", *after], **values})
        overrides = [
            forced(override)
            for override in self.overrides
            if not (_picks_preset(override) or override.key_or_group == "experiment" or is_for_hydra(override))
        ]
        setup_globals()
        try:
            composed = ConfigLoaderImpl(self.search_path()).load_configuration(PRIMARY, overrides, RunMode.RUN, False)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(f"The config cannot be composed: {error}") from error
        tree: Any = OmegaConf.to_container(composed)
        return _suited_to_demo({key: value for key, value in tree.items() if key != "hydra"})

    def _no_such_preset(self, group: str, name: str) -> UserError:
        choices = [*self.presets(group), *(registered(COMPONENTS[group]) if group in COMPONENTS else ())]
        by_path = f" For a hub name or a path, use {group}.path={name}." if group in (*ROLES, "data") else ""
        nearest = "" if by_path and "/" in name else f" {suggest(name, choices)}"
        return UserError(f"{group}={name} is not a preset.{nearest}{by_path}")


def _suited_to_demo(tree: dict[str, Any]) -> dict[str, Any]:
    """The demo data is so small that it brings settings of its own. As part of its preset they would outlive it,
    since setting data.path leaves the preset in place."""
    data, algorithm = tree.get("data"), tree.get("algorithm")
    if isinstance(data, dict) and isinstance(algorithm, dict) and data.get("path") == DEMO and not data.get("sources"):
        file = SHIPPED / "experiment" / f"demo-{algorithm.get('name')}.yaml"
        if file.is_file():
            return read_experiment(file, GROUPS).overlaid(Experiment(values=tree)).values
    return tree


def parse_override(word: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException as error:
        key, equals, value = word.partition("=")
        if equals and not set(value) & set("'\",[]{}"):
            # A path with brackets or accents needs quotes in Hydra's grammar, but can mean only one thing.
            return parse_override(f"{key}='{value}'")
        raise UserError(f"{word} is neither KEY=VALUE nor an experiment file ({first_line(error)}).") from error


def forced(override: Override) -> str:
    """The override in the form that Hydra takes whether or not the key exists yet."""
    assert override.input_line
    return override.input_line if override.is_delete() else f"++{override.input_line.lstrip('+')}"


def is_for_hydra(override: Override) -> bool:
    return override.key_or_group.startswith(("hydra.", "hydra/"))


def _is_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


def _picks_preset(override: Override) -> bool:
    return override.key_or_group in GROUPS and not override.is_delete() and not isinstance(override.value(), dict)


def _preset_name(override: Override) -> str:
    return override.get_value_element_as_str().strip("'\"")


def _folder_of(group: str) -> str:
    return "model" if group in ROLES else group.removeprefix("critic_")
