"""Rewards from a transformers sequence classifier."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from alignlib.core.batch import Row
from alignlib.core.errors import Problem, suggest
from alignlib.core.lazy import numpy
from alignlib.core.registry import register
from alignlib.data.encoder import Encoder
from alignlib.data.files import Malformed
from alignlib.data.messages import as_text, said, shown_turns
from alignlib.data.template import Template
from alignlib.distributed.arrays import gather_rows, own_rows, split_rows
from alignlib.models.settings import FrozenModelSettings
from alignlib.rewards.base import Reward, RewardContext

if TYPE_CHECKING:
    from alignlib.models.source import ModelSource

logger = logging.getLogger(__name__)


class ClassifierReward(Reward):
    """The base class of rewards that score with a classifier. A subclass says in `source` which model that is.

    The classifier reads the prompt and the response through its own template and tokenizer. With one output, that
    output is the score. With several, the score is the probability of `label`.
    """

    label: str | None
    template = "plain"
    append_eos = False

    def source(self, run: RewardContext) -> ModelSource:
        """The classifier's path, config and tokenizer."""
        raise NotImplementedError

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        source = self._source = self.source(run)
        self._template = self._chat_template(source, run.template)
        self._encoder = Encoder(source.tokenizer)
        if not source.labels:
            key = f"{source.key}.path"
            raise Problem(key, f"{key}: {source.path} is not a sequence classifier, so it has no score to give.")
        if self.append_eos and source.tokenizer.eos_token_id is None:
            key = f"{self.key}.append_eos"
            raise Problem(key, f"{key}: the tokenizer of {source.path} has no EOS token. Set it to false.")
        self._label_index = self._find_label(source)
        self._classify = run.classifier(source)

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> list[float]:
        inputs = self._inputs(run, rows, responses)
        has_images = any(row.images for row in rows)
        if has_images and self._source.takes_images and self._template:
            logits = self._classify(inputs, [row.images for row in rows])  # [rows, labels]
        else:
            if has_images:
                logger.warning(f"{self._source.path} scores the text alone: it takes no images, or has no template.")
            logits = self._classify(inputs)
        if self._label_index is None:
            return logits[:, 0].tolist()
        return logits.softmax(-1)[:, self._label_index].tolist()

    def _inputs(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> list[numpy.ndarray]:
        """Every row in the classifier's tokens. Each rank tokenises its share, and all learn of any error or cut."""
        mine: dict[int, list[int]] = {}
        outcomes: dict[int, int | Problem] = {}  # the length before any cut
        for index in own_rows(run.ranks, len(rows)):
            try:
                ids = self._ended(self._tokens(run.template, rows[index], responses[index]))
                mine[index], outcomes[index] = self._fitted(ids), len(ids)
            except Problem as problem:
                outcomes[index] = problem
        lengths, context = [], self._source.context
        for outcome in (merged := run.ranks.merge(outcomes)):
            if isinstance(outcome, Problem):
                raise outcome
            lengths.append(int(min(outcome, context)))
        if lengths != merged:
            logger.warning(
                f"Some texts are longer than the {context} tokens that {self._source.path} reads, and are scored by "
                "their end. Lower data.max_prompt_length or sampling.max_new_tokens to avoid it."
            )
        return split_rows(gather_rows(run.ranks, mine, lengths, numpy.int32), lengths)

    def _chat_template(self, source: ModelSource, policy: Template) -> Template | None:
        """The classifier's chat template, or None if it reads plain text."""
        key = f"{self.key}.template"
        if self.template == "chat" and not source.tokenizer.chat_template:
            raise Problem(key, f"{key}=chat, but {source.path} has no chat template. Set {key}=plain.")
        if self.template == "plain" or not source.tokenizer.chat_template:
            return None
        processor = (lambda: source.image_processor) if source.takes_images else None
        return Template(source.tokenizer, policy.formatted, key=key, image_processor=processor)

    def _find_label(self, source: ModelSource) -> int | None:
        """The index of the label to reward, or None for a classifier with one output."""
        key = f"{self.key}.label"
        if source.labels == 1:
            if self.label is not None:
                raise Problem(key, f"{key}: {source.path} has one output, which is the score. Set {key}=null.")
            return None
        labels = {name.lower(): int(index) for index, name in source.config.id2label.items()}
        label = (self.label or "").lower()
        if label not in labels:
            raise Problem(key, f"{key} must name the label of {source.path} to reward. {suggest(self.label, labels)}")
        return labels[label]

    def _tokens(self, policy: Template, row: Row, response: str) -> list[int]:
        """The prompt and the response, or all of an episode, in the classifier's own tokens."""
        encoder, record = self._encoder, row.record
        reply = [said("assistant", policy.reply_content(record, response))]
        if episode := row.episode:
            record = replace(record, prompt=as_text(episode.opening), messages=episode.opening, tools=episode.tools)
            reply, response = episode.turns, "\n" + shown_turns(episode.turns)
        if not self._template:
            text = encoder.quoted(record.prompt, policy.formatted) + encoder.quoted(response)
            return encoder.opened(encoder.encode(text)) + encoder.closing
        try:
            return self._template.whole(record, reply)
        except Malformed as error:
            key = f"{self.key}.template"
            raise Problem(key, f"{key}, for {record.origin}: {error}") from error

    def _ended(self, ids: list[int]) -> list[int]:
        """Appends EOS if asked to."""
        eos = self._source.tokenizer.eos_token_id
        return [*ids, eos] if self.append_eos and ids[-1:] != [eos] else ids

    def _fitted(self, ids: list[int]) -> list[int]:
        """Cuts the start off a text that is longer than the classifier's context."""
        tokenizer, context = self._source.tokenizer, self._source.context
        if len(ids) <= context:
            return ids
        if self._source.takes_images and self._source.config.image_token_id in ids[: 1 - int(context)]:
            key = f"{self._source.key}.path"
            raise Problem(key, f"{key}: a row is longer than its {context} tokens, and images are never cut.")
        opening = ids[:1] if ids[0] in tokenizer.all_special_ids else []  # BOS or CLS stays
        return opening + ids[len(opening) - int(context) :]


@register("reward", "model")
@dataclass
class ModelReward(ClassifierReward):
    """Scores with the classifier of the `reward_model` section, which can also initialise the critic."""

    roles: ClassVar[tuple[str, ...]] = ("reward_model",)

    label: str | None = None
    template: Literal["auto", "plain", "chat"] = "auto"
    append_eos: bool = False  # for a model that was trained to score at an EOS which its tokenizer does not add

    def source(self, run: RewardContext) -> ModelSource:
        return run.source("reward_model")


@register("reward", "sentiment")
@dataclass
class SentimentReward(ClassifierReward):
    """The probability, by a sentiment classifier, that the prompt and the response together are positive."""

    path: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    label: str = "positive"

    def source(self, run: RewardContext) -> ModelSource:
        return _whole_model(self.key, self.path)


@register("reward", "classifier")
@dataclass(kw_only=True)
class OtherClassifier(ModelReward):
    """Scores with the classifier at `path`. It needs no section of its own, so a mix can hold several."""

    roles: ClassVar = ()

    path: str

    def source(self, run: RewardContext) -> ModelSource:
        return _whole_model(self.key, self.path)


def _whole_model(key: str, path: str) -> ModelSource:
    """A frozen model that is never split by tensor parallelism, which its architecture may not support."""
    from alignlib.models.source import ModelSource

    return ModelSource(key, FrozenModelSettings(path, tensor_parallel=1))
