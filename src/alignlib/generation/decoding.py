"""Running a network one token at a time, with a cache. A decoder returns hidden states, one per live row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache

from alignlib.core.batch import Row
from alignlib.models.encoder_decoder import EncoderDecoderNetwork
from alignlib.models.kernels.attention import Kernel, Packed
from alignlib.models.network import Network, Tokens

Cached = dict[int, tuple[Tensor, Tensor]]  # keys and values, by layer


class Decoder(Protocol):
    """A network with its key-value cache. `prefill` and `step` return [rows, hidden]: the state at each last token."""

    def prefill(self, prompts: Tokens) -> Tensor:
        """Adds a row for each prompt."""

    def step(self, tokens: Tensor) -> Tensor:
        """Appends one token to each row."""

    def keep(self, slots: Sequence[int]) -> None:
        """Goes on with these rows alone, in this order. One that is named twice becomes two."""


class PackedDecoder:
    """The decoder of packed models. It caches keys and values itself, as [rows, heads, capacity, size] per layer."""

    def __init__(self, network: Network, rows: int, capacity: int) -> None:
        self.network = network
        self.rows, self.capacity = rows, capacity
        self.lengths: list[int] = []
        self.layers: Cached = {}

    def prefill(self, prompts: Tokens) -> Tensor:
        tensor, lengths = self.network.tensor, [len(prompt) for prompt in prompts]
        slots = [len(self.lengths) + row for row, length in enumerate(lengths) for _ in range(length)]
        positions = [position for length in lengths for position in range(length)]
        self.lengths += lengths
        ends = tensor(lengths).cumsum(0) - 1
        pattern = _Prefill(self, tensor(slots), tensor(positions), self.network.packed_pattern(lengths), ends)
        return self.network.packed(prompts, pattern)[ends]

    def step(self, tokens: Tensor) -> Tensor:
        pattern = self.next_step(max(self.lengths) + 1)
        self.lengths = [length + 1 for length in self.lengths]
        return self.network.trunk(tokens, pattern.positions, pattern)

    def next_step(self, width: int, static: bool = False) -> "Step":
        count = len(self.lengths)
        layers = {
            at: (keys[:count, :, :width], values[:count, :, :width]) for at, (keys, values) in self.layers.items()
        }
        return Step(layers, torch.arange(count, device=self.network.device), self.network.tensor(self.lengths), static)

    def keep(self, slots: Sequence[int]) -> None:
        self.lengths = [self.lengths[slot] for slot in slots]
        if moves := [(new, old) for new, old in enumerate(slots) if new != old]:
            new, old = self.network.tensor(moves).T
            for stored in self.layers.values():
                for states in stored:
                    states[new] = states[old]


def _store(cached: Iterable[Tensor], slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
    for states, new in zip(cached, (key, value), strict=True):
        states[slots, :, positions] = new[0].transpose(0, 1)


@dataclass(frozen=True)
class _Prefill:
    decoder: PackedDecoder
    slots: Tensor
    positions: Tensor
    packed: Packed
    read: Tensor

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        decoder = self.decoder
        if layer.layer_idx not in decoder.layers:
            # Zeros, since a masked NaN still spoils attention.
            shape = decoder.rows, key.shape[1], decoder.capacity, key.shape[3]
            decoder.layers[layer.layer_idx] = key.new_zeros(shape), value.new_zeros(shape)
        _store(decoder.layers[layer.layer_idx], self.slots, self.positions, key, value)
        return self.packed.attend(layer, kernel, query, key, value)


@dataclass(frozen=True)
class Step:
    """The attention pattern of one new token for each row."""

    layers: Cached
    slots: Tensor
    positions: Tensor
    static: bool  # the next step has the same shapes, so it may be compiled

    def attend(self, layer: Any, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.layers[layer.layer_idx]
        _store((keys, values), self.slots, self.positions, key, value)
        # The heads that share keys stand as several queries of one head, so that the cache is read once.
        queries = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        mask = kernel.visible(self.positions, keys.shape[2])[:, None, None]
        return kernel.masked(queries, keys, values, mask).flatten(1, 2)[None]


class NativeDecoder:
    """The decoder of models that cannot be packed. It takes prompts of one length, and uses the model's own cache."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.cache: dict[str, Any] = {}

    def prefill(self, prompts: Tokens) -> Tensor:
        self.ids = self.network.tensor(prompts)
        return self._run()

    def step(self, tokens: Tensor) -> Tensor:
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
        return self._run()

    def keep(self, slots: Sequence[int]) -> None:
        kept = self.network.tensor(slots)
        self.ids = self.ids[kept]
        for cache in self.cache.values():
            cache.reorder_cache(kept)

    def _run(self) -> Tensor:
        # A model that returns no cache of transformers' common kind reads the whole row again.
        ids = self.ids[:, -1:] if self.cache else self.ids
        model = self.network.model
        outputs = model.base_model(input_ids=ids, use_cache=model._supports_default_dynamic_cache(), **self.cache)
        self.cache = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        return outputs.last_hidden_state[:, -1]


class CrossDecoder:
    """The decoder of encoder-decoders. It takes prompts of any lengths in one prefill, and runs the encoder once."""

    def __init__(self, network: EncoderDecoderNetwork) -> None:
        self.network = network
        self.cache: Any = None

    def prefill(self, prompts: Tokens) -> Tensor:
        self.encoded = self.network.encode(prompts)
        return self.step(self.network.tensor([self.network.start_id] * len(prompts)))

    def step(self, tokens: Tensor) -> Tensor:
        decoder = self.network.model.get_decoder()
        outputs = decoder(input_ids=tokens[:, None], **self.encoded, past_key_values=self.cache, use_cache=True)
        self.cache = outputs.past_key_values
        return outputs.last_hidden_state[:, -1]

    def keep(self, slots: Sequence[int]) -> None:
        kept = self.network.tensor(slots)
        self.encoded = {name: value[kept] for name, value in self.encoded.items()}
        self.cache.reorder_cache(kept)


class RereadingDecoder:
    """The decoder of sharded encoder-decoders. It has no cache, since every pass must gather the same weights."""

    def __init__(self, network: EncoderDecoderNetwork) -> None:
        self.network = network

    def prefill(self, prompts: Tokens) -> Tensor:
        self.rows = [Row(list(prompt), [self.network.pad_id]) for prompt in prompts]  # a place for the next token
        return self._run()

    def step(self, tokens: Tensor) -> Tensor:
        for row, token in zip(self.rows, tokens.tolist(), strict=True):
            row.response.insert(-1, token)
        return self._run()

    def keep(self, slots: Sequence[int]) -> None:
        self.rows = [Row(self.rows[slot].prompt, list(self.rows[slot].response)) for slot in slots]

    def _run(self) -> Tensor:
        return self.network.at_targets(self.rows).unflatten(0, (len(self.rows), -1))[:, -1]


def decoder_for(network: Network, rows: int, capacity: int, lockstep: bool) -> Decoder:
    if isinstance(network, EncoderDecoderNetwork):
        return RereadingDecoder(network) if lockstep else CrossDecoder(network)
    return PackedDecoder(network, rows, capacity) if network.architecture.has_packed_cache else NativeDecoder(network)
