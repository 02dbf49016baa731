"""Rule-based rewards: a comparison with the correct answer, a regular expression and a length penalty."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

from alignlib.core import text
from alignlib.core.batch import Row
from alignlib.core.bounds import Count, Natural, Positive
from alignlib.core.errors import Problem
from alignlib.core.registry import register
from alignlib.rewards.answers import AgainstAnswers
from alignlib.rewards.base import Reward, RewardContext, Scores, SharedOutReward
from alignlib.rewards.final_answer import LONGEST, choice_and_value, correct_answers, offered_answers
from alignlib.rewards.plain_numbers import is_equation, plain_number
from alignlib.rewards.user_code import call_user_code

logger = logging.getLogger(__name__)


def final_number(written: str) -> Fraction | None:
    """A response's final answer, if that is a plain number and the response offers no other."""
    return _only_number(offered_answers(written))


def _correct_number(written: str) -> Fraction | None:
    answers = correct_answers(written)
    return None if any(map(is_equation, answers)) else _only_number(answers)


def _only_number(answers: list[str]) -> Fraction | None:
    numbers = {plain_number(choice_and_value(answer)[1]) if len(answer) <= LONGEST else None for answer in answers}
    return numbers.pop() if len(numbers) == 1 else None


@register("reward", "number")
@dataclass
class FinalNumber(AgainstAnswers):
    """1 if the response's final answer is the same plain number as the row's, and otherwise 0."""

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        super().prepare(run, columns)
        answered = [(record, answers) for record in run.some_records() if (answers := self.answers(run, record))]
        if others := [(record, answers) for record, answers in answered if self.compare("", answers) is None]:
            record, answers = others[0]
            shown = ", ".join(correct_answers(answers[0])) or answers[0]
            logger.warning(
                f"{self.key}: {len(others)} of {len(answered)} sampled rows will be unscored, as their correct answer "
                f"{self.why_unusable()}. One is {shown:.60} ({record.origin})."
            )

    def compare(self, response: str, answers: list[str]) -> float | None:
        correct = set(map(_correct_number, answers)) - {None}
        return float(final_number(response) in correct) if correct else None

    def why_unusable(self) -> str:
        return "is not a plain number. For formulas, use reward=math"


@register("reward", "exact-match")
@dataclass
class ExactMatch(AgainstAnswers):
    """1 if the response equals an answer, ignoring case, spacing and the punctuation of prose, and otherwise 0."""

    def compare(self, response: str, answers: list[str]) -> float:
        return text.exact_match(response, answers) / 100


@register("reward", "rouge-l")
@dataclass
class RougeL(AgainstAnswers):
    """The best Rouge-L over the answers, from 0 to 1. A row whose answers Rouge cannot read is not scored."""

    def compare(self, response: str, answers: list[str]) -> float | None:
        return text.rouge_l(response, answers) / 100 if any(map(text.rouge_can_read, answers)) else None

    def why_unusable(self) -> str:
        return "is not in Latin letters, which are all that Rouge reads"


@register("reward", "regex")
@dataclass
class Regex(SharedOutReward):
    """1 if a regular expression matches the response, and otherwise 0."""

    pattern: str  # found anywhere in the response, unless it is anchored
    timeout: Positive | None = field(default=600.0, kw_only=True)  # the seconds that one batch may take

    def __post_init__(self) -> None:
        """Does nothing. It is here for subclasses that call `super().__post_init__()`."""

    def check_settings(self, key: str) -> None:
        _compiled(self.pattern, key)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return _compiled(self.pattern, self.key)

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        pattern = self._pattern
        return call_user_code(
            lambda: [float(bool(pattern.search(response))) for response in responses],
            f"The regular expression {self.key}.pattern",
            f"{self.key}.timeout",
            self.timeout,
        )


def _compiled(pattern: str, key: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise Problem(f"{key}.pattern", f"{key}.pattern is not a regular expression: {error}.") from error


@register("reward", "length")
@dataclass
class LengthPenalty(Reward):
    """A penalty that falls linearly from 0 to -1 as the response grows from `start` to `end` tokens."""

    start: Natural = 0
    end: Count | None = None  # by default `sampling.max_new_tokens`

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        self._end = self.end or run.max_new_tokens
        if self.start >= self._end:
            key = f"{self.key}.start"
            raise Problem(key, f"{key} must be below the {self._end} tokens where the penalty is full. Lower it.")

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        return [min(0.0, max(-1.0, (self.start - row.target_count) / (self._end - self.start))) for row in rows]
