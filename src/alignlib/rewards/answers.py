"""The base class of rewards that compare a response with its row's correct answers."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from alignlib.core.batch import Record, Row
from alignlib.core.errors import Problem
from alignlib.rewards.base import RewardContext, Scores, SharedOutReward, cell, check_column

logger = logging.getLogger(__name__)


@dataclass
class AgainstAnswers(SharedOutReward):
    """The base class of rewards that compare a response with its row's correct answers. A subclass writes `compare`.

    Both are read after any reasoning. A reply that ends inside its reasoning scores 0, and a row without a usable
    answer is not scored.
    """

    column: str | None = None  # the column with the correct answer, or a list of them; by default the row's own reply

    def prepare(self, run: RewardContext, columns: Collection[str]) -> None:
        key = f"{self.key}.column"
        if self.column:
            check_column(key, self.column, columns, run)
        elif not any(record.references for record in run.some_records()):
            raise Problem(
                key,
                f"The reward compares with each row's reply, and these rows have none. Set {key} to one of: "
                f"{', '.join(sorted(columns))}.",
            )

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        scores: list[float | None] = []
        unusable = False
        for row, response in zip(rows, responses, strict=True):
            answers, said = self.answers(run, row.record), run.template.after_reasoning(row, response)
            score = self.compare(said or "", answers) if answers else None
            unusable = unusable or bool(answers and score is None)
            scores.append(0.0 if said is None and score is not None else score)
        if unusable:
            logger.warning(f"{self.key}: some rows are unscored, as their correct answer {self.why_unusable()}.")
        return scores

    def answers(self, run: RewardContext, record: Record) -> list[str]:
        """A row's correct answers as texts, each without its reasoning."""
        value = cell(record, self.column) if self.column else list(record.references)
        texts = [_as_text(each) for each in (value if isinstance(value, list) else [value]) if each is not None]
        return [answer for answer in map(run.template.reasoning.answer, texts) if answer and answer.strip()]

    def compare(self, response: str, answers: list[str]) -> float | None:
        """The score of one response, or None if none of the answers is usable. `answers` is never empty."""
        raise NotImplementedError

    def why_unusable(self) -> str:
        """Completes the warning "some rows are unscored, as their correct answer ..."."""
        return "cannot be used"


def _as_text(value: Any) -> str:
    """A cell's text. A small or large float is written out, since to LaTeX 1e-05 is e minus 5."""
    return format(Decimal(repr(value)), "f") if isinstance(value, float) else str(value)
