"""Telling a gain from noise: the difference between two models on the same prompts, with its confidence interval."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy

from alignlib.core.streams import stream
from alignlib.evaluation.direction import known_direction

RESAMPLES = 10_000
FEWEST_PROMPTS = 10  # below this a bootstrap's interval is far too narrow

ByPrompt = Mapping[str, Mapping[str, float]]  # a metric's value at each prompt that it has one for


class Difference(NamedTuple):
    """One metric of two models, over the prompts that both have. The interval of `second - first` is at 95%."""

    first: float
    second: float
    low: float
    high: float
    prompts: int
    verdict: str


def differences(first: ByPrompt, second: ByPrompt) -> dict[str, Difference]:
    """For each metric that both have. The interval is a bootstrap over prompts, each with both of its values."""
    found = {}
    for name in (name for name in first if name in second):
        if not (shared := [prompt for prompt in first[name] if prompt in second[name]]):
            continue
        before, after = (numpy.array([side[name][prompt] for prompt in shared]) for side in (first, second))
        draws, gains = stream(0, "bootstrap"), after - before
        means = [gains[draws.integers(len(gains), size=len(gains))].mean() for _ in range(RESAMPLES)]
        low, high = numpy.percentile(means, [2.5, 97.5]).tolist()
        verdict = _verdict(name, low, high, len(shared))
        found[name] = Difference(before.mean().item(), after.mean().item(), low, high, len(shared), verdict)
    return found


def _verdict(name: str, low: float, high: float, prompts: int) -> str:
    if prompts < FEWEST_PROMPTS:
        return "too few prompts to tell"
    if low <= 0 <= high:
        return "within noise"
    moved = "highest" if low > 0 else "lowest"
    if (best := known_direction(name)) is None:
        return "B is higher" if low > 0 else "B is lower"
    return "B is better" if moved == best else "B is worse"


def table(found: Mapping[str, Difference]) -> str:
    width = max(map(len, found), default=0)
    lines = [f"{'':<{width}} {'A':>9} {'B':>9} {'B - A':>9}  {'95% interval':<22} prompts"]
    for name, each in found.items():
        interval = f"{each.low:+z.3f} to {each.high:+z.3f}"
        values = f"{each.first:>z9.3f} {each.second:>z9.3f} {each.second - each.first:>+z9.3f}"
        lines.append(f"{name:<{width}} {values}  {interval:<22} {each.prompts:>7,}  {each.verdict}")
    return "\n".join(lines)
