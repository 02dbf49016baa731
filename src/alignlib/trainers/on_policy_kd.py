"""On-policy distillation: the student samples, and a teacher grades each token by the sampled reverse KL."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Count, NonNegative, Positive
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.advantages import group_relative
from alignlib.losses.base import Outputs
from alignlib.losses.correction import corrected
from alignlib.losses.ppo import clipped_policy_loss
from alignlib.trainers.base import OnPolicyTrainer, TrainerContext

GRADE_NAMES = ("reverse_kl", "reverse_kl_per_byte", "aligned_one_to_one", "ungraded_tokens")


@register("trainer", "on-policy-kd")
@dataclass
class OnPolicyKD(OnPolicyTrainer):
    """A token's advantage is the teacher's log-probability of it less the student's. The tokenizers may differ."""

    sections: ClassVar = {
        "buffer": {"name": "on-policy"},
        "teacher": {},
        "sampling": {"max_new_tokens": 128},
        "pretrain": {},
        "optimizer": {"lr": 1e-5},
    }
    optional_sections: ClassVar = ("reward",)
    grades_samples: ClassVar = True
    takes_correction: ClassVar = True
    step_names: ClassVar = (*GRADE_NAMES, "length", "stop_rate", "clip_fraction")
    evaluation_names: ClassVar = (*GRADE_NAMES, "length", "stop_rate", "tokens")

    group_size: Count = 1  # responses to each prompt
    reward_weight: NonNegative = 1.0  # of any reward, whose score less its group's mean goes to every token
    epsilon: Positive = 0.2  # how far a token's probability ratio may move from 1 before it is clipped

    @property
    def responses_per_prompt(self) -> int:
        return self.group_size

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        if not (rollout := self.graded(run, prompts.repeated(self.group_size))):
            return rollout
        advantages = rollout["teacher_log_probs"] - rollout["old_log_probs"]
        if "scores" in rollout.per_row:
            groups = rollout["group"]
            if self.group_size == 1:  # lone responses are compared with the whole batch
                groups = torch.zeros_like(groups)
            advantages += self.reward_weight * rollout.spread(group_relative(rollout["scores"], groups, scaled=False))
        return rollout.with_tokens(advantages=advantages)

    def graded(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = run.sample(prompts)
        if run.has_reward and self.reward_weight:
            rollout = run.score(rollout)
        if not rollout.target_count:
            return rollout.select([])
        rollout = run.with_teacher(rollout)
        kl, is_graded = (rollout["old_log_probs"] - rollout["teacher_log_probs"]).sum(), rollout["chunk_sizes"] > 0
        run.log(
            reverse_kl=kl / is_graded.sum().clamp(min=1),
            reverse_kl_per_byte=kl / rollout["token_bytes"][is_graded].sum().clamp(min=1),
            aligned_one_to_one=(rollout["chunk_sizes"] == 1).float().mean(),
            ungraded_tokens=(~is_graded).sum(),
        )
        return rollout

    def learn(self, run: TrainerContext) -> None:
        for batch in run.buffer.batches():
            run.update(batch, policy=self.loss)

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        ratio, advantages = (outputs.log_probs - batch["old_log_probs"]).exp(), batch["advantages"]
        loss = clipped_policy_loss(ratio, advantages, self.epsilon)
        return {
            "loss": batch.token_mean(corrected(batch, loss)),
            "clip_fraction": batch.token_mean(loss > -advantages * ratio),
        }

    def evaluate(self, run: TrainerContext, prompts: Batch) -> None:
        self.graded(run, prompts)
