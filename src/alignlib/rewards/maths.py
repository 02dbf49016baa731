"""A reward for the right answer to a mathematical problem."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from alignlib.core.batch import Row
from alignlib.core.bounds import Positive
from alignlib.core.helper_process import HelperProcess, TooCostly
from alignlib.core.registry import register
from alignlib.rewards import math_checker
from alignlib.rewards.answers import AgainstAnswers
from alignlib.rewards.base import RewardContext, Scores
from alignlib.rewards.final_answer import correct_answers, offered_answers

logger = logging.getLogger(__name__)

Offered = tuple[str, ...]


@register("reward", "math")
@dataclass
class MathReward(AgainstAnswers):
    """1 if the final answer equals the row's as mathematics, and otherwise 0."""

    timeout: Positive = 5.0  # the seconds of processor time that checking one response may take; it then scores 0

    def __post_init__(self) -> None:
        self._can_read: dict[Offered, bool] = {}
        self._verdicts: dict[tuple[Offered, Offered], bool | None] = {}  # None if the checker gave up
        self._timed_out = 0

    @cached_property
    def _checker(self) -> HelperProcess:
        return HelperProcess(math_checker.warm_up)

    def __call__(self, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
        # The responses of a group share their correct answer, and often their own. Each is checked once in a call.
        self._can_read, self._verdicts, self._timed_out = {}, {}, 0
        scores = super().__call__(run, rows, responses)
        timed_out = sum(run.ranks.gather(self._timed_out))
        label = self.key.partition(".parts.")[2]
        metric = f"timed_out/{label}" if label else "timed_out"
        run.log(**{metric: timed_out})
        if timed_out:
            logger.warning(
                f"Some answers could not be checked in {self.key}.timeout={self.timeout:g} seconds. They score 0, and "
                f"are counted as `{metric}`."
            )
        return scores

    def compare(self, response: str, answers: list[str]) -> float | None:
        readable = [correct for answer in answers if self._is_readable(correct := tuple(correct_answers(answer)))]
        if not readable:
            return None
        offered = tuple(offered_answers(response))
        verdicts = [self._verdict(offered, correct) for correct in readable] if offered else []
        if not any(verdicts) and None in verdicts:
            self._timed_out += 1
        return float(any(verdicts))

    def why_unusable(self) -> str:
        return "cannot be parsed as mathematics"

    def _is_readable(self, correct: Offered) -> bool:
        if correct not in self._can_read:
            try:
                readable = bool(correct) and self._checker.call(self.timeout, math_checker.can_read, correct)
            except TooCostly:
                readable = False
            self._can_read[correct] = readable
        return self._can_read[correct]

    def _verdict(self, offered: Offered, correct: Offered) -> bool | None:
        if offered == correct:
            return True
        pair = offered, correct
        if pair not in self._verdicts:
            try:
                self._verdicts[pair] = self._checker.call(self.timeout, math_checker.is_right, offered, correct)
            except TooCostly:
                self._verdicts[pair] = None
        return self._verdicts[pair]
