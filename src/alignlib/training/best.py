"""Following the metric of `checkpoint.best`, so that the checkpoint with its best value is kept."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from alignlib.config.settings import CheckpointSettings
from alignlib.core.errors import UserError, suggest
from alignlib.training.plan import RunPlan


class BestSoFar:
    """The best evaluation of a run."""

    def __init__(self, plan: RunPlan) -> None:
        self.plan, self.settings = plan, plan.config.checkpoint
        self.record: dict[str, Any] | None = None  # its `value` and `step`, with `_terms`; checkpoints hold this

    @cached_property
    def _terms(self) -> dict[str, str]:
        """A value can be compared only with others of the same metric and direction, on the same rows."""
        metric = f"{self.settings.best_direction} {self.settings.best}"
        return {"metric": metric, "rows": self.plan.data.held_out_fingerprint}

    def restore(self, saved: dict[str, Any] | None) -> None:
        """Goes on from a checkpoint's record, if that is of the same comparison."""
        if saved and self._terms.items() <= saved.items() and math.isfinite(saved["value"]):
            self.record = saved

    def offer(self, metrics: Mapping[str, float], step: int) -> bool:
        """Whether these metrics are the best so far. A value that is not finite never is."""
        value = metrics.get(self.settings.best or "")
        if value is None or not math.isfinite(value):
            return False
        sign = 1 if self.settings.best_direction == "highest" else -1
        if self.record and sign * value <= sign * self.record["value"]:
            return False
        self.record = {**self._terms, "value": value, "step": step}
        return True


def check_is_measured(settings: CheckpointSettings, metrics: Mapping[str, Any]) -> None:
    """Refuses a `checkpoint.best` that is not a number among an evaluation's metrics."""
    best = settings.best
    if best and (best not in metrics or isinstance(metrics[best], list)):
        raise UserError(f"checkpoint.best={best} is not a metric of this run. {suggest(best, set(metrics) - {best})}")
