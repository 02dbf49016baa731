"""The trained models as folders: at the end of a run, or later from any checkpoint."""

import logging
import shutil
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.engines.learner import Learner
from alignlib.engines.stepping import EMA
from alignlib.models.export import Export
from alignlib.models.loading import ModelSpec
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource
from alignlib.reporting.model_card import write_card
from alignlib.store.checkpoint import Checkpoint
from alignlib.store.exports import UNFINISHED
from alignlib.store.folder import RunFolder
from alignlib.store.moves import Move
from alignlib.store.pins import commit_in
from alignlib.training.models import Models

logger = logging.getLogger(__name__)


def export_run(models: Models, folder: RunFolder, step: int) -> None:
    """Writes every trained role into the run folder. Every rank must call this."""
    if not models.plan.ranks.is_main:
        for _, learner, averaged in _results(models):
            deque(learner.weights(averaged), maxlen=0)  # every rank joins each gather
        return
    unfinished = folder.path / UNFINISHED
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        for role, learner, averaged in _results(models):
            _save(Export(learner.role.spec, learner.weights(averaged)), role, unfinished, "-ema" if averaged else "")
        for result in (*unfinished.glob("model*"), *unfinished.glob("adapter*")):
            write_card(result, models.plan.config.tree, step, folder.path, averaged=result.name.endswith("-ema"))
        folder.exports.set_aside()
        for result in list(unfinished.iterdir()):
            storage.publish(result, folder.path / result.name)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _results(models: Models) -> Iterator[tuple[str, Learner, bool]]:
    """Each trained role with its learner, once for its weights and once more if it has their moving average."""
    for role, learner in models.learners.items():
        yield role, learner, False
        if learner.settings.ema_decay is not None:
            yield role, learner, True


def _save(export: Export, role: str, folder: Path, suffix: str) -> None:
    if export.network.adapter:
        export.save_adapter(folder / (("adapter" if role == "policy" else f"{role}-adapter") + suffix))
    if export.network.value_head and not suffix:
        export.save_value_head(folder / "critic")
    export.save_model(folder / (("model" if role == "policy" else role) + suffix))


def export_checkpoint(
    checkpoint: Checkpoint, target: Path, role: str, adapter: bool, base: str | None, averaged: bool = False
) -> None:
    """Writes a role's model, or its adapter, to `target`. `base` is where the starting model is, if it has moved."""
    if not (saved := checkpoint.state["learners"].get(role)):
        raise UserError(f"{checkpoint.path} has no separate {role}, only {' and '.join(checkpoint.state['learners'])}.")
    settings = TypeAdapter(TrainedModelSettings).validate_python(saved["model"])
    if adapter and not settings.uses_lora:
        raise UserError(f"The {role} was trained in full, so it has no adapter. Leave out --adapter.")
    if averaged and EMA not in saved["slots"]:
        raise UserError(f"The {role} was trained with no ema_decay, so it has no moving average. Leave out --ema.")
    source = ModelSource("model", replace(settings, path=base, revision=None)) if base else _start(checkpoint, role)
    if Path(source.path).is_absolute() and not Path(source.path).exists():
        raise UserError(f"The run started from {source.path}, which is gone. Give its new place with --base.")
    if settings.uses_lora and source.fingerprint != saved["fingerprint"]:
        if Path(source.path).is_dir() == Path(saved["model"]["path"]).is_absolute():
            raise UserError(
                f"{source.path} is not the model that the adapter was trained on. Give that one with --base."
            )
        logger.warning(f"A hub model and a folder cannot be compared: make sure that {source.path} is {settings.path}.")
    source.adopt(TokenizerChanges(**saved["dialect"]))
    weights = checkpoint.weights(role, EMA if averaged and saved["updates"] else "weight")
    export = Export(ModelSpec(source, saved["task"]), weights)
    with storage.exported_folder(target) as unfinished:
        if adapter:
            export.save_adapter(unfinished)
        else:
            export.save_model(unfinished)
        if role == "policy":
            state = checkpoint.state
            write_card(unfinished, state["config"], state["step"], checkpoint.run_folder, averaged)


def _start(checkpoint: Checkpoint, role: str) -> ModelSource:
    """The model that a role started from. One that has moved with the run is known by its content."""
    saved, move = checkpoint.state["learners"][role], Move.of(checkpoint.run_folder, checkpoint.state["config"])
    validated = TypeAdapter(TrainedModelSettings).validate_python
    if (settings := move.settings({"model": saved["model"]})["model"]) != saved["model"]:
        moved = ModelSource("model", validated(settings))
        if moved.fingerprint == saved["fingerprint"]:
            return moved
    # The first release saved the revision as it was given, and its commit only in the fingerprint.
    return ModelSource("model", validated(saved["model"] | {"revision": commit_in(saved["fingerprint"])}))
