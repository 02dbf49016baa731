"""Experiment files: YAML that picks presets, sets values, builds on other files and lists stages."""

import os
import re
from collections.abc import Sized
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from alignlib.config import limits, paths
from alignlib.config.compose import lora_switch
from alignlib.config.compose.spellings import GROUPS, STAGE_RESULT, nested
from alignlib.config.compose.yaml_files import YamlFiles, reading, resolve
from alignlib.config.sections import COMPONENTS, ROLES
from alignlib.core.errors import UserError, suggest
from alignlib.core.registry import registered
from alignlib.core.trees import Tree, flatten, merged

PACKAGE = Path(__file__).parents[2]
# The presets and experiments that come with alignlib: inside the package in a wheel, and at the top of a checkout.
SHIPPED = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"


@dataclass
class Experiment:
    """What an experiment file says, together with the files that it builds on. `read_experiment` makes one."""

    choices: dict[str, str] = field(default_factory=dict)  # the preset that is picked for each group
    values: Tree = field(default_factory=dict)  # they win over the presets
    beneath: Tree = field(default_factory=dict)  # values set before their group's preset was picked, which wins
    stages: dict[str, "Experiment"] = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)  # where its files are, the latest first
    output_dir: Path | None = None  # the default folder of its stages, and the stem of its sweep's
    lora_switches: dict[str, bool] = field(default_factory=dict)  # by role, whether its last LoRA keys turn LoRA off

    def overlaid(self, other: "Experiment") -> "Experiment":
        """This experiment with `other` laid over it. `other` wins, except that the lists of plugins are joined."""
        values, beneath = dict(self.values), dict(self.beneath)
        for group, name in other.choices.items():
            if isinstance(values.get(group, {}), dict):
                section = merged(beneath.pop(group, {}), values.pop(group, {}))
                if group in COMPONENTS:
                    section = _carried_over(section, group, self.choices.get(group, name), name)
                if section:
                    beneath[group] = section
        plugins = [*values.get("plugins", ()), *other.values.get("plugins", ())]
        values = merged(values, other.values)
        if plugins:
            values["plugins"] = list(dict.fromkeys(plugins))
        stages = {name: self.stages.get(name, Experiment()).overlaid(each) for name, each in other.stages.items()}
        return Experiment(
            choices=self.choices | other.choices,
            values=values,
            beneath=merged(beneath, other.beneath),
            stages=self.stages | stages,
            folders=list(dict.fromkeys([*other.folders, *self.folders])),
            output_dir=other.output_dir or self.output_dir,
            lora_switches=self.lora_switches | other.lora_switches,
        )


def _carried_over(section: Tree, group: str, earlier: str, name: str) -> Tree:
    """The values of a component's section that stay when `name` is picked in place of `earlier`: those it has too."""
    if section.get("name", name) != name and not group.endswith("optimizer"):
        return {}  # the section describes another component in full, as a run's config.yaml does
    component = registered(COMPONENTS[group]).get(name)
    if section.get("name", earlier) == name or not component:
        return section
    return {each.name: section[each.name] for each in fields(component) if each.name in section}


def read_experiment(path: Path) -> Experiment:
    """Reads an experiment file and those that it builds on."""
    with reading(path) as files:
        experiment = _read(files, path, ())
        _check_stage_count(experiment.stages, path)
    return experiment


def _read(files: YamlFiles, path: Path, within: tuple[Path, ...]) -> Experiment:
    """`within` holds the files that led to this one."""
    values, within = files.read(path, within), (*within, resolve(path))
    stages = _stages(files, values.pop("stages", {}), path, within)
    home = Path() if path.is_relative_to(SHIPPED) else path.parent
    if isinstance(folder := values.get("output_dir"), str) and not folder.startswith("${"):
        values["output_dir"] = os.path.abspath(home / os.path.expanduser(folder))
    folders = [path.parent]
    if path.absolute().parent.name.startswith("experiment"):
        folders.append(path.absolute().parents[1])  # by Hydra's convention, the groups' folders stand beside that one
    own = Experiment(stages=stages, folders=folders, output_dir=home / "runs" / path.stem)
    return _interpret(files, values, path, within).overlaid(own)


def _stages(files: YamlFiles, listed: Any, path: Path, within: tuple[Path, ...]) -> dict[str, Experiment]:
    """Reads a file's `stages` section, in which each stage is written like a file of its own."""
    if not (isinstance(listed, dict) and all(isinstance(values, dict) for values in listed.values())):
        raise UserError(f"{path}: stages must give each name its settings, as in `sft: {{algorithm: sft}}`.")
    _check_stage_count(listed, path)
    for name, values in listed.items():
        if not re.fullmatch(r"\w[\w-]*", str(name)):
            raise UserError(f"{path}: the stage {name} names a folder. Use letters, digits, - and _.")
        if misplaced := values.keys() & {"output_dir", "stages", "hydra", "sweep"}:
            raise UserError(f"{path}: {min(misplaced)} is for all the stages. Move it out of stages.{name}.")
    return {str(name): _interpret(files, values, path, within) for name, values in listed.items()}


def _check_stage_count(stages: Sized, path: Path) -> None:
    if len(stages) > limits.MOST_STAGES:
        raise limits.PastLimit(path, "too many stages", limits.MOST_STAGES, "Split it into several files.")


def _interpret(files: YamlFiles, values: Tree, path: Path, within: tuple[Path, ...]) -> Experiment:
    """Turns the YAML of a file or a stage into an `Experiment`.

    Presets are picked by `model: gpt2`, or in Hydra's `defaults` list. That list and `extends` name files to build on.
    """
    defaults, bases = values.pop("defaults", None) or [], values.pop("extends", None) or []
    if not isinstance(defaults, list):
        raise UserError(f"{path}: defaults must be a list, with entries such as `- model: gpt2`.")
    defaults = [*map(str, bases if isinstance(bases, list) else [bases]), *defaults]
    choices = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    for role in ROLES:
        if STAGE_RESULT.fullmatch(choices.get(role, "")):
            values[role] = {"path": choices.pop(role)}
    values = nested(values)
    _forget_saved_direction(values)
    own = Experiment(choices, values, lora_switches=lora_switch.switches(flatten(values)))
    if not isinstance(own.values.get("plugins", []), list | str):
        raise UserError(f"{path}: plugins must list files or modules, as in `plugins: [losses.py]`.")
    paths.anchor(own.values, path.parent)
    result = Experiment()
    for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if entry == "_self_":
            result = result.overlaid(own)
        elif isinstance(entry, dict):
            result = result.overlaid(Experiment({_group(key, path): str(preset) for key, preset in entry.items()}))
        else:
            base = path.parent / (entry if str(entry).endswith((".yaml", ".yml")) else f"{entry}.yaml")
            result = result.overlaid(_read(files, base, within))
    return result


def _forget_saved_direction(values: Tree) -> None:
    """The first release saved `best_is: highest` beside `best: null`. It must not rank a loss that is named later."""
    section = values.get("checkpoint")
    if isinstance(section, dict) and section.get("best", "") is None and section.get("best_is") == "highest":
        del section["best_is"]


def _group(key: Any, path: Path) -> str:
    """The group that an entry of a defaults list names, such as `model` for `override /model`."""
    group = str(key).removeprefix("override ").strip(" /")
    if group not in GROUPS and not group.startswith("hydra/"):
        raise UserError(f"{path}: {group} in defaults is not a group. {suggest(group, GROUPS)}")
    return group
