"""Trainers that exist to test the engines."""

import math
import os
from dataclasses import dataclass, field, replace

from alignlib import register
from alignlib.trainers.ppo import PPO


def start_fp16_low(run):
    """The usual first loss scale overflows for a few updates, which would hide what these tests look for."""
    for learner in run.learners.values():
        if learner.loss_scale and learner.loss_scale.value == 2**16:
            learner.loss_scale.value = 256.0


@register("trainer", "fixed-rows")
@dataclass
class FixedRows(PPO):
    """Learns to repeat each prompt. Nothing is sampled, so precisions can be compared on the same rows."""

    def step(self, run, prompts):
        start_fp16_low(run)
        batch = replace(prompts, rows=[replace(row, response=row.prompt) for row in prompts.rows])
        run.update(batch, policy=lambda outputs, part: {"loss": part.token_mean(-outputs.log_probs)})


@register("trainer", "overflowing")
@dataclass
class Overflowing(PPO):
    """At the given steps, one role's gradient is infinite on the last rank alone."""

    role: str = "policy"
    steps: list[int] = field(default_factory=list)

    def step(self, run, prompts):
        start_fp16_low(run)
        self.now = prompts.key[-1] in self.steps and int(os.environ.get("RANK", 0)) == run.ranks.size - 1
        super().step(run, prompts)

    def policy_loss(self, run, outputs, batch):
        return self.spoilt("policy", outputs.log_probs, super().policy_loss(run, outputs, batch))

    def value_loss(self, run, outputs, batch):
        return self.spoilt("critic", outputs.values, super().value_loss(run, outputs, batch))

    def spoilt(self, role, output, terms):
        if self.now and role == self.role:
            output.register_hook(lambda gradient: gradient + math.inf)
        return terms
