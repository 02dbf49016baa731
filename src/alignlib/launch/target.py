"""The model that `eval` or `generate` is given: a hub name, or the folder of a model, a checkpoint or a run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from alignlib.core.errors import UserError
from alignlib.core.trees import Tree
from alignlib.reporting.redirect import keep_private, redirect_output
from alignlib.store.checkpoint import Checkpoint, Checkpoints
from alignlib.store.folder import RunFolder


@dataclass(frozen=True)
class Target:
    """A model that is ready to load, and what is known of the run that made it. `open_target` makes one."""

    path: str | None  # a hub name or a model's folder; None leaves the choice to the `model` keys
    tree: Tree | None = None  # the config of the run that made it
    trained_on: str | None = None  # the fingerprint of that run's training rows


@contextmanager
def open_target(name: str | None) -> Iterator[Target]:
    """Yields the model that `name` stands for.

    A checkpoint is exported to a temporary folder that lasts for the block. So is the newest checkpoint of a run that
    has no model yet.
    """
    if not name:
        yield Target(name)
        return
    folder = Path(name)
    facts = RunFolder(folder).facts()
    if facts.get("status") == "finished" and (folder / "model").is_dir():
        yield Target(str((folder / "model").absolute()), facts["config"], facts["fingerprints"]["data"])
    elif facts or (folder / "manifest.json").is_file():
        keep_private()
        checkpoint = find_checkpoint(folder)
        with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
            model = Path(scratch, checkpoint.path.name)
            with redirect_output(Path(os.devnull)):
                from alignlib.training.export import export_checkpoint

                export_checkpoint(checkpoint, model, "policy", False, None)
            yield Target(str(model), checkpoint.state["config"], checkpoint.state["data"])
    else:
        yield Target(name)


def find_checkpoint(source: Path) -> Checkpoint:
    """The checkpoint in `source`, or if that is a run folder, its newest undamaged checkpoint."""
    if (source / "manifest.json").exists() or (source / "state.json").exists():
        if damage := Checkpoint(source).damage():
            raise UserError(f"{source} is damaged ({damage}). Export an earlier checkpoint.")
        return Checkpoint(source)
    if checkpoint := Checkpoints(source / "checkpoints").newest_sound():
        return checkpoint
    raise UserError(f"{source} is neither a checkpoint nor a run folder that has one.")
