"""From logits to tokens. A token depends on its row's own random number, and nothing here makes the host wait."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alignlib.models.settings import DecodingSettings, SamplingSettings

BLANK = -1  # pads a history on the left


def kept(probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """The probabilities, [rows, vocabulary], with zeros for the tokens that top-k and then top-p leave out."""
    if 0 < top_k < probs.shape[-1]:
        probs = probs * (probs >= probs.topk(top_k).values[:, -1:])
    if top_p < 1:
        ranked = probs.sort(descending=True).values
        mass = ranked.cumsum(-1)
        last_kept = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
        probs = probs * (probs >= ranked.gather(-1, last_kept))
    return probs


def draw(probs: Tensor, uniforms: Tensor, top_k: int, top_p: float) -> Tensor:
    """One token for each row of [rows, vocabulary], by inverting its cumulative distribution."""
    # Summed in token order: an order by probability would change with rounding.
    mass = kept(probs, top_k, top_p).cumsum(-1)
    # The threshold lies in (0, total], so the token found has some probability.
    return torch.searchsorted(mass, (1 - uniforms[:, None]) * mass[:, -1:])[:, 0].clamp(max=probs.shape[-1] - 1)


def penalise_repeats(logits: Tensor, history: Tensor, penalty: float) -> Tensor:
    """The logits with those of the tokens in each row's `history`, [rows, tokens], made less likely by a factor."""
    seen = history.where(history != BLANK, history[:, -1:])
    scores = logits.gather(-1, seen)
    return logits.scatter(-1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))


def ban_ngrams(logits: Tensor, history: Tensor, size: int) -> Tensor:
    """The logits with -inf for each token that would repeat an n-gram of its row's `history`, [rows, tokens]."""
    if history.shape[1] < size:
        return logits
    ngrams, vocabulary = history.unfold(1, size, 1), logits.shape[1]
    repeats = (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(-1) & (ngrams[:, :, 0] != BLANK)
    banned = logits.new_zeros(len(logits), vocabulary + 1, dtype=torch.bool)  # the last column takes all the others
    banned.scatter_(-1, torch.where(repeats, ngrams[:, :, -1], vocabulary), True)
    return logits.masked_fill(banned[:, :-1], -torch.inf)


@dataclass(frozen=True)
class Chooser:
    """Chooses each row's next token as the settings say, and notes how likely it was."""

    settings: SamplingSettings
    teacher_mix: float | None  # the teacher's share in the distribution, if a teacher decodes too

    @property
    def names(self) -> list[str]:
        """The names of the numbers that are noted for each token."""
        names = ["sampler_log_probs", "entropy"]
        if self.teacher_mix is not None:
            names.append("teacher_log_probs")
        return names

    @property
    def reads_history(self) -> bool:
        settings = self.settings
        return isinstance(settings, DecodingSettings) and bool(
            settings.no_repeat_ngram or settings.repetition_penalty != 1
        )

    def __call__(self, logits: Sequence[Tensor], uniforms: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor]:
        """The tokens, [rows], and what is noted, [rows, names]. `logits` has the model's, and then any teacher's."""
        own, *teacher = (each.log_softmax(-1) for each in logits)
        offered = probs = own.exp()
        if isinstance(self.settings, DecodingSettings):
            offered = _restricted(logits[0], history, self.settings)
        elif self.teacher_mix is not None:
            offered = torch.lerp(probs, teacher[0].exp(), self.teacher_mix)
        tokens = draw(offered, uniforms, self.settings.top_k, self.settings.top_p)
        chosen = [each.gather(-1, tokens[:, None])[:, 0] for each in (own, *teacher)]
        return tokens, torch.stack([chosen[0], -probs.mul_(own).nansum(-1), *chosen[1:]], dim=1)


def _restricted(logits: Tensor, history: Tensor | None, settings: DecodingSettings) -> Tensor:
    """The probabilities after the repetition penalty, the n-gram ban and greedy choice.

    As in transformers, the first two see a causal model's prompt too. A row with every token banned keeps them all.
    """
    if history is not None:
        scores = logits
        if settings.repetition_penalty != 1:
            scores = penalise_repeats(scores, history, settings.repetition_penalty)
        if settings.no_repeat_ngram:
            scores = ban_ngrams(scores, history, settings.no_repeat_ngram)
        logits = scores.where(scores.amax(-1, keepdim=True) > -torch.inf, logits)
    if settings.greedy:
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
    return logits.softmax(-1)
