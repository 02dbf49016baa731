"""Trying a reward on a few of the data's own answers, to find one that does not pay for being right."""

import itertools
import logging
from collections.abc import Iterator
from statistics import fmean

from alignlib.core.batch import Record, Row
from alignlib.core.errors import UserError
from alignlib.rewards.answers import AgainstAnswers
from alignlib.rewards.base import Reward, RewardContext, cell
from alignlib.rewards.checks import LengthPenalty, Regex
from alignlib.rewards.classifiers import ClassifierReward
from alignlib.rewards.mix import Mix

logger = logging.getLogger(__name__)

TRIED_ROWS = 8
USUAL_COLUMNS = ("solution", "ground_truth", "reward_model.ground_truth", "gold", "target")  # of rows with no reply
FORMS = ("{}", "\\boxed{{{}}}")  # a reward may pay only for a boxed answer, where the data has bare ones


def try_reward(reward: Reward, run: RewardContext, any_reward: bool) -> Iterator[str]:
    """Warns of each part under which right answers score no better than wrong ones, and yields a line for the others.

    A wrong answer is another row's. Only the built-in checks are tried, unless `any_reward` allows calling a user's
    code and servers too.
    """
    for part in reward.rewards.values() if isinstance(reward, Mix) else [reward]:
        is_built_in_check = isinstance(part, AgainstAnswers) and type(part).__module__.startswith(f"{__package__}.")
        ignores_answers = isinstance(part, Regex | LengthPenalty | ClassifierReward)  # or needs weights
        # A user's reward may read the conversation, which a bare answer lacks.
        if is_built_in_check or (any_reward and not ignores_answers and not run.has_episodes):
            yield from _try_part(part, run)


def _try_part(reward: Reward, run: RewardContext) -> Iterator[str]:
    key = getattr(reward, "key", "reward")  # a plugin need not derive from `Reward`
    by_answer = {_own_answer(reward, run, record): record for record in run.some_records()}
    answered = dict(itertools.islice(((answer, record) for answer, record in by_answer.items() if answer), TRIED_ROWS))
    if len(answered) < 2:
        yield f"{key} was not tried, as the data does not have two rows with different answers."
        return
    records, answers = list(answered.values()), list(answered)
    outcomes = []
    for form in FORMS:
        texts = [form.format(answer) if "\\boxed" not in answer else answer for answer in answers]
        try:
            right, wrong = (_mean_score(reward, run, records, each) for each in (texts, texts[1:] + texts[:1]))
        except NeedsWeights:
            yield f"{key} was not tried, as it needs a model's weights."
            return
        if right is not None and (wrong is None or right > wrong):
            yield f"{key} scores {len(texts)} of the data's own answers {right:.2f}, and wrong ones {_shown(wrong)}."
            return
        outcomes.append((right, wrong))
    right, wrong = outcomes[0]
    logger.warning(
        f"{key} scores right answers no better than wrong ones: {len(answers)} of the data's own get {_shown(right)} "
        f"on average, and other rows' get {_shown(wrong)}. One is {answers[0][-60:]!r} ({records[0].origin}). Unless "
        "it judges only the form, check the column that it reads and the kind of reward."
    )


class NeedsWeights(UserError):
    """A reward has called a classifier, which a check does not load."""


def _own_answer(reward: Reward, run: RewardContext, record: Record) -> str:
    """A right response: the row's reply, or else the answer that a column holds."""
    if record.references:
        return record.references[0]
    values = [cell(record, name) for name in USUAL_COLUMNS]
    if isinstance(reward, AgainstAnswers):  # last, since the reward's own column agrees with itself even if it is wrong
        values += reward.answers(run, record)
    return next((str(value) for value in values if isinstance(value, str | int | float)), "")


def _mean_score(reward: Reward, run: RewardContext, records: list[Record], texts: list[str]) -> float | None:
    rows = [
        Row([], run.template.response(record, text), stopped=True, record=record)
        for record, text in zip(records, texts, strict=True)
    ]
    scored = [score for score in reward(run, rows, texts) if score is not None]
    return fmean(scored) if scored else None


def _shown(score: float | None) -> str:
    return "no score" if score is None else f"{score:.2f}"
