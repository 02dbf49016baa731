"""MiniLLM (Gu et al., 2024): the sequence-level reverse KL, minimised by policy gradient."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import BelowOne, Fraction, Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.advantages import discounted_returns, whiten
from alignlib.losses.base import Outputs
from alignlib.losses.distillation import Distillation
from alignlib.losses.divergences import ForwardKL, ReverseKL, mixture
from alignlib.trainers.base import Distiller, OnPolicyTrainer, TrainerContext


@register("trainer", "minillm-kd")
@dataclass
class MiniLLM(Distiller, OnPolicyTrainer):
    sections: ClassVar = Distiller.sections | {
        "loss": {"name": "ppo-clip"},
        "buffer": {"name": "on-policy", "epochs": 4},
        "sampling": {"max_new_tokens": 64},
        "optimizer": {"lr": 5e-6},
        "pretrain": {},
    }

    teacher_mix: BelowOne = 0.2  # the teacher's share of the distribution that is sampled
    reward_scaling: Positive = 0.5  # it divides
    reward_clip: Positive | None = 100.0
    gamma: Fraction = 0.95
    length_norm: bool = True
    single_step: bool = True
    kd_ratio: Fraction = 0.5  # on pretraining text, the weight of the forward KL against the cross-entropy

    def contradiction(self, config: Mapping[str, Any]) -> str | None:
        if config["sampling"]["top_k"] or config["sampling"]["top_p"] < 1:
            return "The importance weights need samples of the whole distribution. Remove sampling.top_k and .top_p."
        if self.kd_ratio != MiniLLM.kd_ratio and not config["pretrain"]["path"]:
            return "Here algorithm.kd_ratio acts only on pretraining text. Set pretrain.path."
        return None

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = run.sample(prompts, teacher_mix=self.teacher_mix)
        log_q = rollout["old_log_probs"]
        log_p = rollout["teacher_log_probs"] if self.teacher_mix else run.teacher.log_probs(rollout)
        log_sampled, rewards = self.sampled_and_rewards(log_p, log_q)
        returns = discounted_returns(rewards, rollout.lengths, self.gamma, per_token_left=self.length_norm)
        run.log(reward=rewards.mean(), importance_weight=(log_q - log_sampled).exp().mean())
        # Measured from the mixture, PPO's ratio is the importance weight times the student's own ratio.
        return rollout.with_tokens(advantages=whiten(returns), old_log_probs=log_sampled)

    def learn(self, run: TrainerContext) -> None:
        for batch in run.buffer.batches():
            run.update(batch, policy=partial(self.loss, run), pretraining=Distillation(ForwardKL(), self.kd_ratio))

    def sampled_and_rewards(self, log_p: torch.Tensor, log_q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's log-probability under the mixture, and its reward."""
        rewards = (log_p - log_q) / self.reward_scaling
        clipped = rewards.clamp(-self.reward_clip, self.reward_clip) if self.reward_clip else rewards
        return mixture(log_p, log_q, self.teacher_mix), clipped

    def loss(self, run: TrainerContext, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        terms = run.loss(outputs, batch)
        if not self.single_step:
            return terms
        step = Distillation(ReverseKL())(outputs, batch)["loss"]
        return terms | {"loss": terms["loss"] + step, "single_step_kl": step}

    def evaluate(self, run: TrainerContext, prompts: Batch) -> None:
        super().evaluate(run, prompts)
        run.log(reverse_kl=run.policy.measure(run.sample(prompts), Distillation(ReverseKL()))["loss"])
