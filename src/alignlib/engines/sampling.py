"""Sampling on a rank's share of the prompts, with engines whose weights may be whole or sharded."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from alignlib.core.ranks import Ranks
from alignlib.engines.engine import Engine
from alignlib.engines.planner import fill
from alignlib.models.encoder_decoder import EncoderDecoderNetwork
from alignlib.models.network import Network
from alignlib.models.sampler import Call


@contextmanager
def decoding(engines: Sequence[Engine], ranks: Ranks) -> Iterator[Call | None]:
    """Yields how to run the networks, or None where they can simply be called."""
    with ExitStack() as stack:
        whole = [stack.enter_context(engine.decoding()) for engine in engines]
        if all(whole):
            yield None
            return

        def in_step(works: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
            ranks.any(True)
            return [
                work() if free else engine.run(work) for engine, free, work in zip(engines, whole, works, strict=True)
            ]

        yield in_step
        # Every pass gathers each layer, so ranks that have finished must go on joining in.
        with torch.no_grad():
            while ranks.any(False):
                for engine in itertools.compress(engines, [not free for free in whole]):
                    engine.run(engine.network.idle_step)


def waves(
    networks: Sequence[Network],
    share: list[int],
    lengths: Sequence[int],
    totals: Sequence[int],
    budget: int,
    cache: int,
) -> Iterator[list[int]]:
    """A share of prompts, longest first, in sets that are decoded side by side."""
    if all(network.packs for network in networks):
        yield from fill(share, totals, cache, padded=True)
        return
    any_length = isinstance(networks[0], EncoderDecoderNetwork)
    for _, alike in itertools.groupby(share, lambda index: any_length or lengths[index]):
        for wave in fill(alike, totals, cache, padded=True):
            yield from fill(wave, lengths, budget, padded=True)
