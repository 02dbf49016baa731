"""The generator that samples on the training ranks themselves, from weights that may be whole or sharded."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy
import torch
from torch import Tensor

from alignlib.core.errors import UserError
from alignlib.core.streams import stream
from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Engine, Weights
from alignlib.engines.micro_batches import fill, pieces, share_out
from alignlib.engines.role import Role
from alignlib.generation.beams import beam_search
from alignlib.generation.generator import Request, Response, Responses
from alignlib.generation.sampler import Call, Sampler
from alignlib.generation.static_decoding import StaticDecoding
from alignlib.generation.stopping import StopStrings, extra_stop_tokens
from alignlib.models.kernels.matmul import packing
from alignlib.models.loading import stop_tokens
from alignlib.models.settings import DecodingSettings, SamplingSettings

Unit = list[int]  # the indices of requests with one prompt, which share its prefill
# From the keys of the models that decode and the shortest row's length to the default size of the key-value cache.
CacheSize = Callable[[Sequence[str], int], int]


class LocalGenerator:
    """Samples from a role's own network, so it follows training with no transfer of weights."""

    def __init__(self, role: Role, cache_size: CacheSize, gpu_kernels: bool = False) -> None:
        self.role, self.cache_size, self.version = role, cache_size, 0
        network = role.engine.network
        if gpu_kernels and role.engine.mesh.tensor_parallel == 1 and not network.static_decoding:
            network.static_decoding = StaticDecoding(network)

    def generate(self, requests: Sequence[Request], settings: SamplingSettings, teacher_mix: float = 0.0) -> Responses:
        role = self.role
        roles = [role, role.teacher] if teacher_mix and role.teacher else [role]
        with role.ranks.clock.phase("sampling"), ExitStack() as stack:
            for each in roles:
                stack.enter_context(each.in_use())
            mine = _Rollout(roles, requests, settings, teacher_mix, self.cache_size).own_responses()
        return Responses.gather(role.ranks, mine if role.engine.mesh.is_tp_leader else {})

    def load_weights(self, weights: Weights, version: int) -> None:
        self.role.engine.load_weights(weights)
        self.version = version


@dataclass
class _Rollout:
    """One call of `generate`: which requests this rank takes, and the batches in which it decodes them."""

    roles: Sequence[Role]  # the model, and perhaps a teacher
    requests: Sequence[Request]
    settings: SamplingSettings
    teacher_mix: float
    cache_size: CacheSize

    def __post_init__(self) -> None:
        self.role, self.source = self.roles[0], self.roles[0].spec.source
        self.networks = [role.engine.network for role in self.roles]
        self.stops = stop_tokens(self.source, self.networks[0])
        self.stops += extra_stop_tokens(self.settings, self.source.tokenizer)
        self.decoding = self.settings if isinstance(self.settings, DecodingSettings) else None
        self.prompts = [request.prompt for request in self.requests]
        self.lengths = [len(prompt) for prompt in self.prompts]
        self.limits = [self._most_new_tokens(length) for length in self.lengths]
        shortest = min((self._cache_needed(1, index) for index in range(len(self.lengths))), default=1)
        keys = [role.spec.source.key for role in self.roles]
        self.cache_tokens = self.settings.cache_tokens or self.cache_size(keys, shortest)

    def own_responses(self) -> dict[int, Response]:
        """The responses to this rank's share of the requests, by index."""
        units = self._own_units()
        with _decoding([role.engine for role in self.roles], self.role.ranks) as call:
            if not (self.decoding and self.decoding.beams > 1):
                return dict(self._sampled(units, call))
            if call:
                raise UserError("Beam search needs whole weights. Use parallel=zero0, or gather them for sampling.")
            search = partial(beam_search, self.networks[0], self.decoding, self.stops, len(self.source.tokenizer))
            return {index: search(self.prompts[index], self.limits[index]) for unit in units for index in unit}

    def _most_new_tokens(self, prompt_length: int) -> int:
        if not self.decoding:
            return self.settings.max_new_tokens
        used = prompt_length if self.source.is_causal else 0
        return min(self.settings.max_new_tokens, self.decoding.max_length - used)

    def _cache_needed(self, rows: int, longest: int) -> int:
        """The cache's tokens for so many rows, each with as much room as the request `longest`."""
        return rows * (self.lengths[longest] + self.limits[longest])

    def _own_units(self) -> list[Unit]:
        """This rank's share of the requests, longest prompt first."""
        mesh = self.role.engine.mesh
        runs = [list(run) for _, run in itertools.groupby(range(len(self.prompts)), self.prompts.__getitem__)]
        units = pieces(runs, lambda unit: self._cache_needed(len(unit), unit[0]) <= self.cache_tokens, mesh.data_size)
        shares = share_out([self._cache_needed(len(unit), unit[0]) for unit in units], mesh.data_size)
        return sorted((units[at] for at in shares[mesh.data_rank]), key=lambda unit: -self.lengths[unit[0]])

    def _sampled(self, units: list[Unit], call: Call | None) -> Iterator[tuple[int, Response]]:
        tokenizer = self.source.tokenizer
        width = len(tokenizer) if self.decoding else None
        strings = StopStrings(self.settings.stop, tokenizer) if self.settings.stop else None
        sampler = Sampler(self.networks, self.settings, self.stops, self.teacher_mix, width, strings)
        for batch in self._decoding_batches(units):
            prefills = fill([unit[0] for unit in batch], self.lengths, self.role.micro_batch_tokens, padded=False)
            groups = [[self.prompts[index] for index in prefill] for prefill in prefills]
            indices = [index for unit in batch for index in unit]
            owners = [number for number, unit in enumerate(batch) for _ in unit]
            limits = [self.limits[index] for index in indices]
            uniforms = [stream(*self.requests[index].key).random(max(limits), dtype=numpy.float32) for index in indices]
            responses = sampler(call, groups, owners, self.networks[0].tensor(numpy.stack(uniforms)), limits)
            yield from zip(indices, responses, strict=True)

    def _decoding_batches(self, units: list[Unit]) -> Iterator[list[Unit]]:
        """The units, in order, in sets that fit in the cache and are decoded side by side."""
        batch: list[Unit] = []
        for unit in units:
            if batch and not self._fits(batch, unit):
                yield batch
                batch = []
            batch.append(unit)
        if batch:
            yield batch

    def _fits(self, batch: list[Unit], unit: Unit) -> bool:
        longest = batch[0][0]
        if self._cache_needed(sum(map(len, batch)) + len(unit), longest) > self.cache_tokens:
            return False
        if all(network.architecture.has_packed_cache for network in self.networks):
            return True
        # Other decoders take one prefill, in which a causal model's prompts must be equally long.
        alike = self.lengths[unit[0]] == self.lengths[longest] or not self.source.is_causal
        return alike and (len(batch) + 1) * self.lengths[longest] <= self.role.micro_batch_tokens


@contextmanager
def _decoding(engines: Sequence[Engine], ranks: Ranks) -> Iterator[Call | None]:
    """Prepares the engines for sampling. Yields how to run their networks, or None if they can simply be called."""
    with ExitStack() as stack:
        whole = [stack.enter_context(engine.decoding()) for engine in engines]
        if all(whole):
            with packing():
                yield None
            return

        def lockstep(works: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
            ranks.any(True)
            return [
                work() if is_whole else engine.run(work)
                for engine, is_whole, work in zip(engines, whole, works, strict=True)
            ]

        yield lockstep
        # Every pass gathers each layer, so ranks that have finished must go on joining in.
        sharded = [engine for engine, is_whole in zip(engines, whole, strict=True) if not is_whole]
        with torch.no_grad():
            while ranks.any(False):
                for engine in sharded:
                    engine.run(engine.network.idle_step)
