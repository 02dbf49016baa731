"""Divergences between a teacher p and a student q. Each takes [positions, vocabulary] log-probabilities."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.bounds import Fraction
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.kl import exact_kl


def mixture(log_a: torch.Tensor, log_b: torch.Tensor, share: float | torch.Tensor) -> torch.Tensor:
    """log(share * a + (1 - share) * b)"""
    share = torch.as_tensor(share, dtype=log_a.dtype, device=log_a.device)
    return torch.logaddexp(log_a + share.log(), log_b + (-share).log1p())


class Divergence:
    family: ClassVar = "divergence"

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


@register("loss", "forward-kl")
@dataclass
class ForwardKL(Divergence):
    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_p, log_q)


@register("loss", "reverse-kl")
@dataclass
class ReverseKL(Divergence):
    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_q, log_p)


@register("loss", "symmetric-kl")
@dataclass
class SymmetricKL(Divergence):
    lam: Fraction = 0.5  # the weight of the reverse KL

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return (1 - self.lam) * exact_kl(log_p, log_q) + self.lam * exact_kl(log_q, log_p)


@register("loss", "jsd")
@dataclass
class JensenShannon(Divergence):
    beta: Fraction = 0.5  # the teacher's share of the mixture. At 0 this is the forward KL, and at 1 the reverse

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        if self.beta in (0, 1):
            return exact_kl(log_q, log_p) if self.beta else exact_kl(log_p, log_q)
        log_m = mixture(log_p, log_q, self.beta)
        return self.beta * exact_kl(log_p, log_m) + (1 - self.beta) * exact_kl(log_q, log_m)


@register("loss", "tvd")
@dataclass
class TotalVariation(Divergence):
    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return (log_p.exp() - log_q.exp()).abs().sum(-1) / 2


@register("loss", "skew-kl")
@dataclass
class SkewKL(Divergence):
    alpha: Fraction = 0.1

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_p, mixture(log_p, log_q, self.alpha))


@register("loss", "skew-reverse-kl")
@dataclass
class SkewReverseKL(Divergence):
    alpha: Fraction = 0.1

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_q, mixture(log_q, log_p, self.alpha))
