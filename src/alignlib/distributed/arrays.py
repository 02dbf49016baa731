"""Dividing work on rows among the ranks, and exchanging its per-token results as flat arrays.

`Ranks.merge` pickles, which suits a small value for each row. Tokens come through here, so that no rank builds a Python
object for another rank's token.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from alignlib.core.lazy import numpy, torch
from alignlib.distributed.ranks import Ranks

Value = TypeVar("Value")

PIECE = 2**22  # the values in one collective, so that an exchange needs 16 MiB of a GPU at any batch size


def own_rows(ranks: Ranks, count: int) -> range:
    """The indices of this rank's share of `count` rows, for work on the host such as decoding and scoring text."""
    return range(ranks.rank, count, ranks.size)


def map_rows(ranks: Ranks, work: Callable[[int], Value], count: int) -> list[Value]:
    """`work(index)` for each of `count` rows, on every rank. Each rank does its share; the results are pickled."""
    return list(ranks.merge({index: work(index) for index in own_rows(ranks, count)}))


def gather_rows(
    ranks: Ranks, mine: Mapping[int, Any], lengths: Sequence[int], dtype: type[numpy.int32 | numpy.float32]
) -> numpy.ndarray:
    """[sum(lengths)]: the values of all rows, row after row, on every rank.

    `mine` has the values of this rank's rows by index, as lists or arrays. Each row must come from exactly one rank,
    so of a tensor-parallel group only the leader gives any. `lengths` is the same on every rank.

    Each rank writes its rows into zeros, and the ranks add their arrays up. Unlike an all-gather, that needs no padding
    for uneven shares and no second copy to put the rows in order. The sum is of the bits as integers, so it is exact.
    """
    starts = [0, *itertools.accumulate(lengths)]
    flat = numpy.zeros(starts[-1], dtype)
    for index, values in mine.items():
        flat[starts[index] : starts[index + 1]] = values
    if ranks.size > 1:
        with ranks.clock.phase("waiting"):
            for start in range(0, len(flat), PIECE):
                piece = torch.from_numpy(flat[start : start + PIECE].view(numpy.int32))
                summed = piece.to(ranks.device)  # NCCL takes no tensor on the host
                torch.distributed.all_reduce(summed)
                if summed is not piece:
                    piece.copy_(summed)
    return flat


def split_rows(flat: numpy.ndarray, lengths: Sequence[int]) -> list[numpy.ndarray]:
    """Each row of a flat array, as a view."""
    return [flat[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]
