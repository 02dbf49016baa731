"""A metric plugin, which is loaded from ALIGNLIB_PLUGINS."""

from dataclasses import dataclass

import alignlib
from alignlib.evaluation.metrics import Metric, over_seeds


@alignlib.register("metric", "longest")
@dataclass
class Longest(Metric):
    def __call__(self, evaluation):
        replies = evaluation.batch("replies")
        longest = over_seeds("longest", (max(map(len, texts)) for texts in evaluation.responses.values()))
        return longest | {
            "least_log_prob": evaluation.policy.log_probs(replies).min().item(),
            "references": sum(map(len, evaluation.references)),
        }
