"""The base class of metrics, and the evaluation that a metric is called with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from alignlib.core.batch import Batch, Row
from alignlib.data.examples import as_batch
from alignlib.data.limits import Limits
from alignlib.data.settings import Kind
from alignlib.data.views import Views
from alignlib.evaluation.samples import sample_line
from alignlib.evaluation.settings import EvalSettings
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

    result_names: ClassVar[tuple[str, ...]] = ()
    """The numbers that a built-in metric may return, against which `sweep.metric` is checked. A plugin needs none."""

    def __call__(self, evaluation: Evaluation) -> dict[str, Any]:
        """Returns numbers, or lists of numbers, by name. Training logs each as `eval/NAME`.

        Every rank calls this, and must make the same calls to the models in the same order. A name that ends in `_std`
        or `_sem` is shown as the spread of the metric before it. The words of a name decide whether lower is better.
        """
        raise NotImplementedError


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
        settings = self.settings.sampling
        return replace(settings, max_length=int(min(settings.max_length, self.context)))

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
        key = (role, seed, repr(settings))
        if key not in self._sampled:
            self._sampled[key] = self.roles[role].sample(replace(self.prompts, key=(seed, "metrics")), settings)
        return self._sampled[key]

    @cached_property
    def rollouts(self) -> dict[int, Batch]:
        """The policy's samples for each of `eval.seeds`. Greedy and beam search are not random, and use the first."""
        seeds = self.settings.seeds[:1] if self.decoding.searches else self.settings.seeds
        return {seed: self.sample(seed) for seed in seeds}

    @cached_property
    def responses(self) -> dict[int, list[str]]:
        """The texts of `rollouts`: for each seed, one for each of `prompts`. The ranks share the decoding."""
        ranks, decode = self.policy.ranks, self.views.builder.template.response_text
        return {seed: ResponseTexts(ranks, rollout.rows, decode).gathered() for seed, rollout in self.rollouts.items()}

    @cached_property
    def references(self) -> list[list[str]]:
        """For each of `prompts`, the replies that the data gives as correct. A row may have none."""
        return [list(row.record.references) for row in self.prompts.rows]

    def samples(self) -> list[dict[str, Any]]:
        """The lines for `eval_samples.jsonl`. There are none unless a metric has read `responses`."""
        if "responses" not in vars(self):  # reading the property would sample them
            return []
        return [
            sample_line(self.views.builder.template, row, text) | {"seed": seed}
            for seed, texts in self.responses.items()
            for row, text in zip(self.prompts.rows, texts, strict=True)
        ]
