"""Random streams: each use of randomness has a key, and the key alone determines its numbers.

No generator's state has to be saved in a checkpoint or shared between ranks.
"""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.random import Generator

Key = tuple[int | str, ...]  # names a random stream


def stream(*key: int | str) -> Generator:
    """A new NumPy generator, seeded by a key such as `(seed, "train", step, "sample", row)`.

    The same key gives the same numbers on every rank and after a resume. In a trainer, extend the batch's key with a
    word of your own: `stream(*batch.key, "my-choice")`.
    """
    from numpy.random import PCG64, Generator

    digest = hashlib.sha256("/".join(map(str, key)).encode()).digest()
    return Generator(PCG64(int.from_bytes(digest)))
