"""Rewards that check a response by a rule."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction

from alignlib.core import text
from alignlib.core.batch import Row
from alignlib.core.bounds import Count, Natural
from alignlib.core.errors import UserError
from alignlib.core.registry import register
from alignlib.rewards.base import Reward, RewardContext, Scores, SharedOutReward, cell, check_column

# A dash after a word or a number joins or subtracts. The lengths are bounded so that any match can be converted.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?(?:\\?[$€£])?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
    r"(?:e(?P<power>[-+]?\d{1,2})\b)?(?:/(?P<over>[1-9]\d{0,99}))?"
)


def final_number(written: str) -> Fraction | None:
    """The first after the last `\\boxed{` or `####` that is no heading, and without those the last of all."""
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
    column: str | None = None  # that holds the right answer, or a list of them; by default the row's own reply

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        if self.column:
            check_column("reward.column", self.column, columns)
        elif not any(run.references(record) for record in run.some_records()):
            raise UserError(
                "The reward compares with each row's reply, and these rows have none. Set reward.column to one of: "
                f"{', '.join(sorted(columns))}."
            )

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        answers = [self._answers(run, row) for row in rows]
        return [self.compare(*pair) if pair[1] else None for pair in zip(responses, answers, strict=True)]

    def _answers(self, run: RewardContext, row: Row) -> list[str]:
        if not self.column:
            return run.references(row.record)
        value = cell(row.record, self.column)
        listed = value if isinstance(value, list) else [value]
        return [str(each) for each in listed if each is not None and str(each).strip()]

    def compare(self, response: str, answers: list[str]) -> float | None:
        raise NotImplementedError


@register("reward", "number")
@dataclass
class FinalNumber(AgainstAnswers):
    def compare(self, response: str, answers: list[str]) -> float | None:
        right = set(map(final_number, answers)) - {None}
        return float(final_number(response) in right) if right else None


@register("reward", "exact-match")
@dataclass
class ExactMatch(AgainstAnswers):
    def compare(self, response: str, answers: list[str]) -> float:
        return text.exact_match(response, answers) / 100


@register("reward", "rouge-l")
@dataclass
class RougeL(AgainstAnswers):
    def compare(self, response: str, answers: list[str]) -> float | None:
        return text.rouge_l(response, answers) / 100 if any(map(text.rouge_can_read, answers)) else None


@register("reward", "regex")
@dataclass
class Regex(SharedOutReward):
    pattern: str  # found anywhere in the response, unless it is anchored

    def __post_init__(self) -> None:
        try:
            self._pattern = re.compile(self.pattern, re.DOTALL)
        except re.error as error:
            raise UserError(f"reward.pattern is not a regular expression: {error}.") from error

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        return [float(bool(self._pattern.search(response))) for response in responses]


@register("reward", "length")
@dataclass
class LengthPenalty(Reward):
    """Falls from 0 to -1 as the response's tokens go from `start` to `end`."""

    start: Natural = 0
    end: Count | None = None  # by default `sampling.max_new_tokens`

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        self._end = self.end or run.max_new_tokens
        if self.start >= self._end:
            raise UserError(f"reward.start must be below the {self._end} tokens where the penalty is full. Lower it.")

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        return [min(0.0, max(-1.0, (self.start - len(row.response)) / (self._end - self.start))) for row in rows]
