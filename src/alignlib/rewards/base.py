"""What a reward is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

from alignlib.core.batch import Record

if TYPE_CHECKING:
    from alignlib.core.ranks import Ranks
    from alignlib.engines.role import Role
    from alignlib.models.source import ModelSource


class RewardContext(Protocol):
    """The part of a run that a reward may use."""

    @property
    def ranks(self) -> Ranks: ...

    def source(self, role: str) -> ModelSource: ...

    def load_classifier(self, source: ModelSource) -> Role: ...


class Reward:
    """Scores text, never token ids, which mean other words to another tokenizer."""

    roles: ClassVar[tuple[str, ...]] = ()  # the model sections of the config that it needs

    def check(self, run: RewardContext, records: Sequence[Record]) -> None:
        """Refuses a set-up that cannot work, before any weights load."""

    def load(self, run: RewardContext) -> None:
        """Loads any model."""

    def __call__(
        self, run: RewardContext, records: Sequence[Record], responses: Sequence[str]
    ) -> Sequence[float | None]:
        """A score for each row, or None where there is none. Every rank calls this with all the rows."""
        raise NotImplementedError
