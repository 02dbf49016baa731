"""What a reward is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

from alignlib.core.batch import Record
from alignlib.core.lazy import torch

if TYPE_CHECKING:
    from alignlib.core.ranks import Ranks
    from alignlib.data.template import Template
    from alignlib.models.source import ModelSource


class RewardContext(Protocol):
    """The part of a run that a reward may use."""

    @property
    def ranks(self) -> Ranks: ...

    @property
    def template(self) -> Template:
        """The policy's."""

    def source(self, role: str) -> ModelSource: ...

    def classifier(self, source: ModelSource) -> Callable[[Sequence[Sequence[int]]], torch.Tensor]:
        """Has the run load a model with its others. The result gives the logits of rows, once it has."""


class Reward:
    """Scores text, never token ids, which mean other words to another tokenizer."""

    roles: ClassVar[tuple[str, ...]] = ()  # the model sections of the config that it needs

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        """Asks for any model, and refuses a set-up that cannot work. No weights have loaded yet."""

    def fingerprint(self) -> str | None:
        """Changes whenever code that scores does, so that a resume notices. Models are fingerprinted by the run."""
        return None

    def __call__(
        self, run: RewardContext, records: Sequence[Record], responses: Sequence[str]
    ) -> Sequence[float | None]:
        """A score for each row, or None where there is none. Every rank calls this with all the rows."""
        raise NotImplementedError
