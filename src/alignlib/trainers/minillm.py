"""MiniLLM (Gu et al., 2024): the sequence-level reverse KL, minimised by policy gradient."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import BelowOne, Fraction, Positive
from alignlib.core.errors import Problem
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.advantages import discounted_returns, whiten
from alignlib.losses.base import Outputs, check_interface
from alignlib.losses.distillation import Distillation
from alignlib.losses.divergences import ForwardKL, ReverseKL, mixture
from alignlib.losses.ppo import PolicyLoss
from alignlib.trainers.base import SAMPLE_NAMES, Distiller, OnPolicyTrainer, TrainerContext


@register("trainer", "minillm-kd")
@dataclass
class MiniLLM(Distiller, OnPolicyTrainer):
    """PPO without a critic, in which a token's reward is the log-ratio of the teacher's probability to the student's.

    Tokens are sampled from a mixture of the two models, and importance weights correct for that.
    """

    sections: ClassVar = Distiller.sections | {
        "loss": {"name": "ppo-clip"},
        "buffer": {"name": "on-policy", "epochs": 4},
        "sampling": {"max_new_tokens": 64},
        "optimizer": {"lr": 5e-6},
        "pretrain": {},
    }
    step_names: ClassVar = (*SAMPLE_NAMES, "reward", "importance_weight", "single_step_kl")
    evaluation_names: ClassVar = (*Distiller.evaluation_names, *SAMPLE_NAMES, "tokens", "reverse_kl")
    takes_correction: ClassVar = True

    teacher_mix: BelowOne = 0.2  # the teacher's share of the distribution that is sampled
    reward_scaling: Positive = 0.5  # each token's reward is divided by this
    reward_clip: Positive | None = 100.0  # the bound on the size of each token's reward
    gamma: Fraction = 0.95  # the discount of later tokens' rewards
    length_norm: bool = True  # divide each return by the number of tokens that it sums
    single_step: bool = True  # add the exact reverse KL at each token to the loss
    kd_ratio: Fraction = 0.5  # on pretraining text, the weight of the forward KL against the cross-entropy

    def contradiction(self, config: Mapping[str, Any]) -> Problem | str | None:
        message = "The importance weights need samples of the whole distribution. Remove sampling.top_k and .top_p."
        if config["sampling"]["top_k"]:
            return Problem("sampling.top_k", message, also=["sampling.top_p"])
        if config["sampling"]["top_p"] < 1:
            return Problem("sampling.top_p", message)
        if self.kd_ratio != MiniLLM.kd_ratio and not config["pretrain"]["path"]:
            message = "Here algorithm.kd_ratio acts only on pretraining text. Set pretrain.path."
            return Problem("algorithm.kd_ratio", message, also=["pretrain.path"])
        return None

    def check_loss(self, loss: Any) -> None:
        check_interface(loss, PolicyLoss)

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = run.sample(prompts, teacher_mix=self.teacher_mix)
        sampler_log_probs = rollout["old_log_probs"]  # so far the student's own, from while it sampled
        teacher_log_probs = rollout["teacher_log_probs"] if self.teacher_mix else run.teacher.log_probs(rollout)
        mixture_log_probs = mixture(teacher_log_probs, sampler_log_probs, self.teacher_mix)
        rewards = self.rewards(teacher_log_probs, sampler_log_probs)
        returns = discounted_returns(rewards, rollout.lengths, self.gamma, per_token_left=self.length_norm)
        run.log(reward=rewards.mean(), importance_weight=(sampler_log_probs - mixture_log_probs).exp().mean())
        # Divided by the mixture, PPO's ratio is the importance weight times the student's own ratio.
        return rollout.with_tokens(advantages=whiten(returns), old_log_probs=mixture_log_probs)

    def learn(self, run: TrainerContext) -> None:
        for batch in run.buffer.batches():
            run.update(batch, policy=partial(self.loss, run), pretraining=Distillation(ForwardKL(), self.kd_ratio))

    def rewards(self, teacher_log_probs: torch.Tensor, sampler_log_probs: torch.Tensor) -> torch.Tensor:
        """Each sampled token's reward. Both arguments and the result are [targets]."""
        rewards = (teacher_log_probs - sampler_log_probs) / self.reward_scaling
        return rewards.clamp(-self.reward_clip, self.reward_clip) if self.reward_clip else rewards

    def loss(self, run: TrainerContext, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        terms = run.loss(outputs, batch)
        if not self.single_step:
            return terms
        kl = Distillation(ReverseKL())(outputs, batch)["loss"]
        return terms | {"loss": terms["loss"] + kl, "single_step_kl": kl}

    def evaluate(self, run: TrainerContext, prompts: Batch) -> None:
        super().evaluate(run, prompts)
        run.log(reverse_kl=run.policy.measure(run.sample(prompts), Distillation(ReverseKL()))["loss"])
