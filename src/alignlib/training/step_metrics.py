"""What one step or one evaluation has to report, and how far the run has come."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any


@dataclass
class StepMetrics:
    """Collects the numbers and the sampled responses of one step or one evaluation."""

    averaged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counted: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    samples: list[dict[str, Any]] = field(default_factory=list)  # the lines for samples.jsonl

    def log(self, **metrics: Any) -> None:
        """Adds numbers. A name that is given several times is averaged."""
        for name, value in metrics.items():
            self.averaged[name].append(float(value))

    def values(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.averaged.items()} | self.counted


@dataclass
class Progress:
    """The step that a run is at, and that step's metrics. The trainer's context and the reward's share one."""

    steps_done: int = 0
    metrics: StepMetrics = field(default_factory=StepMetrics)
    is_training: bool = False  # and not evaluating

    def log_in_training(self, metrics: Mapping[str, float]) -> None:
        """Logs numbers that describe how a step went, and would only clutter an evaluation."""
        if self.is_training:
            self.metrics.log(**metrics)
