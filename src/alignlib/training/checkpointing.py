"""What of a running job goes into a checkpoint, and how it comes back."""

import dataclasses
from collections.abc import Callable
from typing import Any

from alignlib.core.errors import UserError
from alignlib.engines.learner import Learner, LossScale
from alignlib.models.released_names import is_of_expert_adapter, is_of_tower, renamed
from alignlib.store.checkpoint import Checkpoint, Checkpoints
from alignlib.training import component_state
from alignlib.training.models import Models


@dataclasses.dataclass
class Extras:
    """What a checkpoint gets beyond the models and the present state of the components."""

    state: dict[str, Any] = dataclasses.field(default_factory=dict)  # more keys of state.json
    components: dict[str, Any] = dataclasses.field(default_factory=dict)  # in place of their present states
    files: dict[str, Callable[[], bytes]] = dataclasses.field(default_factory=dict)  # how to make each, by name


def save(models: Models, checkpoints: Checkpoints, step: int, best: dict[str, Any] | None, extras: Extras) -> None:
    """Writes the checkpoint of a step. Every rank must call this. Random streams follow from the step alone."""
    ranks = models.plan.ranks
    tensors = {name: learner.tensors() for name, learner in models.learners.items()}
    state = _state(models, step, best, extras) if ranks.is_main else {}
    files = {name: make() for name, make in extras.files.items() if ranks.is_main}
    checkpoints.write(step, state, tensors, ranks, files)


def _state(models: Models, step: int, best: dict[str, Any] | None, extras: Extras) -> dict[str, Any]:
    plan = models.plan
    return {
        "step": step,
        "best": best,
        "config": plan.config.tree,
        "data": plan.data.train.fingerprint,
        "components": component_state.capture(plan) | extras.components,
        "learners": {name: _describe(learner) for name, learner in models.learners.items()},
        **extras.state,
    }


def restore(models: Models, checkpoint: Checkpoint) -> None:
    """Puts a checkpoint's weights, optimizer state and components' state into loaded models."""
    state = checkpoint.state
    if models.learners.keys() != state["learners"].keys() or not all(
        _fits(state["learners"][name]["shapes"], learner) for name, learner in models.learners.items()
    ):
        raise UserError(
            f"{checkpoint.path} holds other trained weights than this run has. The architecture, the kind of critic "
            "and the LoRA settings cannot change in a resume. Choose a new output_dir."
        )
    for name, learner in models.learners.items():
        saved = state["learners"][name]
        if saved["slots"] != learner.slots:
            raise UserError(
                f"{checkpoint.path} holds the state of another optimizer. Its name, and whether it has momentum or "
                "an ema_decay, cannot change in a resume. Choose a new output_dir."
            )
        names = renamed(saved["shapes"], learner.engine.shapes)
        tensors = checkpoint.tensors(name, ranks=models.plan.ranks)
        learner.restore(
            ((names[each], slot, whole) for each, slot, whole in tensors if each in names), saved["updates"]
        )
        if learner.loss_scale and saved["loss_scale"]:
            learner.loss_scale = LossScale(**saved["loss_scale"])
    component_state.restore(models.plan, state["components"])


def _fits(saved: dict[str, list[int]], learner: Learner) -> bool:
    """Whether a checkpoint has the learner's weights. `models/released_names.py` says how an old one may differ."""
    shapes, skeleton = _shapes(learner), learner.role.spec.source.skeleton
    names = renamed(saved, shapes)
    spare = [name for name in saved if name not in names and not is_of_tower(name.removeprefix("model."), skeleton)]
    lacking = [name for name in shapes.keys() - names.values() if not is_of_expert_adapter(name)]
    return not (spare or lacking) and all(saved[name] == shapes[now] for name, now in names.items())


def _shapes(learner: Learner) -> dict[str, list[int]]:
    return {name: list(shape) for name, shape in learner.engine.shapes.items()}


def _describe(learner: Learner) -> dict[str, Any]:
    spec = learner.role.spec
    return {
        "updates": learner.updates,
        "loss_scale": dataclasses.asdict(learner.loss_scale) if learner.loss_scale else None,
        "shapes": _shapes(learner),
        "slots": learner.slots,
        # Enough to build the network again, which is all that an export needs.
        "task": spec.task,
        "precision": learner.engine.placement.precision,
        "model": dataclasses.asdict(spec.source.settings),
        "dialect": dataclasses.asdict(spec.source.tokenizer_changes),
        "fingerprint": spec.source.fingerprint,
    }
