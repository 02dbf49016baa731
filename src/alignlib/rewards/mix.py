"""A weighted sum of several rewards."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

from alignlib.core.batch import Row
from alignlib.core.bounds import Real
from alignlib.core.errors import Problem, Problems, RunError, UserError, separate, suggest
from alignlib.core.registry import register, registered
from alignlib.core.validation import validated
from alignlib.rewards.base import Reward, RewardContext, Scores, WaitingReward
from alignlib.rewards.texts import texts_for


@register("reward", "mix")
@dataclass
class Mix(Reward):
    """Scores a row by the weighted sum of the parts that could score it.

    `rewards` maps each label to the reward that was built for it, whose `key` is `reward.parts.LABEL`.
    """

    # For each label: the reward's `name`, its own keys, and a `weight`.
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)  # the labels of parts without whose score a row is unscored

    def __post_init__(self) -> None:
        # A mix cannot be a part, so its own keys are always under `reward`.
        if not self.parts:
            raise Problem(
                "reward.parts", "reward.parts needs a value, such as {number: {weight: 1}, length: {weight: 0.1}}."
            )
        self.rewards: dict[str, Reward] = {}
        self._weights: dict[str, float] = {}
        problems = Problems()
        for label, values in self.parts.items():
            key = f"reward.parts.{label}"
            with problems.noted():
                self._weights[label] = validated(f"{key}.weight", Real, values.get("weight", 1.0))
            with problems.noted():
                self.rewards[label] = _build_part(key, part_schema(label, values)[1], values)
        for label in set(self.required) - set(self.parts):
            problems.add(
                Problem("reward.required", f"reward.required: {label} is not a part. {suggest(label, self.parts)}")
            )
        problems.refuse()

    def check_environment(self) -> None:
        for reward in self.rewards.values():
            if hasattr(reward, "check_environment"):  # a plugin need not derive from `Reward`
                with _naming_part(reward.key, type(reward)):
                    reward.check_environment()

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        for reward in self.rewards.values():
            with _naming_part(reward.key, type(reward)):
                reward.prepare(run, columns)

    def fingerprint(self) -> str:
        fingerprints = []
        for label, reward in sorted(self.rewards.items()):
            with _naming_part(reward.key, type(reward)):
                fingerprints.append((label, reward.fingerprint()))
        return ascii(fingerprints)

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        terms: list[list[float]] = [[] for _ in rows]
        by_label = self._scores_of_parts(run, rows, responses)
        for label, reward in self.rewards.items():
            scores = by_label[label]
            scored = [score for score in scores if score is not None]
            if not all(map(math.isfinite, scored)):
                raise RunError(f"{reward.key} gave a score that is not finite.")
            if scored:
                run.log(**{f"reward/{label}": fmean(scored)})
            run.log(**{f"unscored/{label}": len(scores) - len(scored)})
            for row_terms, score in zip(terms, scores, strict=True):
                if score is not None:
                    row_terms.append(self._weights[label] * score)
        for label in self.required:
            terms = [[] if score is None else each for each, score in zip(terms, by_label[label], strict=True)]
        return [math.fsum(row_terms) if row_terms else None for row_terms in terms]

    def _scores_of_parts(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> dict[str, Scores]:
        """Starts the parts that wait on a network, runs the others meanwhile, and then waits for the first."""
        with ExitStack() as stack:
            here: dict[str, Callable[[], Scores]] = {}
            started: dict[str, Callable[[], Scores]] = {}
            for label, reward in self.rewards.items():
                if isinstance(reward, WaitingReward) and reward.can_start_early:
                    with _naming_part(reward.key, type(reward)):
                        started[label] = stack.enter_context(reward.started(run, rows, responses))
                else:
                    here[label] = partial(reward, run, rows, texts_for(reward, responses))
            scores = {}
            for label, finish in (here | started).items():
                with _naming_part(self.rewards[label].key, type(self.rewards[label])):
                    scores[label] = finish()
            return scores


def part_schema(label: Any, values: Mapping[str, Any]) -> tuple[str, Any]:
    """The registered name and the class of a part's reward.

    A part without a `name` is a function if it has a `target`, and otherwise the reward that its label names.
    """
    if not re.fullmatch(r"[A-Za-z][\w-]*", str(label)):
        raise Problem(
            "reward.parts",
            f"reward.parts: the label {label} cannot name a metric. Start with a letter, and use only letters, digits, "
            "- and _.",
        )
    known = {name: schema for name, schema in registered("reward").items() if schema is not Mix}
    name = str(values.get("name", "function" if "target" in values else label))
    if name not in known:
        key = f"reward.parts.{label}.name"
        raise Problem(key, f"{key} must be a reward, and {name} is not one. {suggest(name, known)}")
    return name, known[name]


def _build_part(key: str, schema: type, values: Mapping[str, Any]) -> Reward:
    settings = {name: value for name, value in values.items() if name not in ("name", "weight")}
    with _naming_part(key, schema):
        reward: Reward = validated(key, schema, settings)
    reward.key = key
    return reward


@contextmanager
def _naming_part(key: str, schema: type) -> Iterator[None]:
    """Says which part a plugin's error came from, since a plugin may not know that it is in a mix."""
    if schema.__module__.startswith(f"{__package__}."):  # a built-in reward names its own keys
        yield
        return
    try:
        yield
    except RunError as error:
        raise RunError(f"{key}: {error}") from error
    except UserError as error:
        problems = Problems()
        for mistake in separate(error):
            names_part = isinstance(mistake, Problem) and f"{mistake.key}.".startswith(f"{key}.")
            problems.add(mistake if names_part else Problem(key, f"{key}: {mistake}"))
        problems.refuse()
        raise
