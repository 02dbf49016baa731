"""What of a running session goes into a checkpoint, and how it comes back."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from alignlib.config.config import COMPONENTS
from alignlib.core.errors import UserError
from alignlib.engines.learner import Learner, LossScale
from alignlib.store.checkpoint import Checkpoint
from alignlib.training.context import Session


def capture(run: Session) -> dict[str, Any]:
    """All but the tensors. Random streams, and the position in stored data, follow from the step."""
    return {
        "config": run.config.tree,
        "data": run.data.train.fingerprint,
        "components": component_states(run),
        "learners": {name: _describe(learner) for name, learner in run.learners.items()},
    }


def component_states(run: Session) -> dict[str, Any]:
    return {key: component.state_dict() for key, component in _stateful(run)}


def restore_components(run: Session, states: dict[str, Any]) -> None:
    for key, component in _stateful(run):
        if key in states:
            component.load_state_dict(states[key])


def restore(run: Session, checkpoint: Checkpoint) -> None:
    state = checkpoint.state
    shapes = {name: _shapes(learner) for name, learner in run.learners.items()}
    if shapes != {name: saved["shapes"] for name, saved in state["learners"].items()}:
        raise UserError(
            f"{checkpoint.path} holds other trained weights than this run has. The architecture, the kind of critic "
            "and the LoRA settings cannot change in a resume. Choose a new output_dir."
        )
    for name, learner in run.learners.items():
        saved = state["learners"][name]
        if saved["slots"] != learner.slots:
            raise UserError(
                f"{checkpoint.path} holds the state of another optimizer. Its name, and whether it has momentum or "
                "an ema_decay, cannot change in a resume. Choose a new output_dir."
            )
        learner.restore(checkpoint.tensors(name), saved["updates"])
        if learner.loss_scale and saved["loss_scale"]:
            learner.loss_scale = LossScale(**saved["loss_scale"])
    restore_components(run, state["components"])


def _shapes(learner: Learner) -> dict[str, list[int]]:
    return {name: list(shape) for name, shape in learner.engine.shapes.items()}


def _describe(learner: Learner) -> dict[str, Any]:
    spec = learner.role.spec
    return {
        "updates": learner.updates,
        "loss_scale": learner.loss_scale and dataclasses.asdict(learner.loss_scale),
        "shapes": _shapes(learner),
        "slots": learner.slots,
        # Enough to build the network again, which is all that an export needs.
        "task": spec.task,
        "model": dataclasses.asdict(spec.source.settings),
        "dialect": dataclasses.asdict(spec.source.dialect),
        "fingerprint": spec.source.fingerprint,
    }


def _stateful(run: Session) -> Iterator[tuple[str, Any]]:
    """Every component that offers `state_dict`, and every field of one that does, by config key."""

    def search(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if hasattr(value, "state_dict"):
            yield key, value
        if dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                yield from search(f"{key}.{field.name}", getattr(value, field.name, None))

    for section in COMPONENTS:
        yield from search(section, getattr(run.config, section))
    if hasattr(run.data.train, "state_dict"):
        yield "data", run.data.train
    if run.inputs.corpus:
        yield "pretrain", run.inputs.corpus
