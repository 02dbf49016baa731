"""The part of a row that one pass runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from alignlib.core.batch import Image


@dataclass(frozen=True)
class Stretch:
    """A row's tokens from `start` on. Those before it are borrowed from another row, or are in a cache."""

    tokens: Sequence[int]  # from the row's first
    start: int = 0
    images: tuple[Image, ...] = ()  # of the whole row; a stretch that starts late starts after them all
    is_long: bool = False  # whether the row takes LongRoPE's long frequencies

    def __len__(self) -> int:
        return len(self.tokens) - self.start
