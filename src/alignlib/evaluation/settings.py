"""The settings of the `eval` section."""

from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from alignlib.core.bounds import Count, Natural, Period
from alignlib.core.errors import Problem
from alignlib.models.settings import DecodingSettings

ALL_METRICS = "all"  # in place of names: every metric that the rows and the roles allow

FREE_NEW_TOKENS = 2048


def _as_list(value: Any) -> Any:
    """Lets one number, or a text with commas, stand for a list."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int) else value


_AsList = BeforeValidator(_as_list)


@dataclass
class JudgedLimits:
    """The keys of `eval.judged`: how an answer that is judged right or wrong is sampled, where that differs."""

    max_new_tokens: Count | None = None  # by default one that you set in `eval.sampling`, or else 2048
    max_length: Count | None = None  # the same, or else the models' context
    no_repeat_ngram: Natural | None = None  # the same, or else 0


# The defaults of `eval.sampling`, which are right for Rouge-L. A ban would spoil an answer, and a low limit cut it off.
MINILLM_LIMITS = {each.name: getattr(DecodingSettings(), each.name) for each in fields(JudgedLimits)}


def within(settings: DecodingSettings, context: float) -> DecodingSettings:
    return replace(settings, max_length=int(min(settings.max_length, context)))


@dataclass
class EvalSettings:
    """When the held-out rows are evaluated, with which metrics, and how responses are sampled for them."""

    every: Period | None = None  # in steps; held-out rows are always scored at the start and the end
    metrics: Annotated[list[str], _AsList] = field(default_factory=list)  # besides the algorithm's own
    seeds: Annotated[list[Natural], Field(min_length=1)] = field(default_factory=lambda: [10, 20, 30, 40, 50])
    # The defaults are MiniLLM's protocol.
    sampling: DecodingSettings = field(default_factory=DecodingSettings)
    judged: JudgedLimits = field(default_factory=JudgedLimits)
    exposure_length: Count = 16  # the tokens of a response over which `exposure-bias` sums the error
    exposure_samples: Count = 3  # the responses to each prompt that `exposure-bias` samples
    k: Annotated[list[Count], _AsList, Field(min_length=1)] = field(default_factory=lambda: [1])  # the tries of pass@k
    samples: Count | None = None  # responses to a prompt in `pass-at-k` and `majority`; by default one a seed, or k
    pass_score: float = 1.0  # the least reward with which a response passes
    tasks: Annotated[list[str], _AsList] = field(default_factory=list)  # of `lm-eval`: names, or YAML files
    task_shots: Natural | None = None  # the examples before each question; by default the task's own
    task_limit: Count | None = None  # the most rows of each task

    def __post_init__(self) -> None:
        if self.samples and self.samples < max(self.k):
            raise Problem(
                "eval.samples", f"pass@{max(self.k)} needs at least as many eval.samples. Raise it.", also=["eval.k"]
            )

    def free_sampling(self, trained_tokens: int = 0) -> DecodingSettings:
        """`sampling` without MiniLLM's limits, for a run that samples so many new tokens in training."""
        free = {"max_new_tokens": max(FREE_NEW_TOKENS, trained_tokens), "max_length": 2**31, "no_repeat_ngram": 0}
        changes: dict[str, Any] = {
            name: free[name] for name, usual in MINILLM_LIMITS.items() if getattr(self.sampling, name) == usual
        }
        changes |= {name: value for name, value in vars(self.judged).items() if value is not None}
        return replace(self.sampling, **changes)

    @property
    def tries(self) -> list[int]:
        """The seed of each sample of `pass-at-k` and `majority`: `seeds`, and then the numbers after them."""
        seeds = list(dict.fromkeys(self.seeds))
        count = self.samples or max(len(seeds), *self.k)
        return [*seeds, *range(max(seeds) + 1, max(seeds) + 1 + count)][:count]
