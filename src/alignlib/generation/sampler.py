"""The local decoding loop. A token depends on its row's own random numbers, never on the rows beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from alignlib.generation.decoding import Decoder, decoder_for
from alignlib.generation.generator import Response
from alignlib.generation.static_decoding import StaticDecoder
from alignlib.generation.stopping import StopStrings
from alignlib.models.network import Network, Tokens
from alignlib.models.settings import DecodingSettings, SamplingSettings

STATIC_INTERVAL = 16  # tokens

# Runs one function for each network, inside the forward call in which ZeRO-3 lends that network its weights.
Call = Callable[[Sequence[Callable[[], Tensor]]], list[Tensor]]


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
    """The decoding loop, for one batch of rows that fits in the key-value cache."""

    networks: Sequence[Network]  # the model, and perhaps a teacher that decodes in step with it
    settings: SamplingSettings
    stop_tokens: Sequence[int]
    teacher_mix: float = 0.0
    width: int | None = None  # no token beyond it is drawn
    stop_strings: StopStrings | None = None

    @torch.no_grad()
    def __call__(
        self,
        call: Call | None,
        groups: Sequence[Tokens],
        owners: Sequence[int],
        uniforms: Tensor,
        limits: Sequence[int],
    ) -> list[Response]:
        """Decodes all the rows side by side, after a prefill per group of prompts.

        `owners` has each row's prompt, by its number, and `uniforms` is [rows, max(limits)]. With no `call`, the
        networks are called directly.
        """
        distinct = [prompt for group in groups for prompt in group]
        prompts = [distinct[owner] for owner in owners]
        capacity = max(len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True))
        static = not call and all(each.static_decoding and each.static_decoding.forward for each in self.networks)
        decoders: list[Decoder] = [
            StaticDecoder(network.static_decoding.forward, network, len(prompts), capacity)
            if static
            else decoder_for(network, len(prompts), capacity, lockstep=bool(call))
            for network in self.networks
        ]
        interval = STATIC_INTERVAL if static and not self.stop_strings else 1

        def advance(method: str, given: Any) -> list[Tensor]:
            pairs = zip(self.networks, decoders, strict=True)
            works = [partial(self._logits, network, getattr(decoder, method), given) for network, decoder in pairs]
            return call(works) if call else [work() for work in works]

        logits = [torch.cat(each) for each in zip(*(advance("prefill", group) for group in groups), strict=True)]
        if len(prompts) > len(distinct):
            logits = [each[list(owners)] for each in logits]
            for decoder in decoders:
                decoder.keep(owners)
        stopped_by_string: set[int] = set()
        tokens = torch.zeros_like(uniforms, dtype=torch.long)
        names = ["sampler_log_probs", "entropy"]
        if len(self.networks) > 1:
            names.append("teacher_log_probs")
        records = uniforms.new_zeros(len(names), *uniforms.shape)
        stop, ends = self.networks[0].tensor(self.stop_tokens), self.networks[0].tensor(limits)
        live = torch.arange(len(uniforms), device=uniforms.device)
        for position in range(max(limits)):
            own, *teacher = (each.log_softmax(-1) for each in logits)
            probs = own.exp()
            offered = torch.lerp(probs, teacher[0].exp(), self.teacher_mix) if teacher else probs
            if isinstance(self.settings, DecodingSettings):
                offered = self._restricted(logits[0], prompts, tokens[:, :position], live)
            drawn = tokens[live, position] = draw(
                offered, uniforms[live, position], self.settings.top_k, self.settings.top_p
            )
            chosen = [each.gather(-1, drawn[:, None])[:, 0] for each in (own, *teacher)]
            records[:, live, position] = torch.stack([chosen[0], -probs.mul_(own).nansum(-1), *chosen[1:]])
            finished = torch.isin(drawn, stop)
            if self.stop_strings:
                finished |= self._hit_stop_string(prompts, tokens[live, : position + 1], live, ends, stopped_by_string)
            ends[live] = torch.where(finished, ends[live].clamp(max=position + 1), ends[live])
            if position + 1 == max(limits):
                break
            # Asking which rows have finished makes the host wait for the device.
            done = (ends[live] <= position + 1).tolist() if (position + 1) % interval == 0 else [False]
            if all(done):
                break
            if sum(done) > (len(done) // 4 if static else 0):  # a static step must be recorded again
                slots = _fill_gaps(done)
                for decoder in decoders:
                    decoder.keep(slots)
                live, drawn = live[slots], drawn[slots]
            logits = advance("step", drawn)
        return [
            Response(
                ids[:end],
                {name: values[:end] for name, values in zip(names, noted, strict=True)},
                stopped=row in stopped_by_string or ids[end - 1] in self.stop_tokens,
                keeps_end=row in stopped_by_string and ids[end - 1] not in self.stop_tokens,
            )
            for row, (ids, noted, end) in enumerate(
                zip(tokens.tolist(), records.transpose(0, 1).tolist(), ends.tolist(), strict=True)
            )
        ]

    def _hit_stop_string(
        self, prompts: Tokens, written: Tensor, live: Tensor, ends: Tensor, stopped_by_string: set[int]
    ) -> Tensor:
        """Which rows have just written a stop string. They are added to `stopped_by_string`."""
        strings = self.stop_strings
        assert strings
        rows, last, network = live.tolist(), ends.tolist(), self.networks[0]
        for row, tail in zip(rows, written[:, -strings.reach :].tolist(), strict=True):
            if last[row] >= written.shape[1] and strings.found(network.decoder_prompt(prompts[row])[-1], tail):
                stopped_by_string.add(row)
        return network.tensor([row in stopped_by_string for row in rows])

    def _logits(self, network: Network, advance: Callable[[Any], Tensor], tokens: Any) -> Tensor:
        hidden = advance(tokens)
        return network.head(self.settings.temperature).narrowed(self.width).logits(hidden)

    def _restricted(self, logits: Tensor, prompts: Tokens, written: Tensor, live: Tensor) -> Tensor:
        """[rows, vocabulary]: the probabilities after the repetition penalty, the n-gram ban and greedy choice.

        As in transformers, the first two see a causal model's prompt too.
        """
        settings, network = self.settings, self.networks[0]
        assert isinstance(settings, DecodingSettings)
        rules: list[Any] = [NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram)] if settings.no_repeat_ngram else []
        if settings.repetition_penalty != 1:
            rules.insert(0, RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
        for slot, row in enumerate(live.tolist() if rules else ()):
            history = torch.cat([network.tensor(network.decoder_prompt(prompts[row])), written[row]])[None]
            scores = logits[slot, None]
            for rule in rules:
                scores = rule(history, scores)
            logits[slot] = scores[0] if scores.isfinite().any() else logits[slot]
        if settings.greedy:
            return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
        return logits.softmax(-1)


def _fill_gaps(finished: list[bool]) -> list[int]:
    """The live slots, ordered so that few move: the last ones take the places of those that finished."""
    count = finished.count(False)
    movers = (slot for slot in range(count, len(finished)) if not finished[slot])
    return [next(movers) if finished[slot] else slot for slot in range(count)]
