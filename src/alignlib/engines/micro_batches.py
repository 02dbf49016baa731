"""Dividing rows among ranks and micro-batches. Every rank computes the same plan, so none has to be told."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence


def share_out(tokens: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's row indices, longest first, balanced by tokens."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(tokens)), key=lambda index: -tokens[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + tokens[index], rank))
    return shares


def fill(share: Iterable[int], tokens: Sequence[int], budget: int, padded: bool) -> list[list[int]]:
    """Cuts a rank's rows, longest first, into micro-batches of at most `budget` tokens. A longer row runs alone."""
    runs: list[list[int]] = []
    used = 0
    for index in share:
        cost = tokens[runs[-1][0]] if padded and runs else tokens[index]
        if runs and used + cost <= budget:
            runs[-1].append(index)
            used += cost
        else:
            runs.append([index])
            used = tokens[index]
    return runs


def plan(tokens: Sequence[int], ranks: int, budget: int, padded: bool) -> list[list[list[int]]]:
    """Each rank's micro-batches. All ranks get equally many, so some may be empty."""
    shares = [fill(share, tokens, budget, padded) for share in share_out(tokens, ranks)]
    most = max(map(len, shares))
    return [share + [[] for _ in range(most - len(share))] for share in shares]


def pieces(runs: Sequence[list[int]], fits: Callable[[list[int]], bool], ranks: int) -> list[list[int]]:
    """Cuts each run of rows with one prompt into pieces that share a pass over it.

    A piece is as large as `fits` allows, but never so large that a rank would be left idle.
    """
    most = math.ceil(sum(map(len, runs)) / ranks)
    found: list[list[int]] = []
    for first, *rest in runs:
        found.append([first])
        for index in rest:
            if len(found[-1]) < most and fits([*found[-1], index]):
                found[-1].append(index)
            else:
                found.append([index])
    return found
