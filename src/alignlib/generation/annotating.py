"""The trainer's own pass over a rollout that vLLM or older weights sampled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from alignlib.core.batch import Batch
from alignlib.engines.role import Role
from alignlib.generation.choosing import kept
from alignlib.generation.generator import SERVED
from alignlib.losses.correction import WEIGHTS, Correction
from alignlib.models.outputs import NetworkOutputs
from alignlib.models.settings import DecodingSettings, SamplingSettings


@dataclass(frozen=True)
class Annotator:
    """Gives a rollout the columns that the local sampler would, at the role's present weights, and the correction's."""

    role: Role
    correction: Correction  # with its kind settled
    log: Callable[[Mapping[str, float]], None]

    def __call__(self, rollout: Batch, settings: SamplingSettings) -> Batch:
        """Adds `sampler_log_probs`, `recomputed_log_probs`, `old_log_probs`, `entropy` and any weights."""
        columns = dict(rollout.per_token)
        served = columns.pop(SERVED, None)
        is_text_only = isinstance(settings, DecodingSettings)  # no loss learns from it
        if (is_text_only and served is None) or not rollout.target_count:
            return rollout
        read = partial(_statistics, settings, self.role.drawable(settings), served is not None)
        recomputed, entropy, offset = self.role.per_token(rollout, read, columns=3).T.contiguous()
        columns |= {"old_log_probs": recomputed, "entropy": entropy}
        if is_text_only:
            return replace(rollout, per_token=columns)
        sampled = rollout["old_log_probs"] if served is None else served + offset
        columns |= {"sampler_log_probs": sampled, "recomputed_log_probs": recomputed}
        self.log(self.correction.mismatch(rollout, recomputed - sampled))
        if self.correction.kind == "none":
            columns["old_log_probs"] = sampled  # so the loss's own ratio covers the mismatch
        else:
            columns[WEIGHTS] = self.correction.weights(rollout, recomputed - sampled)
        return replace(rollout, per_token=columns)


def _statistics(settings: SamplingSettings, width: int | None, is_served: bool, outputs: NetworkOutputs) -> Tensor:
    """[targets, 3]: the log-prob, the entropy, and what turns a server's log-prob into one of ours.

    A server renormalises after top-k and top-p, and also counts the head's rows beyond `width`. Ours do neither.
    """
    hidden, head = outputs.view
    head = replace(head, width=None if is_served else width)
    found = []
    for chunk in head.chunks(len(hidden)):
        log_probs = head.logits(hidden[chunk]).log_softmax(-1)
        offset = log_probs.new_zeros(len(log_probs))
        if is_served and (settings.top_k or settings.top_p < 1):
            offset += kept(log_probs.exp(), settings.top_k, settings.top_p).sum(-1).log()
        if width and width < log_probs.shape[1]:
            offset -= log_probs[:, :width].logsumexp(-1)
            log_probs = log_probs[:, :width].log_softmax(-1)
        chosen = log_probs.gather(-1, outputs.targets[chunk, None])[:, 0]
        found.append(torch.stack([chosen, -log_probs.exp().mul_(log_probs).nansum(-1), offset], dim=1))
    return torch.cat(found)
