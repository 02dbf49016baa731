"""Several rewards at once."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from alignlib.core.batch import Row
from alignlib.core.bounds import Real
from alignlib.core.errors import RunError, UserError, suggest, under_key
from alignlib.core.registry import register, registered
from alignlib.core.validation import validated
from alignlib.rewards.base import Reward, RewardContext, Scores


@register("reward", "mix")
@dataclass
class Mix(Reward):
    """The weighted sum of the parts that could score a row."""

    # By label: a reward's `name` and keys, and a `weight`.
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.parts:
            raise UserError("reward.parts needs a value, such as {number: {weight: 1}, length: {weight: 0.1}}.")
        self.rewards: dict[str, Reward] = {}
        self._weights: dict[str, float] = {}
        for label, values in self.parts.items():
            key, own = f"reward.parts.{label}", {k: v for k, v in values.items() if k not in ("name", "weight")}
            self._weights[label] = validated(f"{key}.weight", Real, values.get("weight", 1.0))
            schema = part_schema(label, values)[1]
            with under_key("reward", key):
                self.rewards[label] = validated("reward", schema, own)
            self.rewards[label].key = key

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        for reward in self.rewards.values():
            with under_key("reward", reward.key):
                reward.prepare(run, columns)

    def fingerprint(self) -> str:
        return ascii([(label, reward.fingerprint()) for label, reward in sorted(self.rewards.items())])

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        terms: list[list[float]] = [[] for _ in rows]
        for label, reward in self.rewards.items():
            with under_key("reward", reward.key):
                scores = reward(run, rows, responses)
            scored = [score for score in scores if score is not None]
            if not all(map(math.isfinite, scored)):
                raise RunError(f"{reward.key} gave a score that is not finite.")
            run.log(**{f"reward/{label}": fmean(scored)} if scored else {})
            run.log(**{f"unscored/{label}": len(scores) - len(scored)})
            for own, score in zip(terms, scores, strict=True):
                own += [] if score is None else [self._weights[label] * score]
        return [math.fsum(own) if own else None for own in terms]


def part_schema(label: Any, values: Mapping[str, Any]) -> tuple[str, Any]:
    """A part with no `name` is a function if it has a target, and otherwise the reward that its label names."""
    if not re.fullmatch(r"[A-Za-z][\w-]*", str(label)):
        raise UserError(f"reward.parts: the label {label} names a curve. Use letters, digits, - and _.")
    known = {name: schema for name, schema in registered("reward").items() if schema is not Mix}
    name = str(values.get("name", "function" if "target" in values else label))
    if name not in known:
        raise UserError(f"reward.parts.{label}.name must be a reward, and {name} is none. {suggest(name, known)}")
    return name, known[name]
