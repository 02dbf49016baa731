"""Which rewards can score a later step from another thread, while this step trains."""

import copy
from dataclasses import replace

from alignlib.rewards.base import Reward, SharedOutReward
from alignlib.rewards.checks import LengthPenalty
from alignlib.rewards.function import FunctionReward
from alignlib.rewards.judge import Judge
from alignlib.rewards.mix import Mix


def for_scoring_ahead(reward: Reward, ranks: int) -> Reward | None:
    """The reward with which each of so many ranks can score its own rows alone, or None if there is none.

    A model's passes need all ranks, and a plugin may keep state that belongs to its step.
    """
    if not type(reward).__module__.startswith(f"{__package__}."):
        return None
    if isinstance(reward, Mix):
        parts = {label: for_scoring_ahead(part, ranks) for label, part in reward.rewards.items()}
        mix = copy.copy(reward)
        mix.rewards = {label: part for label, part in parts.items() if part}
        return mix if len(mix.rewards) == len(parts) else None
    if isinstance(reward, Judge):  # its `concurrency` is for the whole run
        if reward.concurrency < ranks:
            return None
        judge = replace(reward, concurrency=reward.concurrency // ranks)
        judge.key = reward.key
        return judge
    if isinstance(reward, FunctionReward):
        return reward if reward.thread_safe or reward.can_start_early else None
    return reward if isinstance(reward, SharedOutReward | LengthPenalty) else None
