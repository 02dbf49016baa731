"""What one step or one evaluation has to report."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any


@dataclass
class StepMetrics:
    averaged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counted: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    samples: list[dict[str, Any]] = field(default_factory=list)

    def metrics(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.averaged.items()} | self.counted
