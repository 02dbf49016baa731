"""Online DPO (Guo et al., 2024): DPO on pairs that the policy samples and a reward ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Several
from alignlib.core.errors import Problem
from alignlib.core.registry import register
from alignlib.losses.advantages import ranked_by_group
from alignlib.losses.base import check_interface
from alignlib.losses.preference import PreferenceLoss
from alignlib.trainers.base import OnPolicyTrainer, TrainerContext


@register("trainer", "online-dpo")
@dataclass
class OnlineDPO(OnPolicyTrainer):
    """Of a prompt's responses the best is chosen and the worst rejected. A prompt whose responses tie is left out."""

    sections: ClassVar = {
        "loss": {"name": "sigmoid"},
        "buffer": {"name": "on-policy"},
        "reward": {"name": "sentiment"},
        "reference": {},
        "sampling": {},
        "optimizer": {"lr": 1e-6},
    }
    loss_family: ClassVar = "preference"
    step_names: ClassVar = ("tied_groups",)

    group_size: Several = 2  # responses to each prompt

    @property
    def responses_per_prompt(self) -> int:
        return self.group_size

    @property
    def rows_per_prompt(self) -> int:
        return 2

    def check_loss(self, loss: Any) -> None:
        check_interface(loss, PreferenceLoss, writes="per_pair")

    def contradiction(self, config: Mapping[str, Any]) -> Problem | None:
        if (config["buffer"].get("mini_batch_size") or 0) % 2:
            return Problem("buffer.mini_batch_size", "buffer.mini_batch_size counts the rows of pairs. Make it even.")
        if "environment" in config:
            return Problem("environment", "Two episodes share no prompt to compare them on. Use algorithm=grpo or rft.")
        return None

    def experience(self, run: TrainerContext, prompts: Batch) -> Batch:
        rollout = run.score(run.policy.sample(prompts.repeated(self.group_size)))
        scores, groups = rollout["scores"], ranked_by_group(rollout["scores"], rollout["group"])
        sides = [side for rows in groups if scores[rows[0]] > scores[rows[-1]] for side in (rows[0], rows[-1])]
        run.log(tied_groups=1 - len(sides) / 2 / len(prompts))
        pairs = rollout.select(sides)
        return run.with_reference(pairs) if pairs else pairs

    def learn(self, run: TrainerContext) -> None:
        for pairs in run.buffer.batches():  # which keeps the rows of a prompt together and in order
            run.update(pairs.grouped(2), policy=run.loss)

    def evaluate(self, run: TrainerContext, prompts: Batch) -> None:
        run.score(run.policy.sample(prompts))
