"""The metrics of a rollout's episodes."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from alignlib.core.batch import Row
from alignlib.core.episode import ENDINGS

COUNTED = (
    *(f"ended/{ending}" for ending in ENDINGS),
    "tool_calls",
    "tool_errors",
    "malformed_calls",
    "unknown_calls",
    "timed_out_calls",
    "cut_replies",
    "cut_observations",
    "seconds/environment",
)
EPISODE_NAMES = (
    "turns",
    "environment_reward",
    "rows_per_episode",
    "seconds/slowest_environment",
    *COUNTED,
)
BY_TOOL = ("tool_calls/", "tool_errors/")  # each is followed by a tool's name


def describe_episodes(rows: Sequence[Row]) -> dict[str, float]:
    """The metrics in `EPISODE_NAMES` and `BY_TOOL`, as means over the episodes. There are none for plain rows."""
    if not (episodes := [row.episode for row in rows if row.episode]):
        return {}
    totals = Counter(dict.fromkeys(COUNTED, 0))
    for episode in episodes:
        totals.update(episode.counts)
        totals.update({"turns": len(episode.turn_lengths), "rows_per_episode": 1 + len(episode.restarts)})
        totals[f"ended/{episode.ending}"] += 1
    metrics = {name: total / len(episodes) for name, total in sorted(totals.items())}
    if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
        metrics["environment_reward"] = fmean(rewards)
    return metrics | {"seconds/slowest_environment": max(each.counts["seconds/environment"] for each in episodes)}
