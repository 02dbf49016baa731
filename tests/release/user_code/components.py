"""Plugins as users of the release wrote them, from its CONTRIBUTING.md and docs/plugins.md.

The tests run the copy in the archive, which nobody can bring up to date by accident. Three of these are called `rft`,
`cispo` and `judge`, because a plugin must win over a built-in of its name that was added after the release.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import alignlib
from alignlib.buffers.base import Buffer
from alignlib.core.batch import Batch, Row
from alignlib.core.bounds import BelowOne, Positive, Several
from alignlib.core.lazy import torch
from alignlib.core.registry import register
from alignlib.core.streams import stream
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.losses.advantages import group_relative, whiten
from alignlib.losses.base import Outputs
from alignlib.losses.language import cross_entropy
from alignlib.rewards.base import RewardContext
from alignlib.trainers.base import Run, Trainer


@register("trainer", "rft")
@dataclass
class BestOfN(Trainer):
    sections: ClassVar = {"reward": {"name": "sentiment"}, "sampling": {}}

    n: Several = 4  # responses to each prompt

    def step(self, run: Run, prompts: Batch) -> None:
        rollout = run.score(run.policy.sample(prompts.repeated(self.n)))
        if rollout and (better := rollout.where(group_relative(rollout["scores"], rollout["group"], False) > 0)):
            run.update(better, policy=cross_entropy)

    def evaluate(self, run: Run, prompts: Batch) -> None:
        run.score(run.policy.sample(prompts))


@register("trainer", "reinforce")
@dataclass
class Reinforce(alignlib.OnPolicyTrainer):
    sections: ClassVar = {
        "loss": {"name": "ppo-clip"},
        "buffer": {"name": "on-policy"},
        "reward": {"name": "sentiment"},
        "reference": {},
        "sampling": {},
    }

    def __post_init__(self):
        self.baseline = 0.0

    def experience(self, run: Run, prompts: Batch) -> Batch:
        spare = run.spare_prompts(1, (*prompts.key, "spare"))
        rollout = run.score(run.policy.sample(replace(prompts, rows=[*prompts.rows, *spare.rows])))
        penalty = 0.1 * run.policy.kl_to(run.reference, rollout)
        advantages = rollout.spread(rollout["scores"] - self.baseline) - penalty
        self.baseline += 0.5 * (rollout["scores"].mean().item() - self.baseline)
        run.log(baseline=self.baseline, progress=run.steps_done / run.total_steps, spread=whiten(advantages).max())
        return rollout.with_tokens(advantages=advantages)

    def learn(self, run: Run) -> None:
        for batch in run.buffer.batches():
            run.update(batch, policy=partial(run.loss), unless=lambda statistics: statistics["loss"] > 100)

    def evaluate(self, run: Run, prompts: Batch) -> None:
        echoes = Batch([Row(row.prompt, row.prompt[1:], False, row.record) for row in prompts.rows], prompts.key)
        run.log(echo_loss=run.policy.measure(echoes, cross_entropy)["loss"], replies=len(run.held_out()))

    def state_dict(self):
        return {"baseline": self.baseline}

    def load_state_dict(self, state):
        self.baseline = state["baseline"]


@alignlib.register("loss", "square")
@dataclass
class Square(alignlib.PreferenceLoss):
    target: float = 1.0  # the margin between the two rewards to aim for

    def per_pair(self, chosen, rejected):
        return (self.reward(chosen) - self.reward(rejected) - self.target) ** 2


@register("loss", "unclipped")
@dataclass
class Unclipped:
    """A loss for PPO, with no base class and no family."""

    def __call__(self, outputs: Outputs, batch: Batch):
        ratio = (outputs.log_probs - batch["old_log_probs"]).exp()
        return {"loss": batch.token_mean(-ratio * batch["advantages"])}


@register("loss", "cispo")
@dataclass
class CISPO:
    """A loss for GRPO. The release had no public base class, so this has every attribute that GRPO read."""

    family: ClassVar = "group"
    uses_reference: ClassVar = False
    resample: ClassVar = 0
    scale_by_std: ClassVar = True
    mask_truncated: ClassVar = False
    ratio: ClassVar = "token"

    high: Positive = 1.2

    def __call__(self, outputs: Outputs, batch: Batch):
        weight = (outputs.log_probs - batch["old_log_probs"]).exp().clamp(max=self.high).detach()
        return {"loss": batch.token_mean(-weight * batch.spread(batch["advantages"]) * outputs.log_probs)}


@register("buffer", "halves")
@dataclass
class Halves(Buffer):
    def add(self, rollout: Batch) -> None:
        self.rollout = rollout

    def batches(self):
        order = stream(*self.rollout.key, "halves").permutation(len(self.rollout)).tolist()
        yield self.rollout.select(order[::2])
        yield self.rollout.select(order[1::2])

    def updates(self, rows: int) -> int:
        return 2


@register("reward", "judge")
@dataclass
class Judge(alignlib.Reward):
    """A reward with state, which reads all that its context offers."""

    letter: str = "a"

    def __post_init__(self):
        self.seen = 0

    def prepare(self, run: RewardContext, columns) -> None:
        self.bonus = len(columns) / 10 + max(len(record.prompt) for record in run.some_records()) / 100

    def __call__(self, run: RewardContext, rows, responses):
        self.seen += len(rows)
        run.log(seen=self.seen, progress=run.steps_done / run.total_steps, ranks=run.ranks.size)
        run.log(vocabulary=len(run.template.tokenizer), references=len(run.references(rows[0].record)))
        return [
            self.bonus + response.count(self.letter) + len(set(response)) / run.max_new_tokens * self.seen / 10
            for response in responses
        ]

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@register("optimizer", "rmsprop")
@dataclass
class RMSprop(OptimizerSettings):
    elementwise: ClassVar = True

    alpha: BelowOne = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr > 1:
            raise alignlib.UserError("optimizer.lr is too high for RMSprop.")

    def build(self, groups):
        return torch.optim.RMSprop(groups, alpha=self.alpha, eps=1e-5)
