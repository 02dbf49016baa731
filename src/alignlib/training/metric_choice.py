"""Which of the registered metrics a run measures. One that cannot be measured is refused before any weights load."""

from dataclasses import fields
from typing import Any

from alignlib.config.config import Config
from alignlib.core.errors import UserError
from alignlib.core.registry import registered
from alignlib.data.loading import Data
from alignlib.evaluation.evaluation import Metric, is_in_all
from alignlib.evaluation.settings import ALL_METRICS
from alignlib.evaluation.situation import Situation
from alignlib.models.loading import ModelSpec


def choose_metrics(config: Config, data: Data, policy: ModelSpec, has_teacher_logits: bool) -> list[Metric]:
    """The metrics of `eval.metrics`."""
    known, asked = registered("metric"), config.eval.metrics
    if not data.held_out and not all(getattr(known.get(name), "has_own_rows", False) for name in asked):
        raise UserError("There are no held-out rows to evaluate on. Set data.eval_path.")
    sections = {*config.component_types, *(each.name for each in fields(config) if getattr(config, each.name))}
    run = Situation(config.eval, data.views, sections, policy.generates, policy.source.is_causal, has_teacher_logits)
    for name in asked:
        if name != ALL_METRICS and (reason := _objection(known[name](), run)):
            raise UserError(f"eval.metrics: {name} {reason}.")
    if ALL_METRICS not in asked:
        return [known[name]() for name in asked]
    return [
        kind() for name, kind in known.items() if name in asked or (is_in_all(kind) and not _objection(kind(), run))
    ]


def _objection(metric: Any, run: Situation) -> str | None:
    """Why a metric cannot be measured. A plugin that does not derive from `Metric` gets that class's checks."""
    return metric.objection(run) if isinstance(metric, Metric) else Metric.objection(metric, run)
