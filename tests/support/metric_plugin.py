"""A metric, written as a user's plugin file would be."""

from dataclasses import dataclass
from statistics import fmean

import alignlib


@alignlib.register("metric", "test-characters")
@dataclass
class Characters(alignlib.Metric):
    def __call__(self, evaluation):
        return {"characters": fmean(len(text) for texts in evaluation.responses.values() for text in texts)}
