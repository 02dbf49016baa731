"""Sequence-level distillation (Kim and Rush, 2016): SFT on the teacher's responses."""

from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.registry import register
from alignlib.losses.language import cross_entropy
from alignlib.trainers.base import Distiller, TrainerContext


@register("trainer", "seqkd")
@dataclass
class SeqKD(Distiller):
    """Trains on responses that the teacher wrote before training. The two tokenizers may differ."""

    sections: ClassVar = Distiller.sections | {"sampling": {"max_new_tokens": 64}, "pretrain": {}}
    responders: ClassVar = ("teacher",)
    reads_teacher_logits: ClassVar = False
    evaluation_names: ClassVar = ("loss", "perplexity")

    def step(self, run: TrainerContext, prompts: Batch) -> None:
        run.update(run.with_responses(prompts), policy=cross_entropy)

    def evaluate(self, run: TrainerContext, batch: Batch) -> None:
        self.evaluate_replies(run, cross_entropy)
