"""Advantages and returns, computed from rewards, and the shaping of a reward's scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from alignlib.core.batch import Batch
from alignlib.core.bounds import NonNegative, Positive
from alignlib.core.lazy import torch


def gae(rewards: torch.Tensor, values: torch.Tensor, lengths: Sequence[int], gamma: float, lam: float) -> torch.Tensor:
    """Generalised advantage estimates (Schulman et al., 2016).

    `rewards`, `values` and the result are [targets], and `lengths` is the number of targets in each row.
    The value after a row's last token is taken to be 0, even if the response was cut off.
    """
    reward, value = rewards.tolist(), values.tolist()
    advantages = [0.0] * len(reward)
    end = 0
    for length in lengths:
        end += length
        next_value = advantage = 0.0
        for t in reversed(range(end - length, end)):
            advantages[t] = advantage = reward[t] + gamma * next_value - value[t] + gamma * lam * advantage
            next_value = value[t]
    return rewards.new_tensor(advantages)


def discounted_returns(
    rewards: torch.Tensor, lengths: Sequence[int], gamma: float, per_token_left: bool
) -> torch.Tensor:
    """The discounted sum of the rewards from each token to the end of its row.

    `rewards` and the result are [targets], and `lengths` is the number of targets in each row.
    With `per_token_left`, each sum is divided by the number of tokens in it.
    """
    returns = gae(rewards, torch.zeros_like(rewards), lengths, gamma, lam=1.0)
    return returns / torch.cat([torch.arange(length, 0, -1) for length in lengths]) if per_token_left else returns


def whiten(values: torch.Tensor) -> torch.Tensor:
    """Shifts and scales a vector to a mean of 0 and an unbiased variance of 1.

    Call it on the whole batch, in a trainer. Inside a loss it would see only one micro-batch.
    """
    variance = values.var() if len(values) > 1 else 0.0
    return (values - values.mean()) / (variance + 1e-8) ** 0.5


def by_group(values: torch.Tensor, groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Splits `values`, [rows], by the group ids in `groups`, [rows]. A group's rows must be consecutive."""
    return values.split(groups.unique_consecutive(return_counts=True)[1].tolist())


def tied(scores: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Whether all the scores in each row's group are equal. `scores`, the ids in `groups` and the result are [rows]."""
    return torch.cat([(own == own[0]).all().expand(len(own)) for own in by_group(scores, groups)])


def group_relative(scores: torch.Tensor, groups: torch.Tensor, scaled: bool) -> torch.Tensor:
    """GRPO's advantages: each score minus its group's mean, divided by the group's standard deviation if `scaled`.

    `scores`, the ids in `groups` and the result are [rows]. A group's rows must be consecutive, as `Batch.repeated`
    leaves them. A group whose scores are all equal gets exactly 0.
    """
    parts = [
        (own - own.mean()) / (own.std() + 1e-4 if scaled and len(own) > 1 else 1) for own in by_group(scores, groups)
    ]
    # In a tied group, the rounding error of the mean would otherwise be divided by almost 0.
    return torch.where(tied(scores, groups), 0.0, torch.cat(parts))


def leave_one_out(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """RLOO's advantages: each reward minus the mean of the others in its group.

    `rewards`, the ids in `groups` and the result are [rows]. A group of one row gets 0.
    """
    # In a group of n, that equals the distance from the mean of all, times n / (n - 1).
    sizes = torch.cat([torch.full_like(own, len(own)) for own in by_group(rewards, groups)])
    return group_relative(rewards, groups, scaled=False) * sizes / (sizes - 1).clamp(min=1)


@dataclass
class RunningMoments:
    """The mean and unbiased standard deviation of all the values seen so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared deviations, as in Welford's method

    def add(self, values: Sequence[float]) -> None:
        for value in values:
            self.count += 1
            deviation = value - self.mean
            self.mean += deviation / self.count
            self.squares += deviation * (value - self.mean)

    @property
    def std(self) -> float:
        return (self.squares / max(self.count - 1, 1)) ** 0.5


@dataclass
class ScoreShaping:
    """The `algorithm.score` keys of PPO: scores are scaled, then clipped, then penalised for a missing stop token."""

    scaling: Literal["none", "std", "mean-std"] = "none"  # by the moments of all scores so far
    clip: Positive | None = 5.0
    missing_eos_penalty: NonNegative = 0.0  # subtracted where a response was cut off

    def __post_init__(self) -> None:
        self.moments = RunningMoments()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.moments)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments = RunningMoments(**state)

    def __call__(self, scores: torch.Tensor, stopped: Sequence[bool]) -> torch.Tensor:
        """Adds `scores`, [rows], to the running moments, and returns them shaped."""
        self.moments.add(scores.tolist())
        return self._at_end(scores, stopped)

    def rewards(self, rollout: Batch) -> torch.Tensor:
        """[targets]: a rollout's shaped scores, each at its row's last token.

        In an episode, each turn's own reward is at that turn's last token, and is scaled and clipped by itself.
        """
        scores, stopped = rollout["scores"], [row.stopped for row in rollout.rows]
        if "turn_rewards" not in rollout.per_token:
            return rollout.at_last_token(self(scores, stopped))
        self.moments.add(scores.tolist())
        remainder = scores - rollout.row_sums(rollout["turn_rewards"])
        return self._scaled(rollout["turn_rewards"]) + rollout.at_last_token(self._at_end(remainder, stopped))

    def _at_end(self, scores: torch.Tensor, stopped: Sequence[bool]) -> torch.Tensor:
        if self.scaling == "mean-std":
            scores = scores - self.moments.mean
        return self._scaled(scores) - self.missing_eos_penalty * ~torch.tensor(stopped)

    def _scaled(self, rewards: torch.Tensor) -> torch.Tensor:
        if self.scaling != "none":
            rewards = rewards / (self.moments.std or 1.0)
        return rewards if self.clip is None else rewards.clamp(-self.clip, self.clip)


def ranked_by_group(scores: torch.Tensor, groups: torch.Tensor) -> list[list[int]]:
    """Each group's row indices, from its highest score to its lowest. Rows that tie keep their order."""
    found: dict[int, list[int]] = {group: [] for group in groups.tolist()}
    for row in scores.argsort(descending=True, stable=True).tolist():
        found[int(groups[row])].append(row)
    return list(found.values())
