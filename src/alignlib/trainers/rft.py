"""Rejection-sampling fine-tuning (Yuan et al., 2023; Dong et al., 2023): sample several, and train on the best."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Count
from alignlib.core.errors import Problem
from alignlib.core.registry import register
from alignlib.losses.advantages import ranked_by_group
from alignlib.losses.language import cross_entropy
from alignlib.trainers.base import OnPolicyTrainer, TrainerContext


@register("trainer", "rft")
@dataclass
class RFT(OnPolicyTrainer):
    """Minimises the cross-entropy of each prompt's best responses."""

    sections: ClassVar = {
        "buffer": {"name": "on-policy"},
        "reward": {"name": "sentiment"},
        "sampling": {},
        "pretrain": {},
        "optimizer": {"lr": 1e-5},
    }
    step_names: ClassVar = ("kept_rows", "kept_reward")

    group_size: Count = 8  # responses to each prompt
    keep: Count = 1  # the most of them that are trained on
    min_score: float | None = None  # none below this is; by default, none of a group's lowest score

    @property
    def responses_per_prompt(self) -> int:
        return self.group_size

    @property
    def rows_per_prompt(self) -> int:
        return min(self.keep, self.group_size)

    def contradiction(self, config: Mapping[str, Any]) -> Problem | None:
        if self.min_score is None and self.keep >= self.group_size:
            return Problem(
                "algorithm.keep", "algorithm.keep would reject nothing. Lower it, or set algorithm.min_score."
            )
        return None

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = run.score(run.policy.sample(prompts.repeated(self.group_size)))
        scores, best = rollout["scores"].tolist(), []
        for rows in ranked_by_group(rollout["scores"], rollout["group"]):
            if self.min_score is None:  # so a prompt whose answers are all wrong teaches nothing
                best += [row for row in rows[: self.keep] if scores[row] > scores[rows[-1]]]
            else:
                best += [row for row in rows[: self.keep] if rollout["scores"][row] >= self.min_score]
        kept = rollout.select(best)
        run.log(kept_rows=len(kept))
        if kept:
            run.log(kept_reward=kept["scores"].mean())
        return kept

    def learn(self, run: TrainerContext) -> None:
        for batch in run.buffer.batches():
            run.update(batch, policy=cross_entropy)

    def evaluate(self, run: TrainerContext, prompts: Batch) -> None:
        run.score(run.policy.sample(prompts))
