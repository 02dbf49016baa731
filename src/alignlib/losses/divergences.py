"""Divergences between the next-token distributions of a teacher, p, and a student, q."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.bounds import Fraction
from alignlib.core.errors import Problem
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.core.transfers import to_device
from alignlib.losses.base import check_interface
from alignlib.losses.kl import exact_kl


def mixture(log_a: torch.Tensor, log_b: torch.Tensor, share: float | torch.Tensor) -> torch.Tensor:
    """log(share * a + (1 - share) * b), from log-probabilities of any one shape, which the result has too."""
    # A number is filled in on the device, since a copy to a GPU would make the host wait.
    share = to_device(share, log_a.device).to(log_a.dtype) if torch.is_tensor(share) else log_a.new_full((), share)
    return torch.logaddexp(log_a + share.log(), log_b + (-share).log1p())


class Divergence:
    """The base class of the losses of `algorithm=kd`, `gkd` and `distillm`. A subclass writes `__call__`.

    Unlike the other losses, it is given two distributions, and no batch. `Distillation` makes a `Loss` of it.
    """

    family: ClassVar = "divergence"

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        """[positions]: the divergence between the teacher's `log_p` and the student's `log_q`.

        Both are [positions, vocabulary] log-probabilities in fp32, and only `log_q` has a gradient.
        """
        raise NotImplementedError


@register("loss", "forward-kl")
@dataclass
class ForwardKL(Divergence):
    """KL(teacher || student), which makes the student cover all that the teacher might say."""

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_p, log_q)


@register("loss", "reverse-kl")
@dataclass
class ReverseKL(Divergence):
    """KL(student || teacher), which makes the student keep to what the teacher finds likely."""

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_q, log_p)


@register("loss", "symmetric-kl")
@dataclass
class SymmetricKL(Divergence):
    """A weighted mean of the forward and the reverse KL."""

    lam: Fraction = 0.5  # the weight of the reverse KL

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return (1 - self.lam) * exact_kl(log_p, log_q) + self.lam * exact_kl(log_q, log_p)


@register("loss", "jsd")
@dataclass
class JensenShannon(Divergence):
    """The generalised Jensen-Shannon divergence of GKD (Agarwal et al., 2024)."""

    beta: Fraction = 0.5  # the teacher's share of the mixture. At 0 this is the forward KL, and at 1 the reverse

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        if self.beta in (0, 1):
            return exact_kl(log_q, log_p) if self.beta else exact_kl(log_p, log_q)
        log_m = mixture(log_p, log_q, self.beta)
        return self.beta * exact_kl(log_p, log_m) + (1 - self.beta) * exact_kl(log_q, log_m)


@register("loss", "tvd")
@dataclass
class TotalVariation(Divergence):
    """Half the L1 distance between the two distributions."""

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return (log_p.exp() - log_q.exp()).abs().sum(-1) / 2


@register("loss", "skew-kl")
@dataclass
class SkewKL(Divergence):
    """KL(p || alpha * p + (1 - alpha) * q), from DistiLLM (Ko et al., 2024)."""

    alpha: Fraction = 0.1  # the teacher's share of the mixture

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_p, mixture(log_p, log_q, self.alpha))


@register("loss", "skew-reverse-kl")
@dataclass
class SkewReverseKL(Divergence):
    """KL(q || alpha * q + (1 - alpha) * p), from DistiLLM (Ko et al., 2024)."""

    alpha: Fraction = 0.1  # the student's share of the mixture

    def __call__(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        return exact_kl(log_q, mixture(log_q, log_p, self.alpha))


def check_divergence(loss: Any) -> None:
    """Refuses a loss that cannot be used as a `Divergence`, whether or not it derives from one."""
    check_interface(loss, Divergence)
    is_built_in = type(loss).__module__ == __name__  # these are not tried out, which would import torch
    if not is_built_in and not _acts_as_divergence(loss):
        raise Problem(
            "loss.name",
            f"loss.name: {type(loss).__name__} is not a divergence. This algorithm calls its loss with the teacher's "
            "and the student's [positions, vocabulary] log-probabilities, and needs a [positions] tensor back. "
            "Derive it from alignlib.Divergence, and define `__call__(self, log_p, log_q)`.",
        )


def _acts_as_divergence(loss: Any) -> bool:
    """A loss of `(outputs, batch)` also takes two arguments, so only their names or a trial tell the two apart."""
    if {"outputs", "batch"}.intersection(list(inspect.signature(loss).parameters)[:2]):
        return False
    uniform = torch.zeros(2, 8).log_softmax(-1)
    try:
        result = copy.deepcopy(loss)(uniform, uniform)  # on a copy, as the loss may have state
    except AttributeError as error:
        return error.obj is not uniform  # as when it reads `.log_probs` or `.token_mean` of a tensor
    except Exception:
        return True  # it may need a real vocabulary, as a top-k does
    return isinstance(result, torch.Tensor) and result.ndim <= 1
