"""Hydra composition: presets, an experiment file and overrides become one checked config.

Hydra composes only what differs from the defaults. The defaults themselves, and every check, come afterwards from
the dataclasses (runs/config.py), so a key is judged alike wherever it was written.
"""

import argparse
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignlib.config import paths
from alignlib.config.compose import stages
from alignlib.config.compose.experiment import SHIPPED, Experiment, load_yaml, read_experiment
from alignlib.config.compose.overrides import forced, is_for_sweep, parse_override, picks_preset, text_of
from alignlib.config.config import COMPONENTS, ROLES, Config, build_config, examine
from alignlib.core import in_memory
from alignlib.core.errors import Problems, UserError, suggest
from alignlib.core.registry import load_listed, registered
from alignlib.core.trees import Tree, escaped, merged
from alignlib.data.settings import DEMO

DEFAULT_CHOICES = {"algorithm": "ppo", "model": "distilgpt2", "parallel": "auto", "data": "demo"}
PRIMARY, BENEATH = "alignlib_primary", "alignlib_beneath"


def compose(
    arguments: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    data: Any = None,
    eval_data: Any = None,
    reward: Callable[..., Any] | None = None,
) -> DictConfig:
    """The whole config for command-line arguments: `KEY=VALUE` overrides, and perhaps an experiment file.

    `data` and `eval_data` take a `datasets.Dataset` in place of a path, and `reward` a function in place of its name.
    """
    if reward is not None:
        if not callable(reward):
            raise UserError(f"reward must be a function. To pick one by name, add reward={reward} to the arguments.")
        arguments = [*arguments, "reward=function", f"reward.target='{in_memory.remember(reward)}'"]
    request = Request.parse(arguments, config_dir)
    for key, argument, rows in (("path", "data", data), ("eval_path", "eval_data", eval_data)):
        if rows is not None:
            from alignlib.data.in_memory import stored

            path = stored(rows, argument, request.compose()["data"].get("cache_dir"))
            request = request.with_values({"data": {key: str(path)}})
    return OmegaConf.create(escaped(build_config(request.compose()).tree))


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="overrides, and perhaps an experiment file")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with your own presets and experiments")


@dataclass(frozen=True)
class Request:
    files: list[Path]
    folders: list[Path]  # where presets are looked for, in order
    overrides: list[Override]
    values: Tree = field(default_factory=dict)  # they win over all else
    results: Path | None = None  # where a stage finds those of earlier ones, if not in `output_dir`
    group: str | None = None  # for the trackers, unless the settings name one

    @classmethod
    def parse(cls, arguments: Sequence[str], config_dir: str | Path | None = None) -> "Request":
        if config_dir and not Path(config_dir).is_dir():
            raise UserError(f"--config-dir: there is no folder {config_dir}.")
        files = [Path(word) for word in arguments if is_file(word)]
        folders = [*(file.parent for file in files), *([Path(config_dir)] if config_dir else []), SHIPPED]
        return cls(files, folders, [parse_override(word) for word in arguments if not is_file(word)])

    def with_values(self, values: Tree) -> "Request":
        return replace(self, values=merged(self.values, escaped(values)))

    def presets(self, group: str) -> dict[str, Path]:
        files = (file for folder in reversed(self.folders) for file in (folder / _folder_of(group)).glob("*.yaml"))
        return {file.stem: file for file in files}

    def experiment(self) -> Experiment:
        files = list(self.files)
        for override in self.overrides:
            if override.key_or_group == "experiment" and not override.is_sweep_override():
                name, presets = text_of(override), self.presets("experiment")
                if name not in presets:
                    raise UserError(f"experiment={name} is in no experiment/ folder. {suggest(name, presets)}")
                files.append(presets[name])
        experiment = Experiment()
        for file in files:
            experiment = experiment.overlaid(read_experiment(file))
        return experiment

    def output_dir(self) -> Path | None:
        """That of several runs. It is resolved once, or the time in it would differ from run to run."""
        typed = [text_of(each) for each in self.overrides if each.key_or_group == "output_dir"]
        given = self.values.get("output_dir") or (typed[-1] if typed else self.experiment().values.get("output_dir"))
        setup_globals()
        try:
            return Path(OmegaConf.create({"path": str(given)}).path).expanduser() if given else None
        except OmegaConfBaseException as error:
            raise UserError(f"output_dir holds several runs, so it cannot refer to their keys: {given}") from error

    def by_stage(self) -> dict[str, "Request"]:
        """A request for each stage that is asked for. With no stages, itself under an empty name."""
        names = list(self.experiment().stages)
        if not names or stages.chosen(self.overrides):
            return {stages.chosen(self.overrides) or "": self}
        root = self.output_dir() or self.experiment().output_dir or Path()
        whole = replace(self.with_values({"output_dir": str(root)}), group=self.group or root.name)
        return {name: replace(whole, overrides=[*self.overrides, parse_override(f"stage='{name}'")]) for name in names}

    def examine(self, problems: Problems) -> Config | None:
        """The config, as far as its mistakes allow."""
        with problems.noted():
            return examine(self.compose(problems), problems)
        return None

    def compose(self, problems: Problems | None = None) -> Tree:
        """Later wins: the file's presets, the file's values, the command line's presets, the command line's values.

        Given `problems`, it goes on past a preset that does not exist.
        """
        for override in filter(Override.is_sweep_override, self.overrides):
            raise UserError(
                f"{override.input_line} lists several values. Add -m to sweep, or quote a value with a comma."
            )
        whole, found = self.experiment(), problems or Problems()
        experiment, overrides = stages.narrowed(whole, self.overrides)
        typed = Experiment({each.key_or_group: text_of(each) for each in overrides if picks_preset(each)})
        folders = [*(folder for folder in experiment.folders if not folder.is_relative_to(SHIPPED)), *self.folders]
        tree = replace(self, folders=folders, overrides=overrides)._through_hydra(experiment.overlaid(typed), found)
        if not problems:
            found.refuse()
        tree = merged(tree, self.values)
        if self.group and isinstance(log := tree.setdefault("log", {}), dict):
            log.setdefault("group", escaped(self.group))
        if name := stages.chosen(self.overrides):
            stages.link(tree, whole, name, self.results)
        return _suited_to_demo(tree)

    def _through_hydra(self, experiment: Experiment, problems: Problems) -> Tree:
        values = {key: value for key, value in experiment.values.items() if key not in ("hydra", "sweep")}
        plugins = [each.value() for each in self.overrides if each.key_or_group == "plugins"]
        load_listed(plugins[-1] if plugins else values.get("plugins"))
        beneath = dict(experiment.beneath)
        defaults = [BENEATH, *self._defaults_list(experiment.choices, values, beneath, problems), "_self_"]
        ConfigStore.instance().store(name=BENEATH, node=beneath)
        ConfigStore.instance().store(name=PRIMARY, node={"defaults": defaults, **values})
        overrides = [
            forced(override)
            for override in self.overrides
            if not (picks_preset(override) or override.key_or_group == "experiment" or is_for_sweep(override))
        ]
        setup_globals()
        search_path = create_config_search_path(None)
        for folder in reversed(self.folders):
            search_path.prepend("alignlib", f"file://{folder.absolute()}")
        try:
            composed = ConfigLoaderImpl(search_path).load_configuration(PRIMARY, overrides, RunMode.RUN, False)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(f"The config cannot be composed: {error}") from error
        tree: Any = OmegaConf.to_container(composed)
        return {key: value for key, value in tree.items() if key != "hydra"}

    def _defaults_list(self, choices: dict[str, str], values: Tree, beneath: Tree, problems: Problems) -> list[Any]:
        """Also puts into `values` the name of a component that has no preset."""
        entries = []
        for group, name in (DEFAULT_CHOICES | choices).items():
            if group.startswith("hydra/"):
                continue
            if file := self.presets(group).get(name):
                entries.append({f"{_folder_of(group)}@{group}": _with_paths_anchored(file, group)})
            elif group in COMPONENTS and name in registered(COMPONENTS[group]):
                values[group] = {"name": name} | (values.get(group) or {})
            elif group == "algorithm":  # it decides which keys there are
                raise self._no_such_preset(group, name)
            else:
                problems.add(self._no_such_preset(group, name), group)
                for each in (values, beneath):
                    each.pop(group, None)
        return entries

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
            return read_experiment(file).overlaid(Experiment(values=tree)).values
    return tree


def _with_paths_anchored(file: Path, group: str) -> str:
    """The name of a team's preset, or of a copy whose paths work from any folder."""
    if file.is_relative_to(SHIPPED):
        return file.stem
    tree = {group: load_yaml(file)}
    for folder in (file.parent, file.parent.parent):
        paths.anchor(tree, folder)
    name = f"{file.stem}-{hashlib.sha256(bytes(file.absolute())).hexdigest()[:8]}"
    ConfigStore.instance().store(name=name, group=_folder_of(group), node=tree[group])
    return name


def is_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


def _folder_of(group: str) -> str:
    return "model" if group in ROLES else group.removeprefix("critic_")
