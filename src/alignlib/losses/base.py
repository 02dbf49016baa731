"""What a loss is given, what it returns, and the check that a user's loss has what its trainer needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from alignlib.core.batch import Batch
from alignlib.core.errors import Problem, UserError
from alignlib.core.lazy import torch


class Logits(NamedTuple):
    """The student's and the teacher's logits at a chunk of a micro-batch's targets, from `Outputs.beside_teacher`."""

    student: torch.Tensor  # [positions, vocabulary]
    teacher: torch.Tensor  # [positions, vocabulary], with no gradient
    targets: torch.Tensor  # [positions]: the token ids that follow
    at: slice  # where these positions lie in the micro-batch's per-token columns

    def log_probs(self, temperature: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
        """The teacher's log-probabilities and then the student's, each [positions, vocabulary]."""
        teacher, student = (each if temperature == 1 else each / temperature for each in (self.teacher, self.student))
        return teacher.log_softmax(-1), student.log_softmax(-1)


LogitsLoss = Callable[[Logits], dict[str, "torch.Tensor"]]  # returns `loss` and any statistics, each [positions]


class Outputs(Protocol):
    """A model's outputs on one micro-batch, in fp32. alignlib makes it, and passes it to a loss.

    Each output is computed when it is first read, so a loss pays only for those that it uses.
    """

    @property
    def log_probs(self) -> torch.Tensor:
        """[targets]: the log-probability of each target token, at the batch's temperature."""

    @property
    def values(self) -> torch.Tensor:
        """[targets]: a critic's value of the text before each target token."""

    @property
    def scores(self) -> torch.Tensor:
        """[rows]: a reward model's output at each row's last token."""

    def beside_teacher(self, loss: LogitsLoss) -> dict[str, torch.Tensor]:
        """Applies `loss` to this model's and the teacher's `Logits`, a chunk of positions at a time to bound memory.

        The term `loss` comes back as its sum over the targets, and alone has a gradient. The others are [targets].
        """


class Loss(Protocol):
    """What `run.update` and `Role.measure` take: any function or object that can be called in this way."""

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        """Returns scalars by name: `loss`, which is minimised, and any statistics to log.

        `batch` is one micro-batch, and the results of all micro-batches are added up. So reduce every term with
        `batch.token_mean` or `batch.row_mean`, which divide by the count of the whole update, and never with `mean`.
        """


def check_interface(loss: Any, base: type, *, writes: str = "__call__", reads: Iterable[str] = ()) -> None:
    """Refuses a loss that a trainer could not use in the place of a `base`.

    It need not derive from `base`, but must take two arguments and have the attributes that the trainer `reads`.
    If it does derive from it, it must override the method that a subclass `writes`.
    """
    name, usual = type(loss).__name__, f"alignlib.{base.__name__}"
    if isinstance(loss, base) and not (_overrides(loss, base, writes) or _overrides(loss, base, "__call__")):
        raise Problem("loss.name", f"loss.name: {name} derives from {usual}, so it must define `{writes}`. Add it.")
    if not _takes_two_arguments(loss):
        raise Problem(
            "loss.name",
            f"loss.name: this algorithm calls its loss with two arguments, which {name} does not take. "
            f"Derive it from {usual}, and define `{writes}` with the parameters that it has there.",
        )
    if missing := [attribute for attribute in reads if not hasattr(loss, attribute)]:
        raise Problem(
            "loss.name",
            f"loss.name: {name} lacks {', '.join(missing)}, which this algorithm reads from its loss. "
            f"Derive it from {usual}, which has defaults.",
        )


def check_uses_reference(loss: Any) -> None:
    """Refuses a loss that turns the reference off, for a trainer that reads the reference itself."""
    if not getattr(loss, "uses_reference", True):
        raise Problem(
            "loss.name",
            f"loss.name: {type(loss).__name__} turns the reference off, but this algorithm measures the KL to it. "
            "Remove `uses_reference` from the class.",
        )


def check_pairs(loss: Any, batch: Batch) -> None:
    """Refuses a batch whose pairs could be split between micro-batches, and would be counted as two rows each."""
    if batch.group_size != 2:
        raise UserError(
            f"The loss {type(loss).__name__} compares pairs of rows, but its batch is not grouped in pairs. In the "
            "trainer, put each chosen row just before its rejected one, and pass `batch.grouped(2)`."
        )


def _overrides(loss: Any, base: type, method: str) -> bool:
    return getattr(type(loss), method) is not getattr(base, method)


def _takes_two_arguments(loss: Any) -> bool:
    try:
        inspect.signature(loss).bind(None, None)
    except TypeError:  # also raised for an object that cannot be called
        return False
    return True
