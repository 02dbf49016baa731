"""What a loss is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from alignlib.core.batch import Batch
from alignlib.core.lazy import torch


class Logits(NamedTuple):
    """Two models' logits over the whole vocabulary, at some of a micro-batch's targets."""

    student: torch.Tensor
    teacher: torch.Tensor
    targets: torch.Tensor
    at: slice  # their places in the micro-batch's per-token tensors

    def log_probs(self, temperature: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
        """The teacher's and the student's."""
        teacher, student = (each if temperature == 1 else each / temperature for each in (self.teacher, self.student))
        return teacher.log_softmax(-1), student.log_softmax(-1)


LogitsLoss = Callable[[Logits], dict[str, "torch.Tensor"]]  # `loss` and any statistics, for each position


class Outputs(Protocol):
    """A model's outputs for each target of a micro-batch, in fp32. Only those that are read are computed."""

    @property
    def log_probs(self) -> torch.Tensor: ...

    @property
    def values(self) -> torch.Tensor: ...

    @property
    def scores(self) -> torch.Tensor:
        """One per row: a reward model's output at the row's last token."""

    def beside_teacher(self, loss: LogitsLoss) -> dict[str, torch.Tensor]:
        """Applies `loss` a chunk at a time. Its term `loss` comes back summed, and the others for each target."""


class Loss(Protocol):
    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns `loss` and any statistics to log. Each is a `token_mean` or a `row_mean`, so they add up."""
