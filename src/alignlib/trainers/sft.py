"""Supervised fine-tuning on replies, and language modelling on plain text."""

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.registry import register
from alignlib.data.settings import Kind
from alignlib.losses.language import cross_entropy, perplexity
from alignlib.trainers.base import Trainer, TrainerContext


@register("trainer", "sft")
@dataclass
class SFT(Trainer):
    """Minimises the cross-entropy of the data's replies. Prompts are read, but not trained on."""

    sections: ClassVar = {"optimizer": {"lr": 2e-5}}
    takes: ClassVar[Kind] = "replies"
    stage: ClassVar = "sft"
    encoder_decoders: ClassVar = True
    balances_experts: ClassVar = True
    step_names: ClassVar = ("perplexity",)
    evaluation_names: ClassVar = ("loss", "perplexity")

    def step(self, run: TrainerContext, batch: Batch) -> None:
        statistics = run.update(batch, policy=cross_entropy)
        balancing = run.policy.router_loss_coef * statistics.get("router_loss", 0)
        run.log(perplexity=perplexity(statistics["loss"] - balancing))

    def evaluate(self, run: TrainerContext, batch: Batch) -> None:
        loss = run.policy.measure(batch, cross_entropy)["loss"]
        run.log(loss=loss, perplexity=perplexity(loss))


@register("trainer", "lm")
@dataclass
class LanguageModelling(SFT):
    """SFT on blocks of plain text, which have no prompt."""

    takes: ClassVar = "text"
    encoder_decoders: ClassVar = False
