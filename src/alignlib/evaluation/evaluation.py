"""What a metric is given. Whatever several metrics need is computed once."""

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
from alignlib.evaluation.settings import EvalSettings
from alignlib.models.settings import DecodingSettings

if TYPE_CHECKING:
    from alignlib.engines.role import Role


class Metric:
    takes: ClassVar[Kind] = "prompts"  # what the held-out rows must offer
    sections: ClassVar[tuple[str, ...]] = ()  # the config sections that it needs, such as `teacher`

    def __call__(self, evaluation: Evaluation) -> dict[str, Any]:
        raise NotImplementedError


@dataclass
class Evaluation:
    settings: EvalSettings
    views: Views
    roles: dict[str, Role]  # `policy`, and any `teacher` or `reference`
    context: float
    score: Callable[[Sequence[Row], Sequence[str]], Sequence[float | None]]
    _sampled: dict[tuple[Any, ...], Batch] = field(default_factory=dict)

    @property
    def policy(self) -> Role:
        return self.roles["policy"]

    def batch(self, kind: Kind) -> Batch:
        own = self.views.builder.kind
        return as_batch(self.views.of_kind(own if kind == "replies" and own == "text" else kind))

    @cached_property
    def decoding(self) -> DecodingSettings:
        settings = self.settings.sampling
        return replace(settings, max_length=int(min(settings.max_length, self.context)))

    @cached_property
    def prompts(self) -> Batch:
        limit = min(self.views.builder.limits.prompt, self.context)
        if not self.views.builder.template.encoder_decoder:
            limit = min(limit, self.decoding.max_length - 1)
        return as_batch(self.views.of_kind("prompts", Limits(prompt=limit)))

    def sample(self, seed: int, role: str = "policy", pure: bool = False, most: int | None = None) -> Batch:
        """`pure` draws from the model's own distribution, which estimates of a divergence need."""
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
        """By seed. A search draws nothing, so one seed is enough."""
        seeds = self.settings.seeds
        return {seed: self.sample(seed) for seed in (seeds[:1] if self.decoding.searches else seeds)}

    @cached_property
    def responses(self) -> dict[int, list[str]]:
        text = self.views.builder.template.response_text
        return {seed: list(map(text, rollout.rows)) for seed, rollout in self.rollouts.items()}

    @cached_property
    def references(self) -> list[list[str]]:
        return [self.views.references(row.record) for row in self.prompts.rows]

    def samples(self) -> list[dict[str, Any]]:
        """The responses that the metrics have read, if any did."""
        return [
            {"prompt": row.record.prompt, "response": text, "reward": None, "seed": seed}
            for seed, texts in vars(self).get("responses", {}).items()
            for row, text in zip(self.prompts.rows, texts, strict=True)
        ]
