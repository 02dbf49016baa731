"""The settings of the `eval` section."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from alignlib.core.bounds import Count, Natural, Period
from alignlib.core.errors import Problem
from alignlib.models.settings import DecodingSettings

ALL_METRICS = "all"  # in place of names: every metric that the rows and the roles allow

_CommaSeparated = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


FREE_NEW_TOKENS = 2048
_AsList = BeforeValidator(
    lambda value: value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
)


@dataclass
class EvalSampling(DecodingSettings):
    """The keys of `eval.sampling`. Three are null by default, and then depend on the metric."""

    max_new_tokens: Count | None = None  # type: ignore[assignment]
    max_length: Count | None = None  # type: ignore[assignment]  # of prompt and response together
    no_repeat_ngram: Natural | None = None  # type: ignore[assignment]  # 0 is off

    def as_minillm(self) -> DecodingSettings:
        """MiniLLM's protocol, under which Rouge-L is comparable with its paper: 512 tokens, and no 6-gram twice."""
        return DecodingSettings(**{name: value for name, value in vars(self).items() if value is not None})

    def free(self, trained_tokens: int = 0) -> DecodingSettings:
        """For an answer that is judged right or wrong, which a ban would spoil and a low limit cut off."""
        usual: dict[str, Any] = {
            "max_new_tokens": max(FREE_NEW_TOKENS, trained_tokens),
            "max_length": 2**31,
            "no_repeat_ngram": 0,
        }
        return replace(
            self.as_minillm(), **{name: value for name, value in usual.items() if getattr(self, name) is None}
        )


def within(settings: DecodingSettings, context: float) -> DecodingSettings:
    return replace(settings, max_length=int(min(settings.max_length, context)))


@dataclass
class EvalSettings:
    """When the held-out rows are evaluated, with which metrics, and how responses are sampled for them."""

    every: Period | None = None  # in steps; held-out rows are always scored at the start and the end
    metrics: Annotated[list[str], _CommaSeparated] = field(default_factory=list)  # besides the algorithm's own
    seeds: Annotated[list[Natural], Field(min_length=1)] = field(default_factory=lambda: [10, 20, 30, 40, 50])
    sampling: EvalSampling = field(default_factory=EvalSampling)
    exposure_length: Count = 16  # the tokens of a response over which `exposure-bias` sums the error
    exposure_samples: Count = 3  # the responses to each prompt that `exposure-bias` samples
    k: Annotated[list[Count], _AsList, Field(min_length=1)] = field(default_factory=lambda: [1])  # the tries of pass@k
    samples: Count | None = (
        None  # to each prompt, for `pass-at-k` and `majority`; by default one a seed, and at least k
    )
    pass_score: float = 1.0  # the least reward with which a response passes
    tasks: Annotated[list[str], _CommaSeparated] = field(default_factory=list)  # of `lm-eval`: names, or YAML files
    task_shots: Natural | None = None  # the examples before each question; by default the task's own
    task_limit: Count | None = None  # the most rows of each task

    def __post_init__(self) -> None:
        if self.samples and self.samples < max(self.k):
            raise Problem(
                "eval.samples", f"pass@{max(self.k)} needs at least as many eval.samples. Raise it.", also=["eval.k"]
            )

    @property
    def tries(self) -> list[int]:
        """The seed of each sample of `pass-at-k` and `majority`: `seeds`, and then the numbers after them."""
        seeds = list(dict.fromkeys(self.seeds))
        count = self.samples or max(len(seeds), *self.k)
        return [*seeds, *range(max(seeds) + 1, max(seeds) + 1 + count)][:count]
