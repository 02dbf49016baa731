"""A run's `config.yaml`: its settings as an experiment file, which users may edit before they resume."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from alignlib.core import storage, urls
from alignlib.core.errors import first_line
from alignlib.core.trees import Tree, escaped
from alignlib.store.facts import are_settings

UNREADABLE = (OSError, ValueError, RecursionError, yaml.YAMLError)


@dataclass(frozen=True)
class SavedConfig:
    """Writes the file, and tells an edit of it from damage."""

    path: Path

    def write(self, tree: Tree) -> None:
        """A URL keeps its query only if the file holds it already, so that a released run still resumes."""
        settings, held = as_saved(tree, self.path.parent), urls.with_queries(self.settings() or {})
        kept = dict(urls.with_queries(settings).items() & held.items())
        storage.replace_text(self.path, OmegaConf.to_yaml(urls.restored(urls.without_queries(settings), kept)))

    def settings(self) -> Tree | None:
        """Its values, if it can be read and is a run's."""
        with suppress(*UNREADABLE):
            if are_settings(values := self._load()):
                return values
        return None

    def is_as_written(self, tree: Tree) -> bool:
        """Whether it holds nothing but `tree`, wherever the folder was then."""
        anywhere = {"output_dir": None}
        return (self.settings() or {}) | anywhere == as_saved(tree, self.path.parent) | anywhere

    def damage(self, tree: Tree) -> str | None:
        """What is wrong with the file that was written for `tree`, if anything.

        Another value is an edit. A key that is gone is damage: the file may be cut short, and a default would
        silently take the key's place.
        """
        try:
            values = self._load()
        except FileNotFoundError:
            return f"{self.path} is missing"
        except UNREADABLE as error:
            mark = getattr(error, "problem_mark", None)
            return f"{self.path} cannot be read ({f'line {mark.line + 1}' if mark else first_line(error)})"
        if not isinstance(values, dict):
            return f"{self.path} holds no settings"
        lost = _first_lost(tree, values)
        return f"{self.path} lacks {lost}" if lost else None

    def _load(self) -> Any:
        return yaml.safe_load(self.path.read_text(encoding="utf-8"))


def as_saved(tree: Tree, folder: Path) -> Tree:
    """The content of config.yaml. `checkpoint.allow_changes` applies to one resume only, so it is not saved."""
    checkpoint = tree["checkpoint"] | {"allow_changes": False}
    return escaped(tree | {"output_dir": str(folder.absolute()), "checkpoint": checkpoint})


def _first_lost(written: Tree, found: Tree) -> str | None:
    if found.get("name", written.get("name")) != written.get("name"):
        return None  # another component has other keys
    for key, value in written.items():
        if key not in found or (key == "plugins" and found[key] is None):  # the last key, cut off from its list
            return key
        if isinstance(value, dict) and isinstance(found[key], dict) and (inner := _first_lost(value, found[key])):
            return f"{key}.{inner}"
    return None
