"""PPO (Schulman et al., 2017), with the per-token KL penalty of Ziegler et al. (2019)."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Fraction, Natural, NonNegative, Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.advantages import ScoreShaping, gae, whiten
from alignlib.losses.base import Outputs, check_interface, check_uses_reference
from alignlib.losses.kl import KLPenalty
from alignlib.losses.ppo import DRIFT_NAMES, PolicyLoss, clipped_value_loss, drift
from alignlib.trainers.base import OnPolicyTrainer, Statistics, TrainerContext


@register("trainer", "ppo")
@dataclass
class PPO(OnPolicyTrainer):
    """Samples and scores a rollout, estimates advantages with a critic, and then updates the policy and the critic."""

    sections: ClassVar = {
        "loss": {"name": "ppo-clip"},
        "buffer": {"name": "on-policy"},
        "reward": {"name": "sentiment"},
        "reference": {},
        "critic": {},
        "sampling": {},
        "pretrain": {},
        "optimizer": {"lr": 9.65e-6},
        "critic_optimizer": {"lr": 5e-6},
    }
    step_names: ClassVar = ("kl", "kl_coef", "value_loss", "sampler_gap", *DRIFT_NAMES)
    evaluation_names: ClassVar = ("kl",)
    takes_correction: ClassVar = True

    gamma: Fraction = 1.0  # the discount of later tokens' rewards
    lam: Fraction = 0.95  # GAE's lambda
    whiten_advantages: bool = True  # give each rollout's advantages a mean of 0 and a variance of 1
    score: ScoreShaping = field(default_factory=ScoreShaping)
    kl: KLPenalty = field(default_factory=KLPenalty)
    value_clip: Positive = 0.2  # how far a value may move from the rollout's before it is clipped
    value_coef: NonNegative | None = None  # by default 1 for a separate critic, and 0.1 for a head on the policy
    ratio_threshold: Positive = 10.0  # skip an update whose mean probability ratio is higher
    target_kl: Positive | None = None  # end a step's updates once the policy has moved 1.5 times this far
    critic_warmup_steps: Natural = 0  # the first steps, in which only the critic learns

    @property
    def idle_steps(self) -> int:
        return self.critic_warmup_steps

    def check_loss(self, loss: Any) -> None:
        check_interface(loss, PolicyLoss)
        check_uses_reference(loss)

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = self.roll_out(run, prompts)
        if not rollout:
            return rollout
        rewards = self.kl.rewards(rollout["log_ratio"], full=partial(run.policy.kl_to, run.reference, rollout))
        rewards += self.score.rewards(rollout)
        values = run.critic.values(rollout)
        advantages = gae(rewards, values, rollout.lengths, self.gamma, self.lam)
        returns = advantages + values
        if self.whiten_advantages:
            advantages = whiten(advantages)
        run.log(kl_coef=self.kl.beta)
        self.kl.adapt(rollout["log_ratio"].sum().item() / len(rollout), len(rollout))
        return rollout.with_tokens(advantages=advantages, returns=returns, old_values=values)

    def learn(self, run: TrainerContext) -> None:
        policy_loss, value_loss = partial(self.policy_loss, run), partial(self.value_loss, run)
        for index, batch in enumerate(run.buffer.batches()):
            if run.steps_done < self.critic_warmup_steps:
                run.update(batch, critic=value_loss)
                continue
            statistics = run.update(batch, policy=policy_loss, critic=value_loss, unless=self.unsafe)
            if index == 0:  # no weight has moved yet, so the gap is between the sampler's and recomputed log-probs
                run.log(sampler_gap=statistics["log_prob_gap"])
            if self.too_far(statistics):
                break

    def evaluate(self, run: TrainerContext, prompts: Batch) -> None:
        self.roll_out(run, prompts)

    def roll_out(self, run: TrainerContext, prompts: Batch) -> Batch:
        """Responses with their `scores`, [rows], and `log_ratio`, [targets]: log(policy / reference) of each token."""
        rollout = run.score(run.policy.sample(prompts))
        if not rollout:
            return rollout
        log_ratio = rollout["old_log_probs"] - run.reference.log_probs(rollout)
        run.log(kl=log_ratio.sum() / len(rollout))
        return rollout.with_tokens(log_ratio=log_ratio)

    def policy_loss(self, run: TrainerContext, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        return run.loss(outputs, batch) | drift(outputs, batch)

    def value_loss(self, run: TrainerContext, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        loss = batch.token_mean(
            clipped_value_loss(outputs.values, batch["old_values"], batch["returns"], self.value_clip)
        )
        default = 0.1 if run.critic is run.policy else 1.0
        return {"loss": loss * (default if self.value_coef is None else self.value_coef), "value_loss": loss}

    def unsafe(self, statistics: Statistics) -> bool:
        """Whether to skip the update that has these statistics."""
        return statistics["ratio"] > self.ratio_threshold or self.too_far(statistics)

    def too_far(self, statistics: Statistics) -> bool:
        """Whether the policy has moved so far from the one that sampled that this step's updates should end."""
        return self.target_kl is not None and statistics["approx_kl"] > 1.5 * self.target_kl
