"""Composition: presets, experiment files and overrides become one tree of settings.

Hydra composes only what differs from the defaults. The defaults themselves, and every check, come afterwards from
the settings' dataclasses (`build_config`), so a key is judged alike wherever it was written.
"""

import argparse
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignlib.config.build import build_config, examine
from alignlib.config.compose import lora_switch, stages
from alignlib.config.compose.experiment import SHIPPED, Experiment, read_experiment
from alignlib.config.compose.overrides import forced, parse_override, text_of
from alignlib.config.compose.presets import find_presets, merge_with_presets, split_off_values, with_values_set
from alignlib.config.compose.reward_list import mix_parts
from alignlib.config.config import Config
from alignlib.config.interpolation import limited_interpolation
from alignlib.config.limits import Tally
from alignlib.core import in_memory
from alignlib.core.errors import Problem, Problems, UserError, suggest
from alignlib.core.trees import Tree, escaped, flatten, merged
from alignlib.data.settings import DEMO


def compose(
    arguments: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    data: Any = None,
    eval_data: Any = None,
    reward: Callable[..., Any] | Sequence[Callable[..., Any] | str | Mapping[str, Any]] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[..., Any] | None = None,
) -> DictConfig:
    """Returns the complete, checked config for the arguments of a command, to be given to `Run`.

    Args:
        arguments: `KEY=VALUE` overrides and experiment files, as on the command line.
        config_dir: A folder with your own presets and experiments.
        data: A `datasets.Dataset` to train on, in place of `data.path`.
        eval_data: A `datasets.Dataset` to evaluate on, in place of `data.eval_path`.
        reward: A reward function, in place of `reward=function` and `reward.target`. A list of functions, rewards'
            names and dicts of a part's keys makes a `reward=mix`, whose parts are labelled by their names.
        tools: Functions that the model may call, in place of `environment.tools`.
        environment: A class, in place of `environment=custom` and `environment.target`.
    """
    parts = mix_parts(reward) if isinstance(reward, list | tuple) else None
    if parts:
        arguments = [*arguments, "reward=mix"]
    elif reward is not None:
        if not callable(reward):
            raise UserError(
                f"reward must be a function or a list. To pick one by name, add reward={reward} to the arguments."
            )
        arguments = [*arguments, "reward=function", f"reward.target='{in_memory.remember(reward)}'"]
    request = Request.parse(arguments, config_dir)
    if parts:
        request = request.with_values({"reward": {"parts": parts}})
    if tools or environment:
        request = request.with_values({"environment": _environment_section(tools, environment)})
    for key, argument, rows in (("path", "data", data), ("eval_path", "eval_data", eval_data)):
        if rows is not None:
            from alignlib.data.in_memory import stored

            path = stored(rows, argument, request.compose()["data"].get("cache_dir"))
            request = request.with_values({"data": {key: str(path)}})
    tree = request.compose()
    if parts:  # the list takes the place of a file's parts, but an override may still add one
        typed = flatten({each.key_or_group: each.value() for each in request.overrides})
        kept = {*parts, *(key.split(".")[2] for key in typed if key.startswith("reward.parts."))}
        tree["reward"]["parts"] = {label: keys for label, keys in tree["reward"]["parts"].items() if label in kept}
    with limited_interpolation(request.place):
        config = build_config(tree)
    request.check_size(config)
    return OmegaConf.create(escaped(config.given_tree))


def _environment_section(tools: Sequence[Callable[..., Any]], environment: Callable[..., Any] | None) -> Tree:
    if not (isinstance(tools, list | tuple) and all(map(callable, [*tools, *filter(None, [environment])]))):
        raise UserError("tools must be a list of functions, and environment a class. Put other kinds in the arguments.")
    section: Tree = {"tools": list(map(in_memory.remember, tools))} if tools else {}
    return section | ({"name": "custom", "target": in_memory.remember(environment)} if environment else {})


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command-line arguments that `Request.parse` takes."""
    parser.add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="overrides, and perhaps an experiment file")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with your own presets and experiments")


def is_file(word: str) -> bool:
    """Whether a command's word names an experiment file, and is not an override such as `data.path=rows.yaml`."""
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


@dataclass
class _Memo:
    """The files that a command has read, and the trees that Hydra has composed for it.

    Every request that derives from one `Request.parse` shares it. So Hydra composes each choice of presets once for
    each stage, and what runs is what was checked, even if a file is edited in the middle of a sweep.
    """

    experiments: dict[tuple[Path, ...], Experiment] = field(default_factory=dict)  # by their files
    trees: dict[tuple[Path | str, ...], Tree] = field(default_factory=dict)  # by their files, folders, stage, overrides


@dataclass(frozen=True)
class Request:
    """What a command asks for, before it is composed: experiment files, overrides, and where to look for presets.

    `Request.parse` makes one from a command's words. The requests for its stages, and for a sweep's jobs, are copies.
    """

    files: list[Path]
    folders: list[Path]  # where presets are looked for, in order
    overrides: list[Override]
    values: Tree = field(default_factory=dict)  # set by alignlib itself, and they win over everything else
    results: Path | None = None  # where a stage finds the results of earlier stages, if not in `output_dir`
    group: str | None = None  # the default of `log.group`
    _memo: _Memo = field(default_factory=_Memo, compare=False, repr=False)

    @classmethod
    def parse(cls, arguments: Sequence[str], config_dir: str | Path | None = None) -> "Request":
        if config_dir and not Path(config_dir).is_dir():
            raise UserError(f"--config-dir: there is no folder {config_dir}.")
        files = [Path(word) for word in arguments if is_file(word)]
        folders = [file.parent for file in files]
        if config_dir:
            folders.append(Path(config_dir))
        return cls(files, [*folders, SHIPPED], [parse_override(word) for word in arguments if not is_file(word)])

    @property
    def place(self) -> str:
        """What a message calls the source of these settings."""
        return ", ".join(map(str, (*self.files, *self._picked_files()))) or "The settings"

    def check_size(self, config: Config) -> None:
        """Refuses a config that has grown past the limits, since a resume could not read its config.yaml."""
        Tally(self.place).add(escaped(config.tree))

    def with_values(self, values: Tree) -> "Request":
        """A copy in which these values win over everything else. They are not interpolated."""
        return replace(self, values=merged(self.values, escaped(values)))

    def presets(self, group: str) -> dict[str, Path]:
        """The file of each preset of a group, by name."""
        return find_presets(group, self.folders)

    def experiment(self) -> Experiment:
        """The command's experiment files, and those that `experiment=NAME` picks, laid over one another in order."""
        return copy.deepcopy(self._shared_experiment())

    def _shared_experiment(self) -> Experiment:
        """The memo's own copy, which must not be changed."""
        files = (*self.files, *self._picked_files())
        if files not in self._memo.experiments:
            experiment = Experiment()
            for file in files:
                experiment = experiment.overlaid(read_experiment(file))
            self._memo.experiments[files] = experiment
        return self._memo.experiments[files]

    def output_dir(self) -> Path | None:
        """The `output_dir` of a command that makes several runs, or None if it gives none.

        Interpolations are resolved here, once, or a `${now:...}` in it would differ from run to run.
        """
        typed = [text_of(each) for each in self.overrides if each.key_or_group == "output_dir"]
        given = self.values.get("output_dir") or (typed[-1] if typed else self.experiment().values.get("output_dir"))
        if not given:
            return None
        setup_globals()  # registers Hydra's resolvers
        try:
            with limited_interpolation(self.place):
                return Path(OmegaConf.create({"path": str(given)}).path).expanduser()
        except OmegaConfBaseException as error:
            message = f"output_dir holds several runs, so it cannot refer to their keys: {given}"
            raise Problem("output_dir", message) from error

    def by_stage(self) -> dict[str, "Request"]:
        """A request for each stage that is to run, by name. Without stages, this request under the empty name."""
        experiment, chosen = self._shared_experiment(), stages.chosen(self.overrides)
        if chosen or not experiment.stages:
            return {chosen or "": self}
        root = self.output_dir() or experiment.output_dir or Path()
        whole = replace(self.with_values({"output_dir": str(root)}), group=self.group or root.name)
        return {
            name: replace(whole, overrides=[*self.overrides, parse_override(f"stage='{name}'")])
            for name in experiment.stages
        }

    def examine(self, problems: Problems) -> Config | None:
        """Builds as much of the config as its mistakes allow, and adds them to `problems`."""
        with problems.noted():
            tree = self.compose(problems)
            with limited_interpolation(self.place):
                config = examine(tree, problems)
            self.check_size(config)
            return config
        return None

    def compose(self, problems: Problems | None = None) -> Tree:
        """Returns the settings that differ from the defaults, unchecked and with their interpolations unresolved.

        The later of these wins: the file's presets, the file's values, the command line's presets, its values.
        A preset that does not exist raises a `UserError`, or is added to `problems` if they are given.
        """
        for override in self.overrides:
            if override.is_sweep_override():
                raise UserError(
                    f"{override.input_line} lists several values. Add -m to sweep, or quote a value with a comma."
                )
        experiment, found = self._shared_experiment(), problems or Problems()
        with limited_interpolation(self.place):  # merging into an interpolation resolves it
            tree = merged(self._merged(experiment, found), self.values)
        if problems is None:
            found.refuse()
        if self.group and isinstance(log := tree.setdefault("log", {}), dict):
            log.setdefault("group", escaped(self.group))
        if name := stages.chosen(self.overrides):
            stages.link(tree, experiment, name, self.results)
        return _with_demo_settings(tree)

    def _picked_files(self) -> list[Path]:
        files = []
        for override in self.overrides:
            if override.key_or_group == "experiment" and not override.is_sweep_override():
                name, presets = text_of(override), self.presets("experiment")
                if name not in presets:
                    message = f"experiment={name} is in no experiment/ folder. {suggest(name, presets)}"
                    raise Problem("experiment", message)
                files.append(presets[name])
        return files

    def _merged(self, experiment: Experiment, problems: Problems) -> Tree:
        """The part of `compose` that does not depend on `values`, `results` or `group`."""
        stage, overrides = stages.narrowed(experiment, self.overrides)
        for_hydra, plain = split_off_values(overrides)
        name = stages.chosen(self.overrides) or ""
        key: tuple[Path | str, ...] = (*self.files, *self.folders, name, *map(forced, for_hydra))
        if (tree := self._memo.trees.get(key)) is None:
            own_folders = [folder for folder in stage.folders if not folder.is_relative_to(SHIPPED)]
            tree = merge_with_presets(stage, for_hydra, [*own_folders, *self.folders], problems)
            if not problems.found:  # so that every caller hears of the mistakes
                self._memo.trees[key] = tree
        tree = with_values_set(tree, plain)
        typed = {each.key_or_group: each.value() for each in overrides}
        lora_switch.apply(tree, stage.lora_switches | lora_switch.switches(flatten(typed)))
        return tree


def _with_demo_settings(tree: Tree) -> Tree:
    """Adds the defaults that suit the tiny demo data, if the run trains on it.

    They cannot be part of its preset, which stays picked when a user sets `data.path`.
    """
    data, algorithm = tree.get("data"), tree.get("algorithm")
    if isinstance(data, dict) and isinstance(algorithm, dict) and data.get("path") == DEMO and not data.get("sources"):
        file = SHIPPED / "experiment" / f"demo-{algorithm.get('name')}.yaml"
        if file.is_file():
            return read_experiment(file).overlaid(Experiment(values=tree)).values
    return tree
