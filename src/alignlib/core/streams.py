"""Random numbers as a function of what they are for, so that no generator's state has to be shared or saved."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.random import Generator

Key = tuple[int | str, ...]


def stream(*key: int | str) -> Generator:
    """The generator of a key such as (seed, "train", step, "sample", row)."""
    from numpy.random import PCG64, Generator

    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    return Generator(PCG64(int.from_bytes(digest)))
