"""Running a network one token at a time, with a cache. A decoder returns hidden states, one per live row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import Cache

from alignlib.core.batch import Row
from alignlib.models.attention import Kernel, Packed
from alignlib.models.encoder_decoder import EncoderDecoderNetwork
from alignlib.models.network import Network, Tokens


class Decoder(Protocol):
    def prefill(self, prompts: Tokens) -> Tensor:
        """Takes on more rows."""

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, slots: Sequence[int]) -> None:
        """Goes on with these rows alone, in this order. One that is named twice becomes two."""


class PackedDecoder:
    """Keeps its own keys and values, as [rows, heads, capacity, size] per layer, each row from position 0."""

    def __init__(self, network: Network, rows: int, capacity: int) -> None:
        self.network = network
        self.rows, self.capacity = rows, capacity
        self.lengths: list[int] = []
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def prefill(self, prompts: Tokens) -> Tensor:
        lengths = [len(prompt) for prompt in prompts]
        slots = [len(self.lengths) + row for row, length in enumerate(lengths) for _ in range(length)]
        positions = [position for length in lengths for position in range(length)]
        self.lengths += lengths
        layout = _Prefill(self, self.network.tensor(slots), self.network.tensor(positions), Packed(lengths))
        return self.network.packed(prompts, layout)[self.network.tensor(lengths).cumsum(0) - 1]

    def step(self, tokens: Tensor) -> Tensor:
        positions = self.network.tensor(self.lengths)
        self.lengths = [length + 1 for length in self.lengths]
        layout = _Step(self, torch.arange(len(tokens), device=tokens.device), positions, max(self.lengths))
        return self.network.trunk(tokens, positions, layout)

    def keep(self, slots: Sequence[int]) -> None:
        self.lengths = [self.lengths[slot] for slot in slots]
        if moves := [(new, old) for new, old in enumerate(slots) if new != old]:
            new, old = self.network.tensor(moves).T
            for stored in self.layers.values():
                for states in stored:
                    states[new] = states[old]

    def store(self, layer: nn.Module, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        if layer not in self.layers:
            # Zeros, since a masked NaN still spoils attention.
            keys, values = (new.new_zeros(self.rows, new.shape[1], self.capacity, new.shape[3]) for new in (key, value))
            self.layers[layer] = keys, values
        for states, new in zip(self.layers[layer], (key, value), strict=True):
            states[slots, :, positions] = new[0].transpose(0, 1)


@dataclass(frozen=True)
class _Prefill:
    decoder: PackedDecoder
    slots: Tensor
    positions: Tensor
    packed: Packed

    def attend(self, layer: nn.Module, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.decoder.store(layer, self.slots, self.positions, key, value)
        return self.packed.attend(layer, kernel, query, key, value)


@dataclass(frozen=True)
class _Step:
    decoder: PackedDecoder
    slots: Tensor
    positions: Tensor
    longest: int

    def attend(self, layer: nn.Module, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.decoder.store(layer, self.slots, self.positions, key, value)
        keys, values = (states[: len(self.slots), :, : self.longest] for states in self.decoder.layers[layer])
        mask = kernel.visible(self.positions, self.longest)[:, None, None]
        return kernel.masked(query.transpose(0, 2), keys, values, mask).permute(2, 0, 1, 3)


class NativeDecoder:
    """For architectures that cannot be packed: prompts of one length, taken at once, with the model's own cache."""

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
    """For encoder-decoders: prompts of any lengths, taken at once. The encoder runs only then."""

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
    """For encoder-decoders whose every pass must touch the same weights, which a step on a cache would not."""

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


def decoder_for(network: Network, rows: int, capacity: int, in_step: bool) -> Decoder:
    if isinstance(network, EncoderDecoderNetwork):
        return RereadingDecoder(network) if in_step else CrossDecoder(network)
    return PackedDecoder(network, rows, capacity) if network.packs else NativeDecoder(network)
