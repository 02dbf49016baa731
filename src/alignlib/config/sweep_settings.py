"""The `sweep` section. It describes a sweep as a whole, so it is not part of any run's config."""

from dataclasses import dataclass
from typing import Literal

from alignlib.core.bounds import Count


@dataclass
class SweepSettings:
    """How a sweep ranks its jobs, and how many it runs at once."""

    metric: str | None = None  # what a job returns to Hydra, and what the table is sorted by
    best_is: Literal["highest", "lowest"] | None = None  # by default what the metric's name suggests
    jobs: Count | None = None  # the most at once; by default as many as the GPUs allow, or 1 on a CPU
