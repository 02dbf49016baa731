"""The model that `eval` or `generate` is given: a hub name, or the folder of a model, a checkpoint or a run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from alignlib.cli.export import find_checkpoint
from alignlib.core.trees import Tree
from alignlib.reporting.redirect import keep_private, redirect_output
from alignlib.store.folder import RunFolder


@dataclass(frozen=True)
class Target:
    path: str | None
    tree: Tree | None = None  # the config of the run that made it
    trained_on: str | None = None  # the fingerprint of that run's training rows


def split_target(words: list[str]) -> tuple[str | None, list[str]]:
    """The first word, if it is no setting. In the rest, `sampling` means `eval.sampling`."""
    is_target = (
        words and not words[0].lower().endswith((".yaml", ".yml")) and ("=" not in words[0] or Path(words[0]).is_dir())
    )
    rest = [f"eval.{word}" if word.startswith("sampling.") else word for word in words[bool(is_target) :]]
    return words[0] if is_target else None, rest


@contextmanager
def opened(name: str | None) -> Iterator[Target]:
    """A checkpoint is exported for the length of the block. So is the newest of a run that has no model yet."""
    folder = Path(name or "")
    facts = RunFolder(folder).facts() if name else {}
    if facts.get("status") == "finished" and (folder / "model").is_dir():
        yield Target(str((folder / "model").absolute()), facts["config"], facts["fingerprints"]["data"])
    elif facts or (name and (folder / "manifest.json").is_file()):
        keep_private()
        checkpoint = find_checkpoint(folder)
        with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
            with redirect_output(Path(os.devnull)):
                from alignlib.training.export import export_checkpoint

                export_checkpoint(checkpoint, model := Path(scratch, checkpoint.path.name), "policy", False, None)
            yield Target(str(model), checkpoint.state["config"], checkpoint.state["data"])
    else:
        yield Target(name)
