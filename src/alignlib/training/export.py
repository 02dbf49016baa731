"""The trained models as folders: at the end of a run, or later from any checkpoint."""

import json
import logging
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from alignlib.config.settings import ExportSettings
from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.engines.learner import Learner
from alignlib.engines.placement import DTYPES
from alignlib.engines.stepping import EMA
from alignlib.models.export import Export, prepare_export
from alignlib.models.loading import ModelSpec
from alignlib.models.rounding import Overflow
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource
from alignlib.reporting.model_card import write_card
from alignlib.store.checkpoint import Checkpoint
from alignlib.store.exports import UNFINISHED
from alignlib.store.facts import Facts
from alignlib.store.folder import RunFolder
from alignlib.store.moves import Move
from alignlib.store.pins import commit_in
from alignlib.training.models import Models
from alignlib.training.plan import RunPlan

logger = logging.getLogger(__name__)


def export_run(models: Models, folder: RunFolder, step: int) -> None:
    """Writes every trained role into the run folder. Every rank must call this."""
    is_main, unfinished = models.plan.ranks.is_main, folder.path / UNFINISHED
    try:
        if overflow := _write_results(models, unfinished, models.plan.config.export.dtype):
            # To stop here would lose the training of a run that has no checkpoint.
            logger.warning(f"{overflow} So the results are written in fp32.")
            _write_results(models, unfinished, "fp32")
        if is_main:
            _publish(unfinished, folder, models.plan.config.tree, step)
    finally:
        if is_main:
            shutil.rmtree(unfinished, ignore_errors=True)


def _write_results(models: Models, unfinished: Path, dtype: str) -> str | None:
    """Fills the folder from nothing. If a weight is too large for `dtype`, every rank is told which."""
    ranks, overflow = models.plan.ranks, None
    if ranks.is_main:
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
    for role, learner, averaged in _results(models):
        weights = learner.weights(averaged)
        if ranks.is_main and not overflow:
            precision = learner.engine.placement.precision if dtype == "auto" else dtype
            try:
                _save(prepare_export(learner.role.spec, weights, DTYPES[precision]), role, unfinished, averaged)
            except Overflow as error:
                overflow = str(error)
        deque(weights, maxlen=0)  # every rank joins each gather
    return ranks.on_main(lambda: overflow)


def _publish(unfinished: Path, folder: RunFolder, tree: Tree, step: int) -> None:
    """Gives the results their cards and their real names. Earlier results are set aside."""
    for result in (*unfinished.glob("model*"), *unfinished.glob("adapter*")):
        write_card(result, tree, step, folder.path, averaged=result.name.endswith("-ema"))
    folder.exports.set_aside()
    for result in list(unfinished.iterdir()):
        storage.publish(result, folder.path / result.name)


def _results(models: Models) -> Iterator[tuple[str, Learner, bool]]:
    """Each trained role with its learner, once for its weights and once more if it has their moving average."""
    for role, learner in models.learners.items():
        yield role, learner, False
        if learner.settings.ema_decay is not None:
            yield role, learner, True


def _save(export: Export, role: str, folder: Path, averaged: bool) -> None:
    suffix = "-ema" if averaged else ""
    if export.adapter:
        export.save_adapter(folder / (("adapter" if role == "policy" else f"{role}-adapter") + suffix))
    export.save_model(folder / (("model" if role == "policy" else role) + suffix))
    if export.value_head and not averaged:
        export.save_value_head(folder / "critic")


def asks_for_another_dtype(plan: RunPlan, folder: RunFolder, facts: Facts) -> bool:
    """Whether `export.dtype` has changed since the run finished, so that its results must be written again."""
    before, now = _dtype_setting(facts["config"]), plan.config.export.dtype
    results = {"model": plan.roles.policy, "critic": plan.roles.critic}
    wanted = {
        name: plan.layout.place(spec).precision if now == "auto" else now for name, spec in results.items() if spec
    }
    if before == now or all(_stated_dtype(folder.path / name) == each for name, each in wanted.items()):
        return False
    if facts.get("last_step", facts.get("total_steps")) not in folder.checkpoints.by_step():
        raise UserError(
            f"export.dtype is now {now}, but {folder.path} finished with {before}, and its last step has no checkpoint "
            f"to export again. Set export.dtype={before}, or choose a new output_dir to train again."
        )
    logger.warning(
        f"export.dtype was {before} and is now {now}, so the run's results are written again. To a later stage or "
        "another run that started from them, they are then another model."
    )
    return True


def _dtype_setting(tree: Tree) -> str:
    """A run's `export.dtype`. The first release had no such key."""
    return tree.get("export", {}).get("dtype", ExportSettings.dtype)


def _stated_dtype(result: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stated = json.loads((result / "config.json").read_bytes())["dtype"]
        return {str(dtype): name for name, dtype in DTYPES.items()}[f"torch.{stated}"]
    return None


def export_checkpoint(
    checkpoint: Checkpoint,
    target: Path,
    role: str,
    adapter: bool,
    base: str | None,
    averaged: bool = False,
    dtype: str | None = "fp32",
) -> None:
    """Writes a role's model, or its adapter, to `target`.

    `base` is where the starting model is, if it has moved. `dtype` is a value of `export.dtype`, or None for the run's.
    """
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
    precision = _precision(checkpoint, role, dtype or _dtype_setting(checkpoint.state["config"]))
    export = prepare_export(ModelSpec(source, saved["task"]), weights, DTYPES[precision])
    with storage.exported_folder(target) as unfinished:
        try:
            if adapter:
                export.save_adapter(unfinished)
            else:
                export.save_model(unfinished)
        except Overflow as error:
            raise UserError(f"{error} Use --dtype {'bf16' if precision == 'fp16' else 'fp32'}.") from None
        if role == "policy":
            state = checkpoint.state
            write_card(unfinished, state["config"], state["step"], checkpoint.run_folder, averaged)


def _precision(checkpoint: Checkpoint, role: str, dtype: str) -> str:
    """The precision that a value of `export.dtype` stands for."""
    if dtype != "auto":
        return dtype
    state = checkpoint.state
    saved = state["learners"][role]
    # The first release saved only the settings, and their `auto` depended on the machine.
    precision = saved.get("precision") or saved["model"]["precision"] or state["config"]["parallel"]["precision"]
    if precision == "auto":
        logger.warning(f"{checkpoint.path} does not say which precision it was trained in, so the export is in fp32.")
        return "fp32"
    return precision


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
