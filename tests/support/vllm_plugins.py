"""A trainer that shows how far a server is from the trainer, token by token."""

from dataclasses import dataclass

from alignlib import register
from alignlib.trainers.grpo import GRPO


@register("trainer", "watched-grpo")
@dataclass
class WatchedGRPO(GRPO):
    takes_correction = True

    def experience(self, run, prompts):
        rollout = super().experience(run, prompts)
        run.log(largest_gap=(rollout["sampler_log_probs"] - run.policy.log_probs(rollout)).abs().max())
        return rollout
