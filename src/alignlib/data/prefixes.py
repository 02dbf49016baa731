"""Common prefixes of texts, token ids, chats and paths."""

from collections.abc import Sequence
from typing import Any


def shared_start(sides: Sequence[Sequence[Any]]) -> int:
    """The length of the common prefix of one or two sequences."""
    differences = (at for at, column in enumerate(zip(*sides, strict=False)) if column[0] != column[-1])
    return next(differences, min(map(len, sides)))
