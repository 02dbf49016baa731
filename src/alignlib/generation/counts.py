"""How busy the local sampler was, for a step's metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

NAMES = ("decoding/steps", "decoding/rows_per_step", "decoding/cache_fullness", "decoding/set_aside")


@dataclass
class DecodingCounts:
    """What one rank's sampling has done since the last `reset`."""

    steps: int = 0
    tokens: int = 0  # one for each row that was still writing in each step
    fullness: float = 0.0  # the highest share of the cache that rows held
    set_aside: int = 0

    def add(self, steps: int, tokens: int, fullness: float, set_aside: int) -> None:
        self.steps += steps
        self.tokens += tokens
        self.fullness = max(self.fullness, fullness)
        self.set_aside += set_aside

    def reset(self) -> None:
        self.steps, self.tokens, self.fullness, self.set_aside = 0, 0, 0.0, 0


def as_metrics(replicas: Sequence[DecodingCounts]) -> dict[str, float]:
    """The metrics of all data-parallel ranks' counts. There are none if nothing was sampled."""
    if not (steps := sum(each.steps for each in replicas)):
        return {}
    values = (
        max(each.steps for each in replicas),
        sum(each.tokens for each in replicas) / steps,
        max(each.fullness for each in replicas),
        sum(each.set_aside for each in replicas),
    )
    return dict(zip(NAMES, values, strict=True))
