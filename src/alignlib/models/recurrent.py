"""Layers that mix tokens outside attention, such as Mamba's, a gated delta net or a short convolution.

In a packed pass they would carry one row's state into the next. So the pass's pattern calls such a *mixer* for it: in
training once for each row, and in decoding once for all rows, with their states side by side.
"""

import copy
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from alignlib.models.blocks import blocks_of
from alignlib.models.forwards import Forward, Stage, through, wrap_forward
from alignlib.models.kernels.attention import Mix

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


def mixers_of(block: nn.Module) -> list[nn.Module]:
    """The layers of a block that convolve along a row, as every such mixer does first."""
    inner = (module for module in block.modules() if module is not block)
    return [each for each in inner if any(isinstance(child, nn.Conv1d) for child in each.children())]


def mix_by_pattern(decoder: nn.Module, current: Callable[[], Any]) -> None:
    """Has each mixer ask the pattern of the running pass, which `current` returns, to `mix` for it."""
    for block in blocks_of(decoder):
        if not (mixers := mixers_of(block)):
            continue
        held: list[Any] = [None]
        # The pattern goes in as an argument, so that a checkpointed block runs again with that of its own pass.
        wrap_forward(block, Stage.BIND, through(_with_pattern, current))
        wrap_forward(block, Stage.ROWS, through(_holding_pattern, held))
        for mixer in mixers:
            parameters = inspect.signature(type(mixer).forward).parameters
            cache_name = next(name for name in _CACHE_NAMES if name in parameters)
            wrap_forward(mixer, Stage.ROWS, through(_mixed, mixer, cache_name, held))


def _with_pattern(current: Callable[[], Any], forward: Forward, *arguments: Any, **options: Any) -> Any:
    return forward(*arguments, mixing_pattern=current(), **options)


def _holding_pattern(held: list[Any], forward: Forward, *arguments: Any, mixing_pattern: Any, **options: Any) -> Any:
    held[0] = mixing_pattern
    try:
        return forward(*arguments, **options)
    finally:
        held[0] = None  # a decoding pattern has the cache


@torch.compiler.disable
def _mixed(
    mixer: nn.Module, cache_name: str, held: list[Any], forward: Forward, *arguments: Any, **options: Any
) -> Any:
    if held[0] is None:  # the model's own forward pass, as in beam search
        return forward(*arguments, **options)
    hidden = arguments[0] if arguments else options["hidden_states"]
    return held[0].mix(mixer, lambda inputs, cache: forward(inputs, **{cache_name: cache}), hidden)


class RecurrentStates:
    """The mixers' states of the rows that are being decoded, each as the layer of transformers' cache that holds it."""

    def __init__(self, config: Any) -> None:
        self._blank = DynamicCache(config=config)
        self._apart: dict[Hashable, dict[int, Any]] = {}  # of the rows that have not yet taken a step, by layer
        self._rows: list[Hashable] = []
        self._together: dict[int, Any] = {}  # of `_rows`, by layer
        self._earlier: dict[int, Any] = {}  # of the rows before those, until each layer has been gathered again
        self._places: list[Any] = []  # for each of `_rows`: its slot in `_earlier`, or its own states

    def prefill(self, row: Hashable, mixer: Any, run: Mix, hidden: Tensor) -> Tensor:
        """Runs a mixer over the start of a row, [1, tokens, hidden], and keeps its state."""
        output, state = self._from_nothing(mixer, run, hidden)
        self._apart.setdefault(row, {})[mixer.layer_idx] = state
        return output

    def copy(self, source: Hashable, target: Hashable) -> None:
        """Gives a row the state of another that has just been prefilled."""
        self._apart[target] = self._apart.get(source, {})

    def begin(self, rows: Sequence[Hashable]) -> None:
        """Sets the rows of the next steps, in order. One that was never prefilled starts from nothing."""
        if list(rows) != self._rows or self._apart:
            slots = {row: slot for slot, row in enumerate(self._rows)}
            self._places = [self._apart[row] if row in self._apart else slots.get(row, {}) for row in rows]
            self._rows, self._apart, self._earlier, self._together = list(rows), {}, self._together, {}

    def step(self, mixer: Any, run: Mix, hidden: Tensor) -> Tensor:
        """Runs a mixer on one token of each row: [1, rows, hidden] in and out."""
        index = mixer.layer_idx
        if index not in self._together:
            self._together[index] = self._gathered(mixer, run, hidden)
        return run(hidden.transpose(0, 1), self._cache_with(index, self._together[index])).transpose(0, 1)

    def _gathered(self, mixer: Any, run: Mix, hidden: Tensor) -> Any:
        earlier, states = self._earlier.pop(mixer.layer_idx, None), []
        for place in self._places:
            if isinstance(place, int):
                states.append(_combined([earlier], lambda own, slot=place: own[0][slot : slot + 1]))  # type: ignore[misc]
            elif place:
                states.append(place[mixer.layer_idx])
            else:
                shaped = self._from_nothing(mixer, run, hidden[:, :1])[1]
                states.append(_combined([shaped], lambda own: torch.zeros_like(own[0])))
        return _combined(states, torch.cat)

    def _from_nothing(self, mixer: Any, run: Mix, hidden: Tensor) -> tuple[Tensor, Any]:
        state = _combined([self._blank.layers[mixer.layer_idx]], torch.cat)
        return run(hidden, self._cache_with(mixer.layer_idx, state)), state

    def _cache_with(self, index: int, state: Any) -> Any:
        cache = copy.copy(self._blank)
        cache.layers = [*cache.layers[:index], state, *cache.layers[index + 1 :]]
        return cache


def _combined(layers: Sequence[Any], combine: Callable[[list[Tensor]], Tensor]) -> Any:
    """A new cache layer like the first, in which each tensor that has rows is made from those of all the layers."""

    def combined(values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, dict):
            return {key: combined([each[key] for each in values]) for key in first}
        if isinstance(first, Tensor):
            return combine(values) if first.dim() else first.clone()
        return copy.copy(first)

    layer = copy.copy(layers[0])
    vars(layer).update(combined([vars(each) for each in layers]))
    return layer
