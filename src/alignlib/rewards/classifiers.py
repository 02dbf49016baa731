"""Rewards from a transformers sequence classifier."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from alignlib.core.batch import Record, Row
from alignlib.core.errors import UserError, suggest
from alignlib.core.registry import register
from alignlib.data.encoder import Encoder
from alignlib.data.files import Malformed
from alignlib.data.messages import said
from alignlib.data.template import Template
from alignlib.models.settings import FrozenModelSettings
from alignlib.rewards.base import Reward, RewardContext

if TYPE_CHECKING:
    from alignlib.models.source import ModelSource

logger = logging.getLogger(__name__)


class ClassifierReward(Reward):
    """Reads prompt and response through the classifier's own template and tokenizer."""

    label: str | None
    template = "plain"
    append_eos = False

    def source(self, run: RewardContext) -> ModelSource:
        raise NotImplementedError

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        source = self._source = self.source(run)
        if self.template == "chat" and not source.tokenizer.chat_template:
            raise UserError(f"reward.template=chat, but {source.path} has no chat template. Set reward.template=plain.")
        chats = self.template != "plain" and source.tokenizer.chat_template
        self._template = Template(source.tokenizer, run.template.formatted, key="reward.template") if chats else None
        self._encoder = Encoder(source.tokenizer)
        if not source.labels:
            raise UserError(
                f"{source.key}.path: {source.path} is not a sequence classifier, so it has no score to give."
            )
        if self.append_eos and source.tokenizer.eos_token_id is None:
            raise UserError(f"reward.append_eos: the tokenizer of {source.path} has no EOS token. Set it to false.")
        labels = {name.lower(): int(index) for index, name in source.config.id2label.items()}
        if source.labels == 1 and self.label is not None:
            raise UserError(f"reward.label: {source.path} has one output, which is the score. Set reward.label=null.")
        if source.labels > 1 and (self.label or "").lower() not in labels:
            raise UserError(
                f"reward.label must name the label of {source.path} to reward. {suggest(self.label, labels)}"
            )
        self._label_index = labels.get((self.label or "").lower())
        self._classify = run.classifier(source)

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> list[float]:
        texts = [self._tokens(run.template, row.record, text) for row, text in zip(rows, responses, strict=True)]
        logits = self._classify([self._fitted(ids) for ids in texts])
        return (logits[:, 0] if self._label_index is None else logits.softmax(-1)[:, self._label_index]).tolist()

    def _tokens(self, policy: Template, record: Record, response: str) -> list[int]:
        encoder = self._encoder
        if not self._template:
            text = encoder.quoted(record.prompt, policy.formatted) + encoder.quoted(response)
            return encoder.opened(encoder.encode(text)) + encoder.closing
        try:
            return self._template.whole(record, [said("assistant", response.removeprefix(policy.lead))])
        except Malformed as error:
            raise UserError(f"reward.template, for {record.origin}: {error}") from error

    def _fitted(self, ids: list[int]) -> list[int]:
        tokenizer, context = self._source.tokenizer, self._source.context
        if self.append_eos and ids[-1:] != [tokenizer.eos_token_id]:
            ids = [*ids, tokenizer.eos_token_id]
        if len(ids) <= context:
            return ids
        logger.warning(
            f"Some texts are longer than the {context} tokens that {self._source.path} reads, and are scored by "
            "their end. Lower data.max_prompt_length or sampling.max_new_tokens to avoid it."
        )
        opening = ids[:1] if ids[0] in tokenizer.all_special_ids else []
        return opening + ids[len(opening) - int(context) :]


@register("reward", "model")
@dataclass
class ModelReward(ClassifierReward):
    """The output of `reward_model`, or the probability of one of its labels."""

    roles: ClassVar[tuple[str, ...]] = ("reward_model",)

    label: str | None = None
    template: Literal["auto", "plain", "chat"] = "auto"
    append_eos: bool = False  # for a model that was trained to score at an EOS which its tokenizer does not add

    def source(self, run: RewardContext) -> ModelSource:
        return run.source("reward_model")


@register("reward", "sentiment")
@dataclass
class SentimentReward(ClassifierReward):
    """The probability that the text is positive."""

    path: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    label: str = "positive"

    def source(self, run: RewardContext) -> ModelSource:
        return _whole_model(self.key, self.path)


@register("reward", "classifier")
@dataclass(kw_only=True)
class OtherClassifier(ModelReward):
    """The same for a model that is no role, so that a mix can have several."""

    roles: ClassVar = ()

    path: str

    def source(self, run: RewardContext) -> ModelSource:
        return _whole_model(self.key, self.path)


def _whole_model(key: str, path: str) -> ModelSource:
    from alignlib.models.source import ModelSource

    return ModelSource(key, FrozenModelSettings(path, tensor_parallel=1))  # it may be one that cannot be split
