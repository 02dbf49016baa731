"""The algorithm of `alignlib eval` and `alignlib generate` for a model that comes with no run."""

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.registry import register
from alignlib.trainers.base import Trainer


@register("trainer", "none")
@dataclass
class NoTraining(Trainer):
    """A trainer that asks for no other model and has no step, so that a config can name a model alone."""

    encoder_decoders: ClassVar = True
