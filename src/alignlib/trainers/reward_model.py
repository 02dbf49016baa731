"""A reward model: a linear head on a text's last token, trained to rank pairs (Stiennon et al., 2020)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch
from alignlib.core.registry import register
from alignlib.losses.base import check_interface
from alignlib.losses.ranking import RankingLoss
from alignlib.trainers.base import Trainer, TrainerContext


@register("trainer", "reward-model")
@dataclass
class RewardModelling(Trainer):
    """Makes one update on each batch of pairs, by any `RankingLoss`. Here `run.policy` is the reward model."""

    sections: ClassVar = {"loss": {"name": "bradley-terry"}, "optimizer": {"lr": 5e-5}}
    takes: ClassVar = "whole pairs"
    stage: ClassVar = "reward"
    loss_family: ClassVar = "ranking"
    evaluates_loss: ClassVar = True

    def check_loss(self, loss: Any) -> None:
        check_interface(loss, RankingLoss, writes="per_pair")

    def step(self, run: TrainerContext, pairs: Batch) -> None:
        run.update(pairs, policy=run.loss)

    def evaluate(self, run: TrainerContext, pairs: Batch) -> None:
        run.log(**run.policy.measure(pairs, run.loss))
