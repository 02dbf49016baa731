"""The model that `eval`, `generate` or `chat` is given: a hub name, or the folder of a model, checkpoint or run."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from alignlib.config.revisions import Pins
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree
from alignlib.reporting.redirect import keep_private, redirect_output
from alignlib.reporting.terminal import warnings_on_stderr
from alignlib.store.checkpoint import Checkpoint, Checkpoints
from alignlib.store.folder import RunFolder
from alignlib.store.moves import Move
from alignlib.store.ownership import is_run
from alignlib.store.pins import pins_at, pins_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """A model that is ready to load, and what is known of the run that made it. `open_target` makes one."""

    path: str | None  # a hub name or a model's folder; None leaves the choice to the `model` keys
    tree: Tree | None = None  # the config of the run that made it
    trained_on: str | None = None  # the fingerprint of that run's training rows
    revisions: Pins = field(default_factory=dict)  # the hub commits that it was pinned to


@contextmanager
def open_target(name: str | None) -> Iterator[Target]:
    """Yields the model that `name` stands for.

    A checkpoint is exported to a temporary folder that lasts for the block. So is the newest checkpoint of a run that
    has no model yet.
    """
    if not name:
        yield Target(name)
        return
    folder = RunFolder(Path(name))
    # A folder that has a run.json and is not a model is taken for a run, so that the message is about that file.
    is_model = (folder.path / "config.json").exists()
    is_of_run = is_run(folder.path) or (folder.facts_file.exists() and not is_model)
    if not is_of_run and (is_model or not Checkpoint(folder.path).has_files()):
        yield Target(name)
        return
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        with warnings_on_stderr():
            target = _finished_model(folder) if is_of_run else None
            target = target or _exported(find_checkpoint(folder.path), Path(scratch))
        yield target


def _finished_model(folder: RunFolder) -> Target | None:
    """The model that a run has exported, if the run has finished and the model is as it was written."""
    facts, model = folder.recovered_facts(), folder.path / "model"
    if facts["status"] != "finished" or "data" not in facts.get("fingerprints", {}):
        return None
    if damage := folder.exports.damage(facts.get("results"), only="model"):
        checkpoint = folder.checkpoints.newest_sound()
        if not checkpoint or checkpoint.state["step"] != facts.get("last_step", facts.get("total_steps")):
            raise UserError(
                f"{damage}, and the last step has no checkpoint to use in its place. Restore it, or name a checkpoint."
            )
        logger.warning(f"{damage}, so {checkpoint.path} is used. `alignlib resume` writes the model again.")
        return None
    tree = Move.of(folder.path, facts["config"]).settings(facts["config"])
    return Target(str(model.absolute()), tree, facts["fingerprints"]["data"], pins_of(folder.path))


def _exported(checkpoint: Checkpoint, scratch: Path) -> Target:
    keep_private()
    model, tree = scratch / checkpoint.path.name, checkpoint.state["config"]
    with redirect_output(Path(os.devnull)):
        from alignlib.training.export import export_checkpoint

        export_checkpoint(checkpoint, model, "policy", False, None)
    tree = Move.of(checkpoint.run_folder, tree).settings(tree)
    return Target(str(model), tree, checkpoint.state["data"], pins_at(checkpoint))


def find_checkpoint(source: Path) -> Checkpoint:
    """The checkpoint in `source`, or if that is a run folder, its newest undamaged checkpoint."""
    if Checkpoint(source).has_files() and not is_run(source):
        if damage := Checkpoint(source).damage():
            raise UserError(f"{source} is damaged ({damage}). Export an earlier checkpoint.")
        return Checkpoint(source)
    if checkpoint := Checkpoints(source / "checkpoints").newest_sound():
        return checkpoint
    advice = f" Its finished model is {source / 'model'}" if (source / "model").is_dir() else ""
    raise UserError(f"{source} is neither a checkpoint nor a run folder that has one.{advice}")
