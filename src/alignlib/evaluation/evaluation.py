"""The base class of metrics, and the evaluation that a metric is called with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, ClassVar

from alignlib.core.batch import Batch, Row
from alignlib.core.hashing import hash_of
from alignlib.data.examples import as_batch
from alignlib.data.limits import Limits
from alignlib.data.settings import Kind
from alignlib.data.views import Views
from alignlib.evaluation.samples import sample_line
from alignlib.evaluation.settings import EvalSettings, within
from alignlib.evaluation.situation import Situation
from alignlib.models.settings import DecodingSettings
from alignlib.rewards.texts import ResponseTexts

if TYPE_CHECKING:
    from alignlib.engines.role import Role


class Metric:
    """The base class of metrics, which measure the policy on the held-out rows.

    Subclass it as a dataclass, register it with `@alignlib.register("metric", NAME)`, and write `__call__`. Users
    choose it with `eval.metrics=[NAME]`. The run builds it with no arguments, so every field needs a default.
    """

    takes: ClassVar[Kind] = "prompts"
    """What the held-out rows must have: `prompts`, `replies` or `pairs`. Without them the metric is refused."""

    sections: ClassVar[tuple[str, ...]] = ()
    """The config sections that the metric needs, from `teacher`, `reference` and `reward`.

    The run adds them where the algorithm has no use for them.
    """

    samples_freely: ClassVar[bool] = False
    """Whether its responses are sampled with no n-gram ban and a long limit, and not by MiniLLM's protocol."""

    on_request: ClassVar[bool] = False
    """Whether `eval.metrics=[all]` leaves it out."""

    has_own_rows: ClassVar[bool] = False
    """Whether it needs no held-out rows."""

    result_names: ClassVar[tuple[str, ...]] = ()
    """The numbers that a built-in metric may return, against which `sweep.metric` is checked. A plugin needs none."""

    def __call__(self, evaluation: Evaluation) -> dict[str, Any]:
        """Returns numbers, or lists of numbers, by name. Training logs each as `eval/NAME`.

        Every rank calls this, and must make the same calls to the models in the same order. A name that ends in `_std`
        or `_sem` is shown as the spread of the metric before it. The words of a name decide whether lower is better.
        """
        raise NotImplementedError

    def objection(self, run: Situation) -> str | None:
        """Why the run cannot measure this, as words that follow the metric's name, or None if it can."""
        if run.has_plain_text:
            return "needs prompts, and these rows are plain text. Remove it"
        if not run.generates:
            return "needs a model that writes text, and this one is a reward model. Remove it"
        for section in self.sections:
            if section not in run.sections:
                return f"needs {section}"
        if "teacher" in self.sections and not run.has_teacher_logits:
            return "needs a loaded teacher with the student's tokens. Use sampled-kl"
        if not run.views.offers(self.takes):
            return f"needs {self.takes} in the held-out rows, which have none"
        return None


def is_in_all(kind: type) -> bool:
    """Whether `eval.metrics=[all]` takes a metric, where it can be measured."""
    return not getattr(kind, "on_request", False)


@dataclass
class Evaluation:
    """The held-out rows and the models, as a metric gets them.

    The run makes one for each evaluation, and passes it to every metric. Responses are sampled when a metric first asks
    for them, and then shared. Sampling has its own random streams, so it never changes training.
    """

    settings: EvalSettings
    """The `eval` section of the config."""

    views: Views
    """The held-out rows, from which `batch` and `prompts` are built."""

    roles: dict[str, Role]
    """The loaded models by name: `policy`, and `teacher` and `reference` where the run has them."""

    context: float
    """The shortest context among those models, in tokens. It is infinite if none has a limit."""

    score: Callable[[Sequence[Row], Sequence[str]], Sequence[float | None]]
    """Scores rows and their responses' texts with the run's reward. It needs `reward` in `Metric.sections`."""

    _sampled: dict[tuple[Any, ...], Batch] = field(default_factory=dict)

    grade: Callable[[Batch], Batch] | None = None
    """`TrainerContext.with_teacher`. It needs `teacher` in `Metric.sections`."""

    protocol: DecodingSettings | None = None
    """How responses are sampled, before the context limits them. By default it is MiniLLM's protocol."""

    by_prompt: dict[str, dict[str, float]] = field(default_factory=dict)
    """What `note` has been given, by which `alignlib eval A B` compares two models."""

    used: list[DecodingSettings] = field(default_factory=list)
    """The settings of each sample that has been asked for, so that a result can say how it was sampled."""

    _texts: dict[int, list[str]] = field(default_factory=dict, init=False)
    _scores: dict[int, Sequence[float | None]] = field(default_factory=dict, init=False)

    @property
    def policy(self) -> Role:
        """The model that is being evaluated."""
        return self.roles["policy"]

    def batch(self, kind: Kind) -> Batch:
        """The held-out rows as `replies`, `pairs` or another kind, whichever kind the algorithm trains on.

        Rows of plain text count as replies.
        """
        if kind == "replies" and self.views.builder.kind == "text":
            kind = "text"
        return as_batch(self.views.of_kind(kind))

    @cached_property
    def decoding(self) -> DecodingSettings:
        """The settings of `eval.sampling`, with `max_length` lowered to fit the models' context."""
        return within(self.protocol or self.settings.sampling, self.context)

    @cached_property
    def prompts(self) -> Batch:
        """The held-out prompts that leave room for a response."""
        limit = min(self.views.builder.limits.prompt, self.context)
        if not self.views.builder.template.encoder_decoder:
            limit = min(limit, self.decoding.max_length - 1)
        return as_batch(self.views.of_kind("prompts", Limits(prompt=limit)))

    def sample(self, seed: int, role: str = "policy", pure: bool = False, most: int | None = None) -> Batch:
        """One response from `role` to each of `prompts`. The same arguments give the same batch, sampled once.

        With `pure`, it draws from the model's own distribution, at temperature 1 and with no bans or penalties, as an
        estimate of a divergence needs. `most` then limits the new tokens.
        """
        settings = self.decoding
        if pure:
            settings = DecodingSettings(
                most or settings.max_new_tokens, max_length=settings.max_length, no_repeat_ngram=0
            )
        self.used.append(settings)
        key = (role, seed, repr(settings))
        if key not in self._sampled:
            self._sampled[key] = self.roles[role].sample(replace(self.prompts, key=(seed, "metrics")), settings)
        return self._sampled[key]

    @property
    def rollouts(self) -> dict[int, Batch]:
        """The policy's samples for each of `eval.seeds`. Greedy and beam search are not random, and use the first."""
        seeds = self.settings.seeds[:1] if self.decoding.searches else self.settings.seeds
        return {seed: self.sample(seed) for seed in seeds}

    @property
    def responses(self) -> dict[int, list[str]]:
        """The texts of `rollouts`: for each seed, one for each of `prompts`."""
        return {seed: self.texts(seed) for seed in self.rollouts}

    def texts(self, seed: int) -> list[str]:
        """The texts of `sample(seed)`. The ranks share the decoding."""
        rows = self.sample(seed).rows
        if seed not in self._texts:
            texts = ResponseTexts(self.policy.ranks, rows, self.views.builder.template.response_text)
            self._texts[seed] = texts.gathered()
        return self._texts[seed]

    def scores(self, seed: int) -> Sequence[float | None]:
        """The reward's scores of `sample(seed)`, found once."""
        texts = self.texts(seed)
        if seed not in self._scores:
            self._scores[seed] = self.score(self.sample(seed).rows, texts)
        return self._scores[seed]

    def note(self, name: str, values: Sequence[float | None], rows: Sequence[Row] | None = None) -> None:
        """Records a value, or None, for each of `prompts` or of other `rows`. Those of one row of data are averaged."""
        found: dict[str, list[float]] = {}
        for row, value in zip(self.prompts.rows if rows is None else rows, values, strict=True):
            if value is not None:
                found.setdefault(f"{hash_of([row.record.origin, row.record.prompt]):016x}", []).append(value)
        self.by_prompt[name] = {prompt: fmean(own) for prompt, own in found.items()}

    def mean_over_prompts(self, name: str, values: Sequence[float | None]) -> dict[str, float]:
        """Notes the values, and returns their mean as `name`, with its standard error as `name_sem`."""
        self.note(name, values)
        present = [value for value in values if value is not None]
        error = {f"{name}_sem": stdev(present) / math.sqrt(len(present))} if len(present) > 1 else {}
        return {name: fmean(present), **error} if present else {}

    @cached_property
    def references(self) -> list[list[str]]:
        """For each of `prompts`, the replies that the data gives as correct. A row may have none."""
        return [list(row.record.references) for row in self.prompts.rows]

    def samples(self) -> list[dict[str, Any]]:
        """The lines for `eval_samples.jsonl`. There are none unless a metric has read some texts."""
        return [
            sample_line(self.views.builder.template, row, text) | {"seed": seed}
            for seed, texts in self._texts.items()
            for row, text in zip(self.prompts.rows, texts, strict=True)
        ]
