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
from alignlib.core.streams import stream
from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Engine
from alignlib.engines.micro_batches import fill, pieces, share_out
from alignlib.generation.beams import beam_search
from alignlib.generation.sampler import Call, Response, Sampler
from alignlib.generation.stopping import StopStrings, extra_stop_tokens
from alignlib.models.kernels.matmul import packing
from alignlib.models.loading import stop_tokens
from alignlib.models.settings import DecodingSettings, SamplingSettings
from alignlib.models.source import ModelSource

CACHED_MICRO_BATCHES = 8


@contextmanager
def decoding(engines: Sequence[Engine], ranks: Ranks) -> Iterator[Call | None]:
    """Yields how to run the networks, or None where they can simply be called."""
    with ExitStack() as stack:
        whole = [stack.enter_context(engine.decoding()) for engine in engines]
        if all(whole):
            with packing():
                yield None
            return

        def lockstep(works: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
            ranks.any(True)
            return [
                work() if free else engine.run(work) for engine, free, work in zip(engines, whole, works, strict=True)
            ]

        yield lockstep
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
        self.stops = stop_tokens(self.source, self.networks[0]) + extra_stop_tokens(
            self.settings, self.source.tokenizer
        )
        self.cache = self.settings.cache_tokens or CACHED_MICRO_BATCHES * self.budget
        self.decoding = self.settings if isinstance(self.settings, DecodingSettings) else None

    def __call__(self, prompts: Batch, share: int, shares: int, ranks: Ranks) -> dict[int, Response]:
        """The responses of one share of the prompts, by row."""
        rows = [row.prompt for row in prompts.rows]
        totals = [len(prompt) + self._limit(prompt) for prompt in rows]
        units = pieces(prompts.runs, lambda unit: len(unit) * totals[unit[0]] <= self.cache, shares)
        chosen = share_out([len(unit) * totals[unit[0]] for unit in units], shares)[share]
        mine = sorted((units[at] for at in chosen), key=lambda unit: -len(rows[unit[0]]))
        with decoding(self.engines, ranks) as call:
            if not (self.decoding and self.decoding.beams > 1):
                return dict(self._sampled(prompts, mine, totals, call))
            if call:
                raise UserError("Beam search needs whole weights. Use parallel=zero0, or gather them for sampling.")
            search = partial(beam_search, self.networks[0], self.decoding, self.stops, len(self.source.tokenizer))
            return {index: search(rows[index], self._limit(rows[index])) for unit in mine for index in unit}

    def _limit(self, prompt: list[int]) -> int:
        """The most new tokens."""
        if not self.decoding:
            return self.settings.max_new_tokens
        return min(self.settings.max_new_tokens, self.decoding.max_length - len(prompt) * self.source.is_causal)

    def _sampled(
        self, prompts: Batch, mine: list[list[int]], totals: list[int], call: Call | None
    ) -> Iterator[tuple[int, Response]]:
        width = len(self.source.tokenizer) if self.decoding else None
        strings = StopStrings(self.settings.stop, self.source.tokenizer) if self.settings.stop else None
        sampler = Sampler(self.networks, self.settings, self.stops, self.teacher_mix, width, strings)
        lengths = [len(row.prompt) for row in prompts.rows]
        for wave in self._waves(mine, lengths, totals):
            prefills = fill([unit[0] for unit in wave], lengths, self.budget, padded=False)
            groups = [[prompts.rows[at].prompt for at in group] for group in prefills]
            rows = [at for unit in wave for at in unit]
            owners = [number for number, unit in enumerate(wave) for _ in unit]
            limits = [totals[at] - lengths[at] for at in rows]
            uniforms = [stream(*prompts.key, "sample", at).random(max(limits), dtype=numpy.float32) for at in rows]
            responses = sampler(call, groups, owners, self.networks[0].tensor(numpy.stack(uniforms)), limits)
            yield from zip(rows, responses, strict=True)

    def _waves(self, mine: list[list[int]], lengths: list[int], totals: list[int]) -> Iterator[list[list[int]]]:
        """The rows of each prompt, longest first, in sets that are decoded side by side."""
        packed = all(network.packs for network in self.networks)

        def fits(wave: list[list[int]], unit: list[int]) -> bool:
            longest = wave[0][0]
            if (sum(map(len, wave)) + len(unit)) * totals[longest] > self.cache:
                return False
            # Other decoders take one prefill, in which a causal model's prompts must be equally long.
            alike = lengths[unit[0]] == lengths[longest] or not self.source.is_causal
            return packed or (alike and (len(wave) + 1) * lengths[longest] <= self.budget)

        wave: list[list[int]] = []
        for unit in mine:
            if wave and not fits(wave, unit):
                yield wave
                wave = []
            wave.append(unit)
        if wave:
            yield wave
