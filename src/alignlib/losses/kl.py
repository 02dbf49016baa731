"""The KL penalty that keeps a policy near its reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from alignlib.core.bounds import NonNegative, Positive
from alignlib.core.errors import UserError
from alignlib.core.lazy import torch

# Each takes log(policy / reference) of the sampled tokens.
ESTIMATORS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "kl": lambda log_ratio: log_ratio,
    "abs": lambda log_ratio: log_ratio.abs(),
    "mse": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: (-log_ratio).expm1() + log_ratio,
}


def exact_kl(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    """KL(p || q) for each position, from [positions, vocabulary] log-probabilities."""
    p = log_p.exp()
    return torch.linalg.vecdot(p, torch.where(p > 0, log_p - log_q, 0.0))


@dataclass
class KLPenalty:
    coef: NonNegative = 0.1  # beta; under the adaptive controller, its first value
    estimator: Literal["kl", "abs", "mse", "k3", "full"] = "kl"
    controller: Literal["fixed", "adaptive"] = "fixed"
    target: Positive = 6.0  # the KL per response that the adaptive controller aims for
    horizon: Positive = 10000.0  # in responses: beta changes by at most about a fifth over so many

    def __post_init__(self) -> None:
        if self.controller == "fixed" and (self.target, self.horizon) != (KLPenalty.target, KLPenalty.horizon):
            raise UserError("algorithm.kl.target and .horizon act only with algorithm.kl.controller=adaptive. Set it.")
        self.factor = 1.0  # all that the controller has done so far

    @property
    def beta(self) -> float:
        return self.coef * self.factor

    def state_dict(self) -> dict[str, float]:
        return {"factor": self.factor}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.factor = state["factor"]

    def rewards(self, log_ratio: torch.Tensor, full: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Per token. `full` gives the exact KL, which costs another pass through both models."""
        return -self.beta * (full() if self.estimator == "full" else ESTIMATORS[self.estimator](log_ratio))

    def adapt(self, kl: float, responses: int) -> None:
        if self.controller == "adaptive":
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            self.factor *= 1 + error * responses / self.horizon
