"""Evaluating a run's models on its held-out rows."""

import logging
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from alignlib.evaluation.evaluation import Evaluation, Metric
from alignlib.models.settings import DecodingSettings
from alignlib.training.context import TrainerRun

logger = logging.getLogger(__name__)


@dataclass
class Measured:
    """What some registered metrics have found."""

    results: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, dict[str, Any]] = field(default_factory=dict)  # the settings behind each result that sampled
    by_prompt: dict[str, dict[str, float]] = field(default_factory=dict)

    def how_sampled(self) -> list[str]:
        """A sentence for each way in which responses were sampled."""
        names: dict[str, list[str]] = {}
        for name, settings in self.sampling.items():
            if not name.endswith(("_std", "_sem", "_unreadable", "_curve")):
                names.setdefault(_described(DecodingSettings(**settings)), []).append(name)
        return [f"{', '.join(own)}: {way}." for way, own in names.items()]


def evaluate_after(run: TrainerRun, step: int) -> dict[str, Any] | None:
    """The `metrics` and `samples` of the trainer's own evaluation and of `eval.metrics`, or None with neither."""
    plan = run.plan
    if not (plan.data.held_out or plan.metrics):
        return None
    run.begin("eval", step)
    if plan.data.held_out:
        plan.trainer.evaluate(run, plan.data.held_out_batch())
    own = run.metrics.values()
    measured = measure(run, plan.metrics)
    if step == 0:
        for sentence in measured.how_sampled():
            logger.info(sentence)
    metrics = {f"eval/{name}": value for name, value in (own | measured.results).items()}
    return {"step": step, "metrics": metrics, "samples": run.metrics.samples}


def measure(run: TrainerRun, metrics: list[Metric]) -> Measured:
    """Runs registered metrics. Any responses that they read are added to the run's samples."""
    usual, sampling = evaluation_of(run), run.config.sampling
    free = replace(usual, protocol=run.config.eval.free_sampling(sampling.max_new_tokens if sampling else 0))
    if free.decoding == usual.decoding:
        free = usual
    measured = Measured(by_prompt=usual.by_prompt)
    for metric in metrics:
        evaluation = free if getattr(metric, "samples_freely", False) else usual
        evaluation.used.clear()
        results = metric(evaluation)
        measured.results |= results
        if evaluation.used:
            measured.sampling |= dict.fromkeys(results, asdict(evaluation.used[-1]))
    run.metrics.samples += usual.samples()
    if free is not usual:
        run.metrics.samples += [line | {"sampling": "free"} for line in free.samples()]
    return measured


def evaluation_of(run: TrainerRun) -> Evaluation:
    """The object that each metric is given."""
    roles = {name: role for name, role in run.models.roles.items() if name != "critic"}
    # A teacher with other tokens never reads the policy's, and its context is counted in its own.
    readers = [role for name, role in roles.items() if name != "teacher" or run.plan.teacher_template is run.template]
    context = min(role.spec.source.context for role in readers)
    return Evaluation(run.config.eval, run.plan.data.views, roles, context, run.scores, grade=run.with_teacher)


def _described(settings: DecodingSettings) -> str:
    if settings.searches:
        parts = [f"searched with {settings.beams} beams" if settings.beams > 1 else "greedy"]
    else:
        parts = [f"sampled at temperature {settings.temperature:g}"]
        if settings.top_k:
            parts.append(f"top-k {settings.top_k}")
        if settings.top_p < 1:
            parts.append(f"top-p {settings.top_p:g}")
    parts.append(f"at most {settings.max_new_tokens:,} new tokens")
    if settings.max_length < 2**31:
        parts.append(f"{settings.max_length:,} with the prompt")
    parts.append(f"no {settings.no_repeat_ngram}-gram twice" if settings.no_repeat_ngram else "no n-gram ban")
    if settings.repetition_penalty != 1:
        parts.append(f"a repetition penalty of {settings.repetition_penalty:g}")
    return ", ".join(parts)
