"""The texts of a batch's responses, of which each rank decodes only its share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from alignlib.core.batch import Row
from alignlib.distributed.arrays import map_rows

if TYPE_CHECKING:
    from alignlib.distributed.ranks import Ranks


class ResponseTexts(Sequence[str]):
    """The responses of `rows` as text. Each is decoded when this rank first reads it."""

    def __init__(self, ranks: Ranks, rows: Sequence[Row], decode: Callable[[Row], str]) -> None:
        self._ranks, self._rows, self._decode = ranks, rows, decode
        self._texts: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        if index not in self._texts:
            self._texts[index] = self._decode(self._rows[index])
        return self._texts[index]

    def gathered(self, count: int | None = None) -> list[str]:
        """The first `count` texts, or all. Every rank must call this: it decodes its share, and is sent the rest."""
        return map_rows(self._ranks, self.__getitem__, len(self) if count is None else min(count, len(self)))


def all_texts(responses: Sequence[str]) -> list[str]:
    """The texts as a list. Every rank must call this."""
    return responses.gathered() if isinstance(responses, ResponseTexts) else list(responses)


def texts_for(reward: Any, responses: Sequence[str]) -> Sequence[str]:
    """The `responses` to call a reward with. Every rank must call this.

    The built-in `__call__` methods read only the rank's share. A plugin's may read every text, and pass them to a
    library that takes only a list, so it gets one.
    """
    is_built_in = type(reward).__call__.__module__.startswith(f"{__package__}.")
    return responses if is_built_in else all_texts(responses)
