"""Sampling. A token depends on its row's own random numbers, never on the rows beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alignlib.models.decoding import Decoder, NativeDecoder, PackedDecoder
from alignlib.models.network import Network, Tokens
from alignlib.models.settings import SamplingSettings

Call = Callable[[Callable[[], Any]], Any]  # runs a piece of work where it may read the network's weights


@dataclass(frozen=True)
class Response:
    tokens: list[int]
    log_probs: list[float]  # at the sampling temperature, before top-k and top-p
    entropies: list[float]
    stopped: bool


def draw(probs: Tensor, uniforms: Tensor, top_k: int, top_p: float) -> Tensor:
    """One token for each row of [rows, vocabulary], by inverting its cumulative distribution."""
    if 0 < top_k < probs.shape[-1]:
        probs = probs * (probs >= probs.topk(top_k).values[:, -1:])
    if top_p < 1:
        ranked = probs.sort(descending=True).values
        mass = ranked.cumsum(-1)
        last_kept = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
        probs = probs * (probs >= ranked.gather(-1, last_kept))
    # Summed in token order: an order by probability would change with rounding.
    mass = probs.cumsum(-1)
    # The threshold lies in (0, total], so the token found has some probability.
    return torch.searchsorted(mass, (1 - uniforms[:, None]) * mass[:, -1:])[:, 0].clamp(max=probs.shape[-1] - 1)


@dataclass(frozen=True)
class Sampler:
    network: Network
    settings: SamplingSettings
    stop_tokens: Sequence[int]

    @torch.no_grad()
    def __call__(self, call: Call, groups: Sequence[Tokens], uniforms: Tensor) -> list[Response]:
        """Decodes all the prompts side by side, after a prefill per group. `uniforms` is [rows, max_new_tokens]."""
        decoder = self._decoder([prompt for group in groups for prompt in group])
        logits = torch.cat([call(partial(self._logits, decoder.prefill, group)) for group in groups])
        tokens = torch.zeros_like(uniforms, dtype=torch.long)
        log_probs, entropies = torch.zeros_like(uniforms), torch.zeros_like(uniforms)
        stop = self.network.tensor(self.stop_tokens)
        stopped_at: dict[int, int] = {}
        live = torch.arange(len(uniforms), device=uniforms.device)
        for position in range(self.settings.max_new_tokens):
            distribution = logits.log_softmax(-1)
            probs = distribution.exp()
            drawn = draw(probs, uniforms[live, position], self.settings.top_k, self.settings.top_p)
            tokens[live, position] = drawn
            log_probs[live, position] = distribution.gather(-1, drawn[:, None])[:, 0]
            entropies[live, position] = -probs.mul_(distribution).nansum(-1)
            finished = torch.isin(drawn, stop).tolist()
            if any(finished):
                stopped_at |= {row: position + 1 for row, done in zip(live.tolist(), finished, strict=True) if done}
                if all(finished):
                    break
                slots = _fill_gaps(finished)
                decoder.keep(slots)
                live, drawn = live[slots], drawn[slots]
            if position + 1 < self.settings.max_new_tokens:
                logits = call(partial(self._logits, decoder.step, drawn))
        columns = zip(tokens.tolist(), log_probs.tolist(), entropies.tolist(), strict=True)
        return [
            Response(ids[:end], chosen[:end], spread[:end], stopped=end is not None)
            for end, (ids, chosen, spread) in zip(map(stopped_at.get, range(len(tokens))), columns, strict=True)
        ]

    def _decoder(self, prompts: Tokens) -> Decoder:
        if not self.network.packs:
            return NativeDecoder(self.network)
        return PackedDecoder(self.network, len(prompts), max(map(len, prompts)) + self.settings.max_new_tokens)

    def _logits(self, advance: Callable[[Any], Tensor], tokens: Any) -> Tensor:
        hidden = advance(tokens)
        return self.network.head(self.settings.temperature).logits(hidden)


def _fill_gaps(finished: list[bool]) -> list[int]:
    """The live slots, ordered so that few move: the last ones take the places of those that finished."""
    count = finished.count(False)
    movers = (slot for slot in range(count, len(finished)) if not finished[slot])
    return [next(movers) if finished[slot] else slot for slot in range(count)]
