"""What a trainer is, and the run as it sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from alignlib.buffers.base import Buffer
from alignlib.core.batch import Batch
from alignlib.data.settings import Kind, Stage
from alignlib.losses.base import Loss

if TYPE_CHECKING:
    from alignlib.engines.role import Role

Statistics = Mapping[str, float]


class Run(Protocol):
    """Every call takes the whole batch and gives every rank the same result, so a trainer needs no distributed code."""

    policy: Role
    reference: Role
    critic: Role  # the policy itself, where the critic is a head on it
    loss: Loss
    buffer: Buffer

    def score(self, rollout: Batch) -> Batch:
        """The rows that the reward could score, with `scores`."""

    def with_reference(self, batch: Batch) -> Batch:
        """With `reference_log_probs`, each row's sum, unless the loss needs no reference."""

    def update(self, batch: Batch, *, unless: Callable[[Statistics], bool] | None = None, **losses: Loss) -> Statistics:
        """One optimizer step of each named role on its loss, or of none if `unless` holds of the losses' statistics."""

    def log(self, **metrics: Any) -> None:
        """Adds numbers to this step's line. A name given several times is averaged."""


class Trainer:
    # The config sections that it uses beyond those of every run, with any values that differ from their defaults.
    sections: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    takes: ClassVar[Kind] = "prompts"
    stage: ClassVar[Stage] = "rl"  # whose part of `data.shares` it gets
    loss_family: ClassVar[str] = "policy"  # the `family` of the losses that it can use
    encoder_decoders: ClassVar[bool] = False

    def step(self, run: Run, batch: Batch, /) -> None:
        raise NotImplementedError

    def evaluate(self, run: Run, batch: Batch, /) -> None:
        """Logs metrics of the held-out rows, and changes nothing."""
        raise NotImplementedError


@dataclass
class OfflineTrainer(Trainer):
    """Its rows are known beforehand, and so the reference's log-probabilities can be."""

    stage: ClassVar = "reward"
    encoder_decoders: ClassVar = True

    precompute: bool = False  # store them in the cache before training, which then holds no reference
    reference_file: str | None = None  # store them here instead
