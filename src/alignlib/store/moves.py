"""Finding the files that a run's settings name, after its folder has been moved or copied."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path

from alignlib.config import paths
from alignlib.core.trees import Tree
from alignlib.store.exports import RESULTS
from alignlib.store.saved_config import SavedConfig


@dataclass(frozen=True)
class Move:
    """Where a run folder is, and where it was when its paths were saved. `Move.of` makes one."""

    now: Path
    before: Path | None

    @classmethod
    def of(cls, folder: Path, tree: Tree) -> "Move":
        """`tree` is the config that has the paths. Its `output_dir` may be relative, but config.yaml's never is."""
        return cls(folder.resolve(), _place_in(tree) or _saved_place(folder))

    def settings(self, tree: Tree) -> Tree:
        """A copy of a config, in which each path leads to where its file is now."""
        tree = copy.deepcopy(tree)
        for _, values, key, path in paths.places(tree):
            values[key] = self.path(path) + values[key].removeprefix(path)
        if isinstance(tree.get("plugins"), list):
            tree["plugins"] = [self.path(str(each)) for each in tree["plugins"]]
        return tree

    def path(self, saved: str) -> str:
        """Where a file is now. It is the saved path, unless the file is known to have come along."""
        if not os.path.isabs(saved) or (self.before and self.before.resolve() == self.now and os.path.exists(saved)):
            return saved
        old = Path(saved)
        if self.before and old.is_relative_to(self.before):
            new = self.now / old.relative_to(self.before)
            return str(new) if new.exists() or not old.exists() else saved
        # The result of another stage. In a copy the original is there too, but may be removed or trained further.
        stage = self.now.parent / old.parent.name
        is_result = old.name in RESULTS and (stage / old.name).exists()
        if is_result and (not old.exists() or _saved_place(stage) == old.parent):
            return str(stage / old.name)
        if self.before and not old.exists():  # the whole project may have moved, with its data and its code
            new = Path(os.path.normpath(self.now / os.path.relpath(old, self.before)))
            return str(new) if new.exists() else saved
        return saved


def _saved_place(folder: Path) -> Path | None:
    return _place_in(SavedConfig(folder / "config.yaml").settings() or {})


def _place_in(tree: Tree) -> Path | None:
    place = tree.get("output_dir")
    return Path(os.path.normpath(place)) if isinstance(place, str) and os.path.isabs(place) else None
