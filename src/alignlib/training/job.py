"""What the workers of a run are to do."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Job:
    name: Literal["train", "rollout", "precompute", "eval", "generate"] = "train"
    weights: str | None = None  # a model's folder that takes the place of `model`, which is then its reference
    label: str | None = None  # what the user called that model
    trained_on: str | None = None  # the fingerprint of its training rows

    @property
    def only_reads(self) -> bool:
        return self.name in ("eval", "generate")
