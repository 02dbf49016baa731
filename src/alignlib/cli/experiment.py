"""Experiment files: YAML that picks presets and sets values."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignlib.core.errors import UserError, first_line, suggest
from alignlib.runs import paths


@dataclass
class Experiment:
    choices: dict[str, str] = field(default_factory=dict)  # group: preset
    values: dict[str, Any] = field(default_factory=dict)

    def overlaid(self, other: "Experiment") -> "Experiment":
        values: Any = OmegaConf.to_container(OmegaConf.merge(self.values, other.values))
        return Experiment(self.choices | other.choices, values)


def read_experiment(path: Path, groups: Collection[str], within: tuple[Path, ...] = ()) -> Experiment:
    """Presets are picked by `model: gpt2`, or by Hydra's `defaults` list, which may also name files to build on."""
    if path.resolve() in within:
        raise UserError(f"{path} includes itself through its defaults list.")
    values = _load(path)
    defaults = values.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise UserError(f"{path}: defaults must be a list, with entries such as `- model: gpt2`.")
    own = Experiment({group: values.pop(group) for group in groups if isinstance(values.get(group), str)}, values)
    paths.anchor(own.values, path.parent)
    result = Experiment()
    for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if entry == "_self_":
            result = result.overlaid(own)
        elif isinstance(entry, dict):
            for key, preset in entry.items():
                group = str(key).removeprefix("override ").strip(" /")
                if group not in groups and not group.startswith("hydra/"):
                    raise UserError(f"{path}: {group} in defaults is not a group. {suggest(group, groups)}")
                result.choices[group] = str(preset)
        else:
            base = path.parent / (entry if str(entry).endswith((".yaml", ".yml")) else f"{entry}.yaml")
            result = result.overlaid(read_experiment(base, groups, (*within, path.resolve())))
    return result


def _load(path: Path) -> dict[str, Any]:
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
    # `optimizer.lr: 1e-5` means in a file what it does on the command line.
    nested = OmegaConf.create({key: value for key, value in tree.items() if "." not in str(key)})
    for key in filter(lambda key: "." in str(key), tree):
        group = key.partition(".")[0]
        if isinstance(tree.get(group), str):
            raise UserError(f"{path}: {key} stands beside `{group}: {tree[group]}`. Pick the preset under defaults.")
        OmegaConf.update(nested, key, tree[key])
    values: Any = OmegaConf.to_container(nested)
    return values
