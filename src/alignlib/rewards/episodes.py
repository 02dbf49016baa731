"""An episode's score: its environment's rewards, plus the run's reward."""

from collections.abc import Sequence
from dataclasses import dataclass

from alignlib.core.batch import Row
from alignlib.core.registry import register
from alignlib.rewards.base import Reward, RewardContext, Scores, SharedOutReward
from alignlib.rewards.texts import ResponseTexts, texts_for


@register("reward", "environment")
@dataclass
class EnvironmentAlone(SharedOutReward):
    """Adds nothing to the rewards that the environment gives. It is the default where there is one."""

    def score(self, run: RewardContext, rows: Sequence[Row], responses: list[str]) -> Scores:
        return [0.0] * len(rows)


def score_rows(reward: Reward, run: RewardContext, rows: Sequence[Row], responses: Sequence[str]) -> Scores:
    """Each row's score. The reward never sees an episode that its environment has left unscored."""
    if not any(row.episode for row in rows):
        return reward(run, rows, texts_for(reward, responses))
    earned = [row.episode.reward if row.episode else 0.0 for row in rows]
    kept = [row for row, own in zip(rows, earned, strict=True) if own is not None]
    if len(kept) < len(rows):
        responses = ResponseTexts(run.ranks, kept, run.template.response_text)
    added = iter(reward(run, kept, texts_for(reward, responses)) if kept else ())
    return [None if own is None or (score := next(added)) is None else own + score for own in earned]
