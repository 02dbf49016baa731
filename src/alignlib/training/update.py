"""One optimizer update of the trained roles, which is what a trainer's `run.update` does."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, zeros_like

from alignlib.core.batch import Batch
from alignlib.core.errors import RunError
from alignlib.engines.learner import Learner, step_together
from alignlib.engines.settings import ROUTING_NAMES
from alignlib.losses.base import Loss, Outputs
from alignlib.trainers.base import Statistics
from alignlib.training.models import Models
from alignlib.training.step_metrics import StepMetrics


def update(
    models: Models,
    batch: Batch,
    losses: Mapping[str, Loss],
    pretraining: Loss,
    unless: Callable[[Statistics], bool] | None,
    metrics: StepMetrics,
) -> Statistics:
    """Runs each role's loss backward, steps their optimizers together, and logs the result to `metrics`."""
    plan = models.plan
    by_learner = _losses_by_learner(models, losses)
    learners = {name: models.learners[name] for name in by_learner}
    statistics = _added([_backward(name, learners[name], batch, own) for name, own in by_learner.items()])
    if plan.corpus and plan.config.pretrain and "policy" in losses:
        weighted = partial(_pretraining_loss, pretraining, plan.config.pretrain.coef)
        of_corpus = learners["policy"].backward(plan.corpus.next(len(batch)), weighted)
        statistics = _added([statistics, {name: of_corpus[name] for name in ("loss", "pretrain_loss")}])

    rates = [learner.lr for learner in learners.values()]
    is_finite = math.isfinite(statistics["loss"])
    applied, norms = step_together(list(learners.values()), is_finite and not (unless and unless(statistics)))
    metrics.counted["skipped_updates"] += 0 if applied else 1
    metrics.log(**statistics)
    for (name, learner), rate, norm in zip(learners.items(), rates, norms, strict=True):
        _after_step(learner, "" if name == "policy" else f"{name}_", rate, norm, metrics)

    # An overflow in fp16 is routine, and the loss scale answers it. Nothing else that is not finite will heal.
    overflowed = [learner for learner, norm in zip(learners.values(), norms, strict=True) if not math.isfinite(norm)]
    is_routine = all(learner.loss_scale for learner in overflowed) if overflowed else is_finite
    if not is_routine:
        fix = "Lower optimizer.lr"
        if plan.components.reward:
            fix += ", and check the scale of the reward"
        raise RunError(
            f"The loss ({statistics['loss']:.4g}) or its gradient is not finite, so training stopped before the "
            f"update. {fix}."
        )
    return statistics


def _backward(name: str, learner: Learner, batch: Batch, losses: list[Loss]) -> Statistics:
    statistics = learner.backward(batch, partial(_joint_loss, losses))
    prefix = "" if name == "policy" else f"{name}_"
    return {prefix + key if key in ROUTING_NAMES else key: value for key, value in statistics.items()}


def _losses_by_learner(models: Models, losses: Mapping[str, Loss]) -> dict[str, list[Loss]]:
    """A critic that is a head on the policy shares its pass. If the critic alone has a loss, only that head moves."""
    by_learner: dict[str, list[Loss]] = defaultdict(list)
    for name, loss in losses.items():
        learner = "policy" if name == "critic" and name not in models.roles else name
        if learner not in models.learners:
            raise RunError(f"run.update was given a loss for {name}, but this run trains only the policy and a critic.")
        by_learner[learner].append(loss)
    head_alone = "policy" in by_learner and "policy" not in losses
    if head_alone:
        by_learner["policy"].append(_hold_trunk_still)
    models.learners["policy"].decays = not head_alone
    return by_learner


def _after_step(learner: Learner, prefix: str, rate: float, norm: float, metrics: StepMetrics) -> None:
    """Logs a learner's rate and gradient norm, and adjusts its loss scale."""
    overflowed = not math.isfinite(norm)
    metrics.averaged.setdefault(f"{prefix}lr", [rate])  # that of the step's first update
    if not overflowed:
        metrics.log(**{f"{prefix}grad_norm": norm})
    if learner.loss_scale:
        metrics.log(**{f"{prefix}loss_scale": learner.loss_scale.value})
        metrics.counted[f"{prefix}overflows"] += 1 if overflowed else 0
        learner.loss_scale.adjust(overflowed)


def _hold_trunk_still(outputs: Any, batch: Batch) -> dict[str, Tensor]:
    """A loss that gives every weight a gradient, as ZeRO expects, and makes all but the value head's zero."""
    outputs.hidden.register_hook(zeros_like)
    return {"loss": outputs.log_probs.sum() * 0}


def _pretraining_loss(loss: Loss, coef: float, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
    value = loss(outputs, batch)["loss"]
    return {"loss": coef * value, "pretrain_loss": value}


def _joint_loss(losses: list[Loss], outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
    return _added([loss(outputs, batch) for loss in losses])


def _added(terms: list[Mapping[str, Any]]) -> dict[str, Any]:
    """The sum of each name over the dictionaries that have it."""
    return {name: sum(term[name] for term in terms if name in term) for term in terms for name in term}
