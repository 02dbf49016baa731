"""Importance weights for tokens that another policy sampled than the one which learns from them.

The two differ if the sampler is vLLM, rounds differently, or has older weights. docs/generators.md has the maths.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from alignlib.core.batch import Batch
from alignlib.core.bounds import NonNegative, Positive
from alignlib.core.errors import Problem
from alignlib.core.lazy import torch

WEIGHTS = "correction_weights"  # the per-token column
MISMATCH_NAMES = ("mismatch/gap", "mismatch/kl", "mismatch/truncated", "mismatch/masked")


@dataclass
class Correction:
    """Weights each token's loss by rho = p_trainer / p_sampler, both from before the step's updates."""

    kind: Literal["none", "truncate", "mask"] | None = None  # by default `truncate` with vLLM or lag, else `none`
    level: Literal["token", "sequence"] = "token"  # one rho for each token, or their product for the whole response
    low: NonNegative = 0.5  # `mask` gives a lower rho the weight 0
    high: Positive = 2.0  # `truncate` lowers a higher rho to this, and `mask` gives it the weight 0

    def __post_init__(self) -> None:
        if self.kind == "mask" and self.low >= self.high:
            message = "algorithm.correction.low must be below algorithm.correction.high, or every token is masked."
            raise Problem("algorithm.correction.low", message, also=["algorithm.correction.high"])

    def weights(self, batch: Batch, log_rho: torch.Tensor) -> torch.Tensor:
        """[targets]: the weights, from each token's log(p_trainer / p_sampler)."""
        if self.kind == "none":
            return torch.ones_like(log_rho)
        rho = self._at_level(batch, log_rho).exp()
        if self.kind == "mask":
            return rho.where((self.low <= rho) & (rho <= self.high), 0.0)
        return rho.clamp(max=self.high)

    def mismatch(self, batch: Batch, log_rho: torch.Tensor) -> dict[str, float]:
        """The metrics in `MISMATCH_NAMES`, each a mean over the tokens."""
        is_truncated = (self._at_level(batch, log_rho) > math.log(self.high)) & (self.kind == "truncate")
        per_token = (log_rho.abs(), log_rho.expm1() - log_rho, is_truncated, self.weights(batch, log_rho) == 0)
        return {name: each.float().mean().item() for name, each in zip(MISMATCH_NAMES, per_token, strict=True)}

    def _at_level(self, batch: Batch, log_rho: torch.Tensor) -> torch.Tensor:
        return batch.spread(batch.row_sums(log_rho)) if self.level == "sequence" else log_rho


def corrected(batch: Batch, per_token: torch.Tensor) -> torch.Tensor:
    """A loss for each token, [targets], times the weights of `algorithm.correction` if the run has any.

    A loss class that calls this says so with `takes_correction = True`.
    """
    return per_token * batch[WEIGHTS] if WEIGHTS in batch.per_token else per_token


def takes_correction(component: Any, *methods: str) -> bool:
    """Whether a loss or a trainer says that it applies the weights. One that overrides `methods` must say so again."""
    for ancestor in type(component).__mro__:
        if "takes_correction" in vars(ancestor):
            return bool(component.takes_correction)
        if any(method in vars(ancestor) for method in methods):
            return False
    return False
