"""What a run offers to its metrics, as far as that is known before any weights load."""

from collections.abc import Collection
from dataclasses import dataclass

from alignlib.data.views import Views
from alignlib.evaluation.settings import EvalSettings


@dataclass(frozen=True)
class Situation:
    """What `Metric.objection` is given."""

    settings: EvalSettings
    views: Views  # the held-out rows
    sections: Collection[str]  # of the config, that the run has
    generates: bool  # false for a reward model
    is_causal: bool
    has_teacher_logits: bool  # false if the teacher is served, or has other tokens

    @property
    def has_plain_text(self) -> bool:
        return self.views.builder.kind == "text"
