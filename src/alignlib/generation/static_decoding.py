"""Decoding for a GPU, where launching a step's kernels one by one takes longer than running them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from alignlib.generation.decoding import PackedDecoder, Step
from alignlib.models.kernels.flex import MOST_COMPILATIONS
from alignlib.models.kernels.self_check import agrees
from alignlib.models.network import Network, Tokens

Forward = Callable[[Any, Tensor, Step], Tensor]


def _forward(model: Any, tokens: Tensor, pattern: Step) -> Tensor:
    inputs = {"input_ids": tokens[None], "position_ids": pattern.positions[None]}
    return model(**inputs, use_cache=False, attention_pattern=pattern).last_hidden_state[0]


class StaticDecoder(PackedDecoder):
    """A decoder whose step is recorded once and replayed: until rows are dropped, no shape or address changes."""

    def __init__(self, forward: Forward, network: Network, rows: int, capacity: int) -> None:
        super().__init__(network, rows, capacity)
        self.forward = forward
        self._replay: Callable[[], Tensor] | None = None

    def step(self, tokens: Tensor) -> Tensor:
        if not self._replay:
            self._tokens, self._pattern = tokens.clone(), self.next_step(self.capacity, static=True)
            work = partial(self.forward, self.network.model.base_model, self._tokens, self._pattern)
            with torch._dynamo.config.patch(recompile_limit=MOST_COMPILATIONS):
                self._replay = _recorded(work) if tokens.is_cuda else work
        self._tokens.copy_(tokens)
        hidden = self._replay()
        # A row that has finished runs on until it is dropped, and must stay inside the cache.
        self._pattern.positions.add_(1).clamp_(max=self.capacity - 1)
        self.lengths = [min(length + 1, self.capacity - 1) for length in self.lengths]
        return hidden

    def keep(self, slots: Sequence[int]) -> None:
        super().keep(slots)
        self._replay = None


def _recorded(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Records `work` as a CUDA graph. Each rollout does so again, as ZeRO-3 gathers the weights to new addresses."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # a capture that fails would leave its own stream in use
        work()  # compiles, and writes to the cache only what the step itself will
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # NCCL's watchdog goes on
            hidden = work()
    torch.cuda.current_stream().wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return hidden

    return replay


class StaticDecoding:
    """Finds a network's fastest decoding step that agrees with its plain one, on first use, with whole weights."""

    def __init__(self, network: Network, backend: Any = "inductor") -> None:
        self.network, self.backend = network, backend

    @cached_property
    def forward(self) -> Forward | None:
        compiled = torch.compile(_forward, dynamic=True, backend=self.backend)
        for name, forward in (("The compiled decoding step", compiled), ("The static decoding step", _forward)):
            if agrees(name, partial(self._trial, partial(StaticDecoder, forward)), partial(self._trial, PackedDecoder)):
                return forward
        return None

    def _trial(self, kind: Callable[..., PackedDecoder]) -> list[Tensor]:
        prompts: Tokens = [[3, 4, 5, 6, 7], [8], [9, 10]]
        decoder = kind(self.network, len(prompts), 11)
        decoder.prefill(prompts)
        return [decoder.step(self.network.tensor([token] * len(prompts))).clone() for token in (11, 12, 13)]
