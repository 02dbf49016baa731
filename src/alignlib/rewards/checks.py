"""Rule-based rewards: a comparison with the correct answer, a regular expression and a length penalty."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from alignlib.core import text
from alignlib.core.batch import Row
from alignlib.core.bounds import Count, Natural
from alignlib.core.errors import Problem
from alignlib.core.registry import register
from alignlib.rewards.base import Reward, RewardContext, Scores, SharedOutReward, cell, check_column

# A dash after a word or a number is a hyphen or a subtraction, not a sign. The numbers of digits are bounded, so that
# `Fraction` can convert any match.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?(?:\\?[$€£])?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
    r"(?:e(?P<power>[-+]?\d{1,2})\b)?(?:/(?P<over>[1-9]\d{0,99}))?"
)


def final_number(written: str) -> Fraction | None:
    """The number that a text gives as its answer, or None if it has none.

    That is the first number after the last answer marker: `\\boxed{`, or a `####` that is not a Markdown heading. In a
    text without a marker, it is the last number.
    """
    plain = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", written.replace("{,}", ","))
    *marked, rest = re.split(r"####(?=[^\w#]{0,20}\d[\d,]*(?![\d,]|[.)] +\w))|\\boxed\{", plain)
    found = list(NUMBER.finditer(rest))
    if not found:
        return None
    number = found[0 if marked else -1]
    size = Fraction(f"{number['digits'].replace(',', '')}e{number['power'] or 0}") / int(number["over"] or 1)
    return -size if number["sign"] else size


@dataclass
class AgainstAnswers(SharedOutReward):
    """The base class of rewards that compare a response with its row's correct answers. A subclass writes `compare`.

    A row without an answer is not scored.
    """

    column: str | None = None  # the column with the correct answer, or a list of them; by default the row's own reply

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        key = f"{self.key}.column"
        if self.column:
            check_column(key, self.column, columns)
        elif not any(record.references for record in run.some_records()):
            raise Problem(
                key,
                f"The reward compares with each row's reply, and these rows have none. Set {key} to one of: "
                f"{', '.join(sorted(columns))}.",
            )

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        scores = []
        for row, response in zip(rows, responses, strict=True):
            answers = self._answers(row)
            scores.append(self.compare(response, answers) if answers else None)
        return scores

    def _answers(self, row: Row) -> list[str]:
        if not self.column:
            return list(row.record.references)
        value = cell(row.record, self.column)
        listed = value if isinstance(value, list) else [value]
        return [str(each) for each in listed if each is not None and str(each).strip()]

    def compare(self, response: str, answers: list[str]) -> float | None:
        """The score of one response, or None if none of the answers is usable. `answers` is never empty."""
        raise NotImplementedError


@register("reward", "number")
@dataclass
class FinalNumber(AgainstAnswers):
    """1 if the response's final number equals that of an answer, and otherwise 0."""

    def compare(self, response: str, answers: list[str]) -> float | None:
        correct = set(map(final_number, answers)) - {None}
        return float(final_number(response) in correct) if correct else None


@register("reward", "exact-match")
@dataclass
class ExactMatch(AgainstAnswers):
    """1 if the response equals an answer, ignoring case, ASCII punctuation and spacing, and otherwise 0."""

    def compare(self, response: str, answers: list[str]) -> float:
        return text.exact_match(response, answers) / 100


@register("reward", "rouge-l")
@dataclass
class RougeL(AgainstAnswers):
    """The best Rouge-L over the answers, from 0 to 1. A row whose answers Rouge cannot read is not scored."""

    def compare(self, response: str, answers: list[str]) -> float | None:
        return text.rouge_l(response, answers) / 100 if any(map(text.rouge_can_read, answers)) else None


@register("reward", "regex")
@dataclass
class Regex(SharedOutReward):
    """1 if a regular expression matches the response, and otherwise 0."""

    pattern: str  # found anywhere in the response, unless it is anchored

    def __post_init__(self) -> None:
        """Does nothing. It is here for subclasses that call `super().__post_init__()`."""

    def check_settings(self, key: str) -> None:
        _compiled(self.pattern, key)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return _compiled(self.pattern, self.key)

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        return [float(bool(self._pattern.search(response))) for response in responses]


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
        return [min(0.0, max(-1.0, (self.start - len(row.response)) / (self._end - self.start))) for row in rows]
