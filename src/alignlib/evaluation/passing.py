"""The metrics of tasks whose answers are right or wrong: pass@k and the majority's answer."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

from alignlib.core.registry import register
from alignlib.evaluation.evaluation import Evaluation, Metric
from alignlib.evaluation.situation import Situation
from alignlib.rewards.final_answer import offered_answers
from alignlib.rewards.plain_numbers import plain_number

logger = logging.getLogger(__name__)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def majority_passes(answers: Sequence[object], passes: Sequence[bool]) -> float:
    """Whether the commonest answer passes. Answers that tie share the credit, and None is no vote."""
    votes = defaultdict(list)
    for answer, passed in zip(answers, passes, strict=True):
        if answer is not None:
            votes[answer].append(passed)
    most = max(map(len, votes.values()), default=0)
    return fmean([fmean(own) for own in votes.values() if len(own) == most] or [0])


class OverTries(Metric):
    """The base class of the metrics that score several responses to each prompt."""

    sections: ClassVar = ("reward",)
    samples_freely: ClassVar = True
    on_request: ClassVar = True  # only the user knows which reward is a pass

    def objection(self, run: Situation) -> str | None:
        if run.settings.sampling.searches:
            return "needs several samples of a prompt. Remove eval.sampling.greedy and .beams"
        return super().objection(run)


@register("metric", "pass-at-k")
@dataclass
class PassAtK(OverTries):
    """For each of `eval.k`, the share of prompts that so many tries would solve, by the unbiased estimator."""

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        threshold = evaluation.settings.pass_score
        results: dict[str, float] = {}
        by_prompt = zip(*(evaluation.scores(seed) for seed in evaluation.settings.tries), strict=True)
        passes = [[score >= threshold for score in scores if score is not None] for scores in by_prompt]
        for k in evaluation.settings.k:
            values = [pass_at_k(len(own), sum(own), k) if len(own) >= k else None for own in passes]
            if None in values:
                logger.warning(
                    f"The reward scores fewer than {k} responses to some prompts, which pass_at_{k} leaves out."
                )
            results |= evaluation.mean_over_prompts(f"pass_at_{k}", values)
        return results


@register("metric", "majority")
@dataclass
class Majority(OverTries):
    """The share of prompts whose commonest final answer passes."""

    result_names: ClassVar = ("majority", "majority_sem")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        template, threshold = evaluation.views.builder.template, evaluation.settings.pass_score
        votes: list[list[tuple[object, bool]]] = [[] for _ in evaluation.prompts.rows]
        for seed in evaluation.settings.tries:
            rows = evaluation.sample(seed).rows
            for own, row, text, score in zip(votes, rows, evaluation.texts(seed), evaluation.scores(seed), strict=True):
                if score is not None:
                    own.append((_vote(template.after_reasoning(row, text)), score >= threshold))
        values = [majority_passes(*zip(*own, strict=True)) if own else None for own in votes]
        return evaluation.mean_over_prompts("majority", values)


def _vote(text: str | None) -> object:
    """What a response answers: its final number or formula, or else all its words. One with neither has no vote."""
    if not (text and text.strip()):
        return None
    answers = offered_answers(text)
    if answers and (number := plain_number(answers[-1])) is not None:
        return number
    return "".join(answers[-1].split()) if answers else " ".join(text.lower().split()).rstrip(".")
