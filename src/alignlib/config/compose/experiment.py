"""Experiment files: YAML that picks presets, sets values, builds on other files and lists stages."""

import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignlib.config import paths
from alignlib.config.config import COMPONENTS, ROLES
from alignlib.core.errors import UserError, first_line, suggest
from alignlib.core.registry import registered
from alignlib.core.trees import Tree, merged

PACKAGE = Path(__file__).parents[2]
SHIPPED = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # in a wheel, or a checkout
GROUPS = (*COMPONENTS, *ROLES, "parallel", "data")
STAGE_RESULT = re.compile(r"stage:([\w-]+)(?:/(.+))?")


@dataclass
class Experiment:
    choices: dict[str, str] = field(default_factory=dict)  # group: preset
    values: Tree = field(default_factory=dict)
    beneath: Tree = field(default_factory=dict)  # values that a preset picked later may replace
    stages: dict[str, "Experiment"] = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)  # where its files are, the latest first
    output_dir: Path | None = None  # of stages, if no value says otherwise

    def overlaid(self, other: "Experiment") -> "Experiment":
        values, beneath = dict(self.values), dict(self.beneath)
        for group, name in other.choices.items():
            if isinstance(values.get(group, {}), dict):
                section = merged(beneath.pop(group, {}), values.pop(group, {}))
                if group in COMPONENTS:
                    section = _carried_over(section, group, self.choices.get(group, name), name)
                beneath |= {group: section} if section else {}
        plugins = [*values.get("plugins", ()), *other.values.get("plugins", ())]
        return Experiment(
            self.choices | other.choices,
            merged(values, other.values) | ({"plugins": list(dict.fromkeys(plugins))} if plugins else {}),
            merged(beneath, other.beneath),
            self.stages
            | {name: self.stages.get(name, Experiment()).overlaid(each) for name, each in other.stages.items()},
            [*other.folders, *self.folders],
            other.output_dir or self.output_dir,
        )


def _carried_over(section: Tree, group: str, earlier: str, name: str) -> Tree:
    """What stays of a component's keys when another is picked."""
    if section.get("name", name) != name and not group.endswith("optimizer"):
        return {}  # a whole description of the other, as in a run's config.yaml
    component = registered(COMPONENTS[group]).get(name)
    if section.get("name", earlier) == name or not component:
        return section
    return {each.name: section[each.name] for each in fields(component) if each.name in section}


def read_experiment(path: Path, within: tuple[Path, ...] = ()) -> Experiment:
    if path.resolve() in within:
        raise UserError(f"{path} includes itself through `extends` or its defaults list.")
    values, within = load_yaml(path), (*within, path.resolve())
    stages = _stages(values.pop("stages", {}), path, within)
    home = Path() if path.is_relative_to(SHIPPED) else path.parent
    if isinstance(folder := values.get("output_dir"), str) and not folder.startswith("${"):
        values["output_dir"] = os.path.abspath(home / os.path.expanduser(folder))
    # By Hydra's convention the groups stand beside a folder of experiments.
    folders = [path.parent, *[path.absolute().parents[1]] * path.absolute().parent.name.startswith("experiment")]
    own = Experiment(stages=stages, folders=folders, output_dir=home / "runs" / path.stem)
    return _interpret(values, path, within).overlaid(own)


def _stages(listed: Any, path: Path, within: tuple[Path, ...]) -> dict[str, Experiment]:
    if not (isinstance(listed, dict) and all(isinstance(values, dict) for values in listed.values())):
        raise UserError(f"{path}: stages must give each name its settings, as in `sft: {{algorithm: sft}}`.")
    for name, values in listed.items():
        if not re.fullmatch(r"\w[\w-]*", str(name)):
            raise UserError(f"{path}: the stage {name} names a folder. Use letters, digits, - and _.")
        if misplaced := values.keys() & {"output_dir", "stages", "hydra", "sweep"}:
            raise UserError(f"{path}: {min(misplaced)} is for all the stages. Move it out of stages.{name}.")
    return {str(name): _interpret(values, path, within) for name, values in listed.items()}


def _interpret(values: Tree, path: Path, within: tuple[Path, ...]) -> Experiment:
    """Presets are picked by `model: gpt2`, or by Hydra's `defaults` list, which may also name files to build on."""
    defaults, bases = values.pop("defaults", None) or [], values.pop("extends", None) or []
    if not isinstance(defaults, list):
        raise UserError(f"{path}: defaults must be a list, with entries such as `- model: gpt2`.")
    defaults = [*map(str, bases if isinstance(bases, list) else [bases]), *defaults]
    choices = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    for role in ROLES:
        if STAGE_RESULT.fullmatch(choices.get(role, "")):
            values[role] = {"path": choices.pop(role)}
    own = Experiment(choices, _nested(values))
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
            result = result.overlaid(read_experiment(base, within))
    return result


def _group(key: Any, path: Path) -> str:
    group = str(key).removeprefix("override ").strip(" /")
    if group not in GROUPS and not group.startswith("hydra/"):
        raise UserError(f"{path}: {group} in defaults is not a group. {suggest(group, GROUPS)}")
    return group


def _nested(values: Tree) -> Tree:
    """`optimizer.lr: 1e-5` means in a file what it does on the command line."""
    nested = OmegaConf.create({key: value for key, value in values.items() if "." not in str(key)})
    for key in filter(lambda key: "." in str(key), values):
        OmegaConf.update(nested, str(key), values[key])
    tree: Any = OmegaConf.to_container(nested)
    return tree


def load_yaml(path: Path) -> dict[str, Any]:
    try:
        loaded = OmegaConf.load(path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"The experiment file {path} cannot be read: {error.strerror or error}.") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{place}: not valid YAML ({getattr(error, 'problem', None) or first_line(error)}).") from error
    if not isinstance(loaded, DictConfig):
        raise UserError(f"{path} must hold keys and values, such as `model: gpt2`, not a list.")
    if not loaded:
        raise UserError(f"The experiment file {path} is empty. Put settings in it, or leave it out.")
    tree: Any = OmegaConf.to_container(loaded)
    return tree
