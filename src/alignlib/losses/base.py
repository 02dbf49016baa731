"""What a loss is given, and what it returns."""

from __future__ import annotations

from typing import Protocol

from alignlib.core.batch import Batch
from alignlib.core.lazy import torch


class Outputs(Protocol):
    """A model's outputs for each target of a micro-batch, in fp32. Only those that are read are computed."""

    @property
    def log_probs(self) -> torch.Tensor: ...

    @property
    def values(self) -> torch.Tensor: ...

    @property
    def scores(self) -> torch.Tensor:
        """One per row: a reward model's output at the row's last token."""


class Loss(Protocol):
    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns `loss` and any statistics to log. Each is a `token_mean` or a `row_mean`, so they add up."""
