"""A model as a trainer sees it: every call takes the whole batch, and returns the whole result on every rank."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy
import torch
from torch import Tensor

from alignlib.core.batch import Batch
from alignlib.core.errors import RunError
from alignlib.core.ranks import Ranks
from alignlib.core.streams import stream
from alignlib.engines.engine import Engine
from alignlib.engines.planner import fill, plan, share_out
from alignlib.losses.base import Loss
from alignlib.losses.kl import exact_kl
from alignlib.models.loading import Blueprint, stop_tokens
from alignlib.models.network import NetworkOutputs, Result
from alignlib.models.sampler import Response, Sampler
from alignlib.models.settings import SamplingSettings

CACHED_MICRO_BATCHES = 8


@dataclass(eq=False)
class Role:
    blueprint: Blueprint
    engine: Engine
    ranks: Ranks
    micro_batch_tokens: int
    sampling: SamplingSettings
    adapter_off: bool = False  # it is another role's network, as that was before its fresh adapter learnt anything

    def __post_init__(self) -> None:
        # The ranks that share a layer get the same rows, and count once.
        ways = self.engine.placement.tensor_parallel
        self._share, self._shares = self.ranks.rank // ways, self.ranks.size // ways
        self._speaks = self.ranks.rank % ways == 0

    def sample(self, prompts: Batch) -> Batch:
        """The prompts with responses, and each token's `old_log_probs` and `entropy`."""
        network, settings = self.engine.network, self.sampling
        sampler = Sampler(network, settings, stop_tokens(self.blueprint.source, network))
        lengths = [len(row.prompt) for row in prompts.rows]
        mine: dict[int, Response] = {}
        with self._in_use(), self.engine.decoding() as call:
            for wave in self._waves(lengths):
                groups = fill(wave, lengths, self.micro_batch_tokens, padded=False)
                streams = [stream(*prompts.key, "sample", index) for index in wave]
                uniforms = numpy.stack([row.random(settings.max_new_tokens, dtype=numpy.float32) for row in streams])
                grouped = [[prompts.rows[index].prompt for index in group] for group in groups]
                mine.update(zip(wave, sampler(call, grouped, network.tensor(uniforms)), strict=True))
        responses = self.ranks.merge(mine)
        rows = [
            replace(row, response=response.tokens, stopped=response.stopped)
            for row, response in zip(prompts.rows, responses, strict=True)
        ]
        return Batch(rows, prompts.key, settings.temperature).with_tokens(
            old_log_probs=torch.tensor([value for response in responses for value in response.log_probs]),
            entropy=torch.tensor([value for response in responses for value in response.entropies]),
        )

    def log_probs(self, batch: Batch) -> Tensor:
        return self._per_token(batch, lambda outputs: outputs.log_probs)

    def values(self, batch: Batch) -> Tensor:
        return self._per_token(batch, lambda outputs: outputs.values)

    def kl_to(self, other: "Role", batch: Batch) -> Tensor:
        """The exact KL(self || other) at each response token."""

        def compare(mine: NetworkOutputs) -> Tensor:
            mine.hidden, mine.head  # noqa: B018  (these read the weights, which must happen before the other's turn)

            def work() -> Tensor:
                return mine.compare(NetworkOutputs(other.engine.network, mine.batch), exact_kl)

            if other.adapter_off:
                with other._in_use():
                    return work()
            return other.engine.run(work)

        with nullcontext() if other.adapter_off else other._in_use():
            return self._per_token(batch, compare, in_step=other.engine.placement.stage == 3)

    @torch.no_grad()
    def classify(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """[rows, labels]: a classifier's logits for rows of its own tokens."""
        mine: dict[int, list[float]] = {}
        with self._in_use():
            for indices, real in self._micro_batches([len(row) for row in rows]):
                logits = self.engine.run(partial(self.engine.network.classify, [rows[index] for index in indices]))
                if real:
                    mine.update(zip(indices, logits.tolist(), strict=True))
        return torch.tensor(self.ranks.merge(mine))

    def backward(self, batch: Batch, loss: Loss, scale: float = 1.0) -> dict[str, float]:
        """Accumulates the gradient of `scale` times a loss over the whole batch. Returns the loss's terms."""

        def learn(value: Tensor, real: bool) -> None:
            if not value.requires_grad:
                raise RunError(f"The loss does not depend on any trained weight of {self.blueprint.source.key}.")
            self.engine.backward(value * (scale * real))

        return self._terms(batch, loss, learn, in_step=self.engine.placement.stage == 2)

    @torch.no_grad()
    def measure(self, batch: Batch, loss: Loss) -> dict[str, float]:
        """A loss's terms over the whole batch, with no gradient."""
        with self._in_use():
            return self._terms(batch, loss, lambda *_: None, in_step=False)

    def _terms(self, batch: Batch, loss: Loss, use: Callable[[Tensor, bool], None], in_step: bool) -> dict[str, float]:
        sums: dict[str, Tensor | float] = defaultdict(float)
        for indices, real in self._parts(batch, in_step):
            terms = self._run(batch, indices, lambda outputs: loss(outputs, outputs.batch))
            use(terms["loss"], real)
            for name, value in terms.items():
                sums[name] += value.detach() if real and self._speaks else 0.0
        totals: dict[str, float] = defaultdict(float)
        for share in self.ranks.gather({name: float(value) for name, value in sums.items()}):
            for name, total in share.items():
                totals[name] += total
        return dict(totals)

    @torch.no_grad()
    def _per_token(self, batch: Batch, read: Callable[[NetworkOutputs], Tensor], in_step: bool = False) -> Tensor:
        mine: dict[int, numpy.ndarray] = {}
        with self._in_use():
            for indices, real in self._parts(batch, in_step):
                values = self._run(batch, indices, read).cpu().split([batch.lengths[index] for index in indices])
                if real:
                    mine.update(zip(indices, (row.numpy() for row in values), strict=True))
        return torch.from_numpy(numpy.concatenate(self.ranks.merge(mine)))

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        network = self.engine.network
        with ExitStack() as stack:
            if self.engine.placement.rests_on_cpu:
                network.to(self.ranks.device)
                stack.callback(network.to, "cpu")
            if self.adapter_off:
                stack.enter_context(network.without_adapter())
            yield

    def _run(self, batch: Batch, indices: list[int], read: Callable[[NetworkOutputs], Result]) -> Result:
        part = batch.part(indices, self.ranks.device)
        return self.engine.run(lambda: read(NetworkOutputs(self.engine.network, part)))

    def _parts(self, batch: Batch, in_step: bool) -> Iterator[tuple[list[int], bool]]:
        """The same as `_micro_batches`, with no group of rows divided."""
        size = batch.group
        groups = [batch.rows[start : start + size] for start in range(0, len(batch), size)]
        if self.blueprint.packs:
            tokens = [len(rows[0].prompt) + sum(len(row.response) for row in rows) for rows in groups]
        else:
            tokens = [size * max(map(len, rows)) for rows in groups]
        for chosen, real in self._micro_batches(tokens, in_step):
            yield [group * size + member for group in chosen for member in range(size)], real

    def _micro_batches(self, tokens: Sequence[int], in_step: bool = False) -> Iterator[tuple[list[int], bool]]:
        """This rank's row indices, and whether they count.

        Where passes communicate, as under ZeRO-3 or when `in_step`, an idle rank joins in with the shortest row.
        """
        in_step = in_step or self.engine.placement.stage == 3
        mine = plan(tokens, self._shares, self.micro_batch_tokens, not self.blueprint.packs)[self._share]
        for position, indices in enumerate(mine):
            if indices:
                yield indices, True
            elif in_step or position == 0:  # even stage 0 needs some gradient to reduce
                yield [tokens.index(min(tokens))], False

    def _waves(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """This rank's prompts, in sets that are decoded side by side."""
        tokens = [length + self.sampling.max_new_tokens for length in lengths]
        cache = self.sampling.cache_tokens or CACHED_MICRO_BATCHES * self.micro_batch_tokens
        share = share_out(tokens, self._shares)[self._share]
        if self.blueprint.packs:
            yield from fill(share, tokens, cache, padded=True)
            return
        for _, alike in itertools.groupby(share, lengths.__getitem__):
            for wave in fill(alike, tokens, cache, padded=True):
                yield from fill(wave, lengths, self.micro_batch_tokens, padded=True)
