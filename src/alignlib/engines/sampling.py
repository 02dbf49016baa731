"""Sampling on a rank's share of the prompts, with engines whose weights may be whole or sharded."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy
import torch
from torch import Tensor

from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.core.ranks import Ranks
from alignlib.core.streams import stream
from alignlib.engines.engine import Engine
from alignlib.engines.planner import fill, share_out
from alignlib.models.beams import beam_search
from alignlib.models.loading import stop_tokens
from alignlib.models.sampler import Call, Response, Sampler
from alignlib.models.settings import DecodingSettings, SamplingSettings
from alignlib.models.source import ModelSource

CACHED_MICRO_BATCHES = 8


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


@dataclass
class ShareSampler:
    engines: Sequence[Engine]  # the model's, and perhaps a teacher's
    source: ModelSource
    settings: SamplingSettings
    budget: int  # tokens in a forward pass
    teacher_mix: float

    def __post_init__(self) -> None:
        self.networks = [engine.network for engine in self.engines]
        self.stops = stop_tokens(self.source, self.networks[0])
        self.decoding = self.settings if isinstance(self.settings, DecodingSettings) else None

    def __call__(self, prompts: Batch, share: int, shares: int, ranks: Ranks) -> dict[int, Response]:
        """The responses of one share of the prompts, by row."""
        rows = [row.prompt for row in prompts.rows]
        totals = [len(prompt) + self._limit(prompt) for prompt in rows]
        mine = sorted(share_out(totals, shares)[share], key=lambda index: -len(rows[index]))
        with decoding(self.engines, ranks) as call:
            if not (self.decoding and self.decoding.beams > 1):
                return dict(self._sampled(prompts, mine, totals, call))
            if call:
                raise UserError("Beam search needs whole weights. Use parallel=zero0, or gather them for sampling.")
            search = partial(beam_search, self.networks[0], self.decoding, self.stops, len(self.source.tokenizer))
            return {index: search(rows[index], self._limit(rows[index])) for index in mine}

    def _limit(self, prompt: list[int]) -> int:
        """The most new tokens."""
        if not self.decoding:
            return self.settings.max_new_tokens
        return min(self.settings.max_new_tokens, self.decoding.max_length - len(prompt) * self.source.is_causal)

    def _sampled(
        self, prompts: Batch, mine: list[int], totals: list[int], call: Call | None
    ) -> Iterator[tuple[int, Response]]:
        width = len(self.source.tokenizer) if self.decoding else None
        sampler = Sampler(self.networks, self.settings, self.stops, self.teacher_mix, width)
        lengths = [len(row.prompt) for row in prompts.rows]
        for wave in self._waves(mine, lengths, totals):
            groups = [[prompts.rows[at].prompt for at in group] for group in fill(wave, lengths, self.budget, False)]
            limits = [totals[at] - lengths[at] for at in wave]
            uniforms = [stream(*prompts.key, "sample", at).random(max(limits), dtype=numpy.float32) for at in wave]
            yield from zip(
                wave, sampler(call, groups, self.networks[0].tensor(numpy.stack(uniforms)), limits), strict=True
            )

    def _waves(self, mine: list[int], lengths: list[int], totals: list[int]) -> Iterator[list[int]]:
        """The prompts, longest first, in sets that are decoded side by side."""
        cache = self.settings.cache_tokens or CACHED_MICRO_BATCHES * self.budget
        if all(network.packs for network in self.networks):
            yield from fill(mine, totals, cache, padded=True)
            return
        for _, alike in itertools.groupby(mine, lambda index: self.source.is_causal and lengths[index]):
            for wave in fill(alike, totals, cache, padded=True):
                yield from fill(wave, lengths, self.budget, padded=True)
