"""The settings of the `eval` section."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BeforeValidator, Field

from alignlib.core.bounds import Count, Natural, Period
from alignlib.models.settings import DecodingSettings

ALL_METRICS = "all"  # in place of names: every metric that the rows and the roles allow

_CommaSeparated = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


@dataclass
class EvalSettings:
    """When the held-out rows are evaluated, with which metrics, and how responses are sampled for them."""

    every: Period | None = None  # in steps; held-out rows are always scored at the start and the end
    metrics: Annotated[list[str], _CommaSeparated] = field(default_factory=list)  # besides the algorithm's own
    # The defaults are MiniLLM's protocol.
    seeds: Annotated[list[Natural], Field(min_length=1)] = field(default_factory=lambda: [10, 20, 30, 40, 50])
    sampling: DecodingSettings = field(default_factory=DecodingSettings)
    exposure_length: Count = 16  # the tokens of a response over which `exposure-bias` sums the error
    exposure_samples: Count = 3  # the responses to each prompt that `exposure-bias` samples
