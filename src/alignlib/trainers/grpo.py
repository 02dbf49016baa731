"""GRPO (Shao et al., 2024) and RLOO (Ahmadian et al., 2024): policy gradients whose baseline is a group's scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Several
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.losses.advantages import group_relative, leave_one_out, tied
from alignlib.losses.base import check_interface
from alignlib.losses.group import GroupLoss, LeaveOneOutLoss
from alignlib.losses.ppo import DRIFT_NAMES, drift
from alignlib.trainers.base import Names, OnPolicyTrainer, TrainerContext


@dataclass
class CriticFree(OnPolicyTrainer):
    """The base class of GRPO and RLOO, which sample a group of responses to each prompt, and need no critic."""

    sections: ClassVar[dict] = {
        "buffer": {"name": "on-policy"},
        "reward": {"name": "sentiment"},
        "reference": {},
        "sampling": {},
        "pretrain": {},
        "optimizer": {"lr": 1e-6},
    }
    step_names: ClassVar[Names] = ("kl", "tied_groups", "sampler_gap", *DRIFT_NAMES)
    evaluation_names: ClassVar = ("kl",)

    group_size: Several = 8  # responses to each prompt

    @property
    def responses_per_prompt(self) -> int:
        return self.group_size

    def groups(self, run: TrainerContext, prompts: Batch) -> Batch:
        """A group of responses to each prompt, with their `scores` and their group's id in `group`, both [rows]."""
        rollout = run.score(run.policy.sample(prompts.repeated(self.group_size)))
        run.log(tied_groups=1 - len(untied(rollout)["group"].unique()) / len(prompts))
        return rollout

    def with_reference(self, run: TrainerContext, rollout: Batch) -> Batch:
        """Adds `reference_log_probs`, [targets], and logs the KL per response, if the loss uses a reference."""
        if not (rollout and run.loss.uses_reference):
            return rollout
        reference_log_probs = run.reference.log_probs(rollout)
        run.log(kl=(rollout["old_log_probs"] - reference_log_probs).sum() / len(rollout))
        return rollout.with_tokens(reference_log_probs=reference_log_probs)

    def learn(self, run: TrainerContext) -> None:
        for index, batch in enumerate(run.buffer.batches()):
            statistics = run.update(batch, policy=lambda outputs, part: run.loss(outputs, part) | drift(outputs, part))
            if index == 0:  # no weight has moved yet, so the gap is between `old_log_probs` and recomputed log-probs
                run.log(sampler_gap=statistics["log_prob_gap"])

    def evaluate(self, run: TrainerContext, prompts: Batch) -> None:
        self.with_reference(run, run.score(run.policy.sample(prompts)))


@register("trainer", "grpo")
@dataclass
class GRPO(CriticFree):
    """A response's advantage is its score relative to its group's. The `GroupLoss` chooses among the variants."""

    sections: ClassVar = CriticFree.sections | {"loss": {"name": "grpo"}}
    loss_family: ClassVar = "group"
    step_names: ClassVar = (*CriticFree.step_names, "resampled_groups", "trained_groups")
    takes_correction: ClassVar = True

    def check_loss(self, loss: Any) -> None:
        check_interface(
            loss, GroupLoss, reads=("scale_by_std", "ratio", "mask_truncated", "resample", "uses_reference")
        )

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = self.groups(run, prompts)
        if run.loss.resample:
            rollout = self.resampled(run, prompts, untied(rollout))
        if not rollout:
            return rollout
        rollout = rollout.with_rows(
            advantages=group_relative(rollout["scores"], rollout["group"], run.loss.scale_by_std),
            max_new_tokens=torch.full([len(rollout)], run.policy.sampling.max_new_tokens),
        )
        if run.loss.mask_truncated:
            stopped = torch.tensor([row.stopped for row in rollout.rows])
            rollout = rollout.with_rows(kept_share=stopped.float().mean().expand(len(rollout))).where(stopped)
        if run.loss.ratio == "sequence":
            rollout = run.policy.for_row_ratios(rollout)
        return self.with_reference(run, rollout)

    def resampled(self, run: TrainerContext, prompts: Batch, kept: Batch) -> Batch:
        """DAPO's dynamic sampling: adds untied groups of other prompts to `kept`, up to one for each of `prompts`."""
        drawn = 0
        for attempt in range(run.loss.resample):
            if missing := len(prompts) - len(kept["group"].unique()):
                spare = run.spare_prompts(missing, (*prompts.key, "resample", attempt))
                rollout = run.policy.sample(spare.repeated(self.group_size, first=len(prompts) + drawn))
                kept, drawn = kept + untied(run.score(rollout, logged=False)), drawn + missing
        run.log(resampled_groups=drawn, trained_groups=len(kept["group"].unique()))
        return kept


@register("trainer", "rloo")
@dataclass
class RLOO(CriticFree):
    """A response's advantage is its reward minus the mean of its group's others. The KL is part of the reward."""

    sections: ClassVar = CriticFree.sections | {"loss": {"name": "rloo"}}
    loss_family: ClassVar = "leave-one-out"
    takes_correction: ClassVar = True

    group_size: Several = 2

    def check_loss(self, loss: Any) -> None:
        check_interface(loss, LeaveOneOutLoss, reads=["uses_reference"])
        if loss.uses_reference:
            check_interface(loss, LeaveOneOutLoss, reads=["beta"])

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = self.with_reference(run, run.policy.for_row_ratios(self.groups(run, prompts)))
        if not rollout:
            return rollout
        rewards = rollout["scores"]
        if run.loss.uses_reference:
            kl = rollout.row_sums(rollout["old_log_probs"] - rollout["reference_log_probs"])
            rewards = rewards - run.loss.beta * kl
        return rollout.with_rows(advantages=leave_one_out(rewards, rollout["group"]))


def untied(rollout: Batch) -> Batch:
    """Leaves out the groups whose scores are all equal, which have no advantage to learn from."""
    return rollout.where(~tied(rollout["scores"], rollout["group"])) if rollout else rollout
