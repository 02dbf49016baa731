"""Presets, and the call to Hydra that merges them with an experiment's values and the command's overrides.

A preset is a YAML file such as `model/gpt2.yaml`, which `model=gpt2` picks from the group `model`.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from alignlib.config import paths
from alignlib.config.compose.experiment import SHIPPED, Experiment
from alignlib.config.compose.hydra_state import own_hydra
from alignlib.config.compose.overrides import forced, is_for_sweep, picks_preset, text_of
from alignlib.config.compose.yaml_files import YamlFiles, reading, resolve
from alignlib.config.sections import COMPONENTS, ROLES
from alignlib.core.errors import Problem, Problems, UserError, first_line, suggest
from alignlib.core.registry import load_listed, registered
from alignlib.core.trees import Tree, escaped

DEFAULT_CHOICES = {"algorithm": "ppo", "model": "distilgpt2", "parallel": "auto", "data": "demo"}
PRIMARY, BENEATH = "alignlib_primary", "alignlib_beneath"  # the names of an experiment's parts in Hydra's store
# Hydra's own groups. A run reads none of them, and loading them would take a third of the time to compose.
HYDRA_GROUPS = ("output", "launcher", "sweeper", "help", "hydra_help", "hydra_logging", "job_logging", "env")


def find_presets(group: str, folders: Sequence[Path]) -> dict[str, Path]:
    """The file of each preset of a group, by name. Of two with one name, the one in the earlier folder wins."""
    files = (file for folder in reversed(folders) for file in (folder / _folder_of(group)).glob("*.yaml"))
    return {file.stem: file for file in files}


def merge_with_presets(
    experiment: Experiment, overrides: Sequence[Override], folders: Sequence[Path], problems: Problems
) -> Tree:
    """Has Hydra merge, in this order: `experiment.beneath`, the picked presets, `experiment.values`, the overrides.

    A preset that does not exist is added to `problems`, and its section is left out.
    """
    picked = Experiment({each.key_or_group: text_of(each) for each in overrides if picks_preset(each)})
    experiment = experiment.overlaid(picked)
    values = {key: value for key, value in experiment.values.items() if key not in ("hydra", "sweep")}
    beneath = dict(experiment.beneath)
    # Plugins are loaded first, since a name that has no preset may be one of their components.
    typed_plugins = [each.value() for each in overrides if each.key_or_group == "plugins"]
    load_listed(typed_plugins[-1] if typed_plugins else values.get("plugins"))

    entries = []
    for group, name in (DEFAULT_CHOICES | experiment.choices).items():
        if group.startswith("hydra/"):
            continue
        if file := find_presets(group, folders).get(name):
            entries.append({f"{_folder_of(group)}@{group}": _store_preset(file, group, folders)})
        elif group in COMPONENTS and name in registered(COMPONENTS[group]):
            values[group] = {"name": name} | (values.get(group) or {})
        elif group == "algorithm":  # it decides which keys there are, so nothing else can be checked
            raise _no_such_preset(group, name, folders)
        else:
            problems.add(_no_such_preset(group, name, folders), group)
            values.pop(group, None)
            beneath.pop(group, None)

    # The search path is for the defaults lists of presets, by which one builds on another.
    search_path = [escaped(f"file://{folder.absolute()}") for folder in folders]
    left_out = [{f"override hydra/{group}": None} for group in HYDRA_GROUPS]
    primary = {"defaults": [BENEATH, *entries, "_self_", *left_out], "hydra": {"searchpath": search_path}, **values}
    ConfigStore.instance().store(name=BENEATH, node=beneath)
    ConfigStore.instance().store(name=PRIMARY, node=primary)
    return _compose([forced(each) for each in overrides if _sets_value(each)])


def split_off_values(overrides: Sequence[Override]) -> tuple[list[Override], list[Override]]:
    """The overrides that Hydra must see, and the plain `KEY=VALUE` ones that `with_values_set` can apply afterwards.

    Composing takes Hydra many times as long as setting a value, so the jobs of a sweep share what it has composed.
    """
    setting = [each for each in overrides if _sets_value(each)]
    start = max((at + 1 for at, each in enumerate(setting) if not _is_plain(each)), default=0)
    return [*(each for each in overrides if not _sets_value(each)), *setting[:start]], setting[start:]


def with_values_set(tree: Tree, overrides: Sequence[Override]) -> Tree:
    """A copy of the tree with plain overrides applied, in the way that Hydra applies `++KEY=VALUE`."""
    with _explained():
        config = OmegaConf.create(tree)
    for override in overrides:
        try:
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            key = override.key_or_group
            message = f"{key} cannot be set ({first_line(error)}). Give a list as a whole, and a section by its keys."
            raise Problem(key, message) from error
    result: Any = OmegaConf.to_container(config)
    return result


def _compose(overrides: list[str]) -> Tree:
    with _explained(), own_hydra():
        composed = hydra.compose(PRIMARY, overrides)
    tree: Any = OmegaConf.to_container(composed)
    return tree


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    # A key below a list gives one of the last two.
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(f"The config cannot be composed: {error}") from error


def _is_plain(override: Override) -> bool:
    key = override.key_or_group
    return not (override.is_delete() or override.package or "/" in key or key == "plugins")


def _sets_value(override: Override) -> bool:
    return not (picks_preset(override) or override.key_or_group == "experiment" or is_for_sweep(override))


def _store_preset(file: Path, group: str, folders: Sequence[Path]) -> str:
    """Puts a preset into Hydra's store, and returns its name there.

    The name is unique to the file, so Hydra cannot take another package's file of the same name. The paths in a team's
    preset are made absolute, so that it works from any folder.
    """
    with reading(file) as files:
        tree = {group: _read_with_bases(files, file, _folder_of(group), folders)}
    if not file.is_relative_to(SHIPPED):
        for folder in (file.parent, file.parent.parent):
            paths.anchor(tree, folder)
    name = f"{file.stem}-{hashlib.sha256(bytes(file.absolute())).hexdigest()[:8]}"
    ConfigStore.instance().store(name=name, group=_folder_of(group), node=tree[group])
    return name


def _read_with_bases(
    files: YamlFiles, file: Path, group: str, folders: Sequence[Path], within: tuple[Path, ...] = ()
) -> Tree:
    """A preset's own values. The files of its defaults list are read too, as Hydra will load them with no limits."""
    values = files.read(file, within)
    for name in _bases(values.get("defaults"), group):
        found = (folder / name for folder in folders if (folder / name).is_file())
        if (base := next(found, None)) and base.stat().st_size:
            _read_with_bases(files, base, posixpath.dirname(name), folders, (*within, resolve(file)))
    return values


def _bases(defaults: Any, group: str) -> Iterator[str]:
    """The files that a defaults list in `group` names, as paths below a folder of presets."""
    for entry in defaults if isinstance(defaults, list) else ():
        for inner_group, options in entry.items() if isinstance(entry, dict) else [("", entry)]:
            inner = re.sub(r"^((optional|override) +)+|@.*", "", str(inner_group))
            for option in options if isinstance(options, list) else [options]:
                name = posixpath.join(group, inner, str(option).partition("@")[0]).lstrip("/")
                yield name if name.endswith(".yaml") else f"{name}.yaml"


def _no_such_preset(group: str, name: str, folders: Sequence[Path]) -> Problem:
    choices = list(find_presets(group, folders))
    if group in COMPONENTS:
        choices += registered(COMPONENTS[group])
    takes_path = group in (*ROLES, "data")
    sentences = [f"{group}={name} is not a preset."]
    if not (takes_path and "/" in name):
        sentences.append(suggest(name, choices))
    if takes_path:
        sentences.append(f"For a hub name or a path, use {group}.path={name}.")
    return Problem(group, " ".join(sentences))


def _folder_of(group: str) -> str:
    """The folder of a group's presets. All roles share those of `model`, and both optimizers those of `optimizer`."""
    return "model" if group in ROLES else group.removeprefix("critic_")
