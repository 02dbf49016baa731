"""The KL penalty that keeps a policy near its reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from alignlib.core.bounds import NonNegative, Positive
from alignlib.core.errors import Problem
from alignlib.core.lazy import torch

# Each KL estimator maps log(policy / reference) of the sampled tokens, [targets], to [targets].
ESTIMATORS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "kl": lambda log_ratio: log_ratio,
    "abs": lambda log_ratio: log_ratio.abs(),
    "mse": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: (-log_ratio).expm1() + log_ratio,
}


def exact_kl(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    """[positions]: KL(p || q), from [positions, vocabulary] log-probabilities. Tokens impossible under p add 0."""
    p = log_p.exp()
    return torch.linalg.vecdot(p, torch.where(p > 0, log_p - log_q, 0.0))


@dataclass
class KLPenalty:
    """The `algorithm.kl` keys of PPO: a per-token penalty, and the controller of its weight (Ziegler et al., 2019)."""

    coef: NonNegative = 0.1  # beta; under the adaptive controller, its first value
    estimator: Literal["kl", "abs", "mse", "k3", "full"] = "kl"
    controller: Literal["fixed", "adaptive"] = "fixed"
    target: Positive = 6.0  # the KL per response that the adaptive controller aims for
    horizon: Positive = 10000.0  # in responses: beta changes by at most about a fifth over so many

    def __post_init__(self) -> None:
        changed = [
            f"algorithm.kl.{name}" for name in ("target", "horizon") if getattr(self, name) != getattr(KLPenalty, name)
        ]
        if changed and self.controller == "fixed":
            message = "algorithm.kl.target and .horizon act only with algorithm.kl.controller=adaptive. Set it."
            raise Problem(changed[0], message, also=[*changed[1:], "algorithm.kl.controller"])
        self.factor = 1.0  # the product of the controller's adjustments so far

    @property
    def beta(self) -> float:
        """The penalty's weight now."""
        return self.coef * self.factor

    def state_dict(self) -> dict[str, float]:
        return {"factor": self.factor}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.factor = state["factor"]

    def rewards(self, log_ratio: torch.Tensor, full: Callable[[], torch.Tensor]) -> torch.Tensor:
        """[targets]: the penalty as negative rewards, from `log_ratio`, [targets], which is log(policy / reference).

        `full` computes the exact KL. Only that estimator calls it, as it costs another pass through both models.
        """
        return -self.beta * (full() if self.estimator == "full" else ESTIMATORS[self.estimator](log_ratio))

    def adapt(self, kl: float, responses: int) -> None:
        """Moves the weight towards the target, after a step of so many `responses` whose mean KL was `kl`."""
        if self.controller == "adaptive":
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            self.factor *= 1 + error * responses / self.horizon
