"""The sections that say where a model runs and how it is optimised."""

from dataclasses import dataclass
from typing import Literal

from alignlib.core.bounds import BelowOne, Count, Natural, NonNegative, Positive


@dataclass
class ParallelSettings:
    devices: Count | None = None  # processes on this node; by default one per GPU, or 1 without any
    # DeepSpeed's stage. null is plain torch; auto is that on one device, and stage 2 on several.
    zero_stage: Literal[0, 1, 2, 3, "auto"] | None = "auto"


@dataclass
class OptimizerSettings:
    """AdamW."""

    lr: NonNegative = 1e-5
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0  # on matrices; biases and norms never decay
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural = 0  # in optimizer updates
    clip_norm: NonNegative = 1.0  # 0 is off
