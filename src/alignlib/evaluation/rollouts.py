"""Statistics of a scored rollout, and warnings when they show that training has collapsed."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, pstdev

from alignlib.core.batch import Batch, Row
from alignlib.core.hashing import hash_of
from alignlib.data.messages import is_blank
from alignlib.distributed.arrays import map_rows
from alignlib.distributed.ranks import Ranks
from alignlib.environments.statistics import describe_episodes

Metrics = Mapping[str, float]

PATIENCE = 3  # the consecutive steps that must show a symptom, since one small batch proves little

# Each warning, with the test of a step's metrics that calls for it.
SYMPTOMS: dict[str, Callable[[Metrics], bool]] = {
    "Most responses are empty. Raise the KL penalty, or check that the reward does not favour silence.": (
        lambda metrics: metrics["empty_rate"] > 0.5
    ),
    "Most responses are the same text. Raise the KL penalty or lower optimizer.lr.": (
        lambda metrics: metrics["repeat_rate"] > 0.5
    ),
    "All the rows of a step get the same reward, so it teaches nothing. Check the reward against samples.jsonl.": (
        lambda metrics: metrics.get("reward_std") == 0
    ),
    "Every group's responses get one score, so they teach nothing. Raise algorithm.group_size, or grade the reward.": (
        lambda metrics: metrics.get("tied_groups") == 1
    ),
    "The reward scores no row at all, so nothing is trained.": lambda metrics: "reward" not in metrics,
    "Every response is cut off and masked, so nothing is trained. Raise sampling.max_new_tokens.": (
        lambda metrics: "reward" in metrics and metrics.get("loss") is None and metrics.get("trained_groups") != 0
    ),
    "Most replies are cut off, and no tool call in such a reply is run. Raise sampling.max_new_tokens.": (
        lambda metrics: metrics.get("cut_replies", 0) > metrics.get("turns", 0) / 2
    ),
    "The KL to the reference is clearly negative: the samples do not come from the policy. Check sampling.top_k "
    "and sampling.top_p.": lambda metrics: metrics.get("kl", 0) < -1,
}

DESCRIBED = ("reward", "reward_std", "unscored", "entropy", "length", "stop_rate", "empty_rate", "repeat_rate")


def describe(
    ranks: Ranks, rollout: Batch, responses: Sequence[str], scores: Sequence[float | None]
) -> dict[str, float]:
    """The metrics in `DESCRIBED`, of a rollout that has the per-token column `entropy`, of shape [targets].

    Every rank must call this. Each reads only its share of `responses`, and the ranks compare their hashes.
    """
    texts = map_rows(ranks, lambda index: _emptiness_and_hash(rollout.rows[index], responses[index]), len(responses))
    empty, hashes = zip(*texts, strict=True)
    scored = [score for score in scores if score is not None]
    metrics = {"reward": fmean(scored)} if scored else {}
    if len(scored) > 1:
        metrics["reward_std"] = pstdev(scored)
    metrics["unscored"] = len(scores) - len(scored)
    if rollout.target_count:  # every environment may have broken before the first reply
        metrics["entropy"] = rollout["entropy"].mean().item()
    metrics |= describe_episodes(rollout.rows)
    return metrics | {
        "length": fmean(rollout.lengths),
        "stop_rate": fmean(row.stopped for row in rollout.rows),
        "empty_rate": fmean(empty),
        "repeat_rate": 1 - len(set(hashes)) / len(hashes),
    }


def _emptiness_and_hash(row: Row, response: str) -> tuple[bool, int]:
    if not row.episode:
        return not response.strip(), hash_of(response)
    replies = [message for message in row.episode.turns if message["role"] == "assistant"]
    return all(map(is_blank, replies)), hash_of(replies)


class CollapseWatch:
    """Watches each step's metrics for `SYMPTOMS`. The training loop makes one for a run."""

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()

    def warnings(self, metrics: Metrics) -> Iterator[str]:
        """Takes one step's metrics, and yields the warning of each symptom that has just lasted `PATIENCE` steps."""
        if "entropy" not in metrics:  # the step sampled nothing
            return
        for warning, shows in SYMPTOMS.items():
            self._streaks[warning] = self._streaks[warning] + 1 if shows(metrics) else 0
            if self._streaks[warning] == PATIENCE:
                yield warning
