"""Evaluating a run's models on its held-out rows."""

from typing import Any

from alignlib.evaluation.evaluation import Evaluation, Metric
from alignlib.training.context import TrainerRun


def evaluate_after(run: TrainerRun, step: int) -> dict[str, Any] | None:
    """The `metrics` and `samples` of the trainer's own evaluation and of `eval.metrics`, or None with no rows."""
    plan = run.plan
    if not plan.data.held_out:
        return None
    run.begin("eval", step)
    plan.trainer.evaluate(run, plan.data.held_out_batch())
    results = run.metrics.values() | measure(run, plan.metrics)
    metrics = {f"eval/{name}": value for name, value in results.items()}
    return {"step": step, "metrics": metrics, "samples": run.metrics.samples}


def measure(run: TrainerRun, metrics: list[Metric]) -> dict[str, Any]:
    """The results of registered metrics. Any responses that they read are added to the run's samples."""
    evaluation = evaluation_of(run)
    results = {name: value for metric in metrics for name, value in metric(evaluation).items()}
    run.metrics.samples += evaluation.samples()
    return results


def evaluation_of(run: TrainerRun) -> Evaluation:
    """The object that each metric is given."""
    roles = {name: role for name, role in run.models.roles.items() if name != "critic"}
    context = min(role.spec.source.context for role in roles.values())
    return Evaluation(run.config.eval, run.plan.data.views, roles, context, run.scores)
