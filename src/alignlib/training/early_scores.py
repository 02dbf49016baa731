"""Scoring a later step's responses as they arrive, from a thread that uses no collective."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import numpy
import torch

from alignlib.core.batch import Batch
from alignlib.distributed.ranks import Ranks
from alignlib.generation.generator import Pending
from alignlib.generation.rollouts import answered
from alignlib.rewards.ahead import for_scoring_ahead
from alignlib.rewards.base import Reward, Scores
from alignlib.rewards.episodes import score_rows
from alignlib.training.plan import RunPlan
from alignlib.training.step_metrics import Progress

COUNTS = ("unscored", "timed_out")  # of what a reward logs, these add up over the ranks


@dataclass(frozen=True)
class _Share:
    """What one rank has scored."""

    scores: dict[int, float | None]  # by row
    metrics: dict[str, float]


class EarlyScorer:
    """Each rank scores the rows that it asked for, with the reward's own code, as if it were the only rank."""

    def __init__(self, plan: RunPlan, reward: Reward) -> None:
        self.plan, self.reward = plan, reward
        self._thread = ThreadPoolExecutor(1)  # a reward is never in two calls at once
        self._started: list[Future[_Share]] = []

    @classmethod
    def of(cls, plan: RunPlan) -> "EarlyScorer | None":
        """The scorer of the run's reward, if that can have one."""
        reward = plan.components.reward and for_scoring_ahead(plan.components.reward, plan.ranks.size)
        return cls(plan, reward) if reward else None

    def start(self, step: int, prompts: Batch, pending: Pending) -> Callable[[], Scores]:
        """Returns a function that waits for all rows' scores, and logs what the reward did. All ranks must call it."""
        share = self._thread.submit(self._score, step, prompts, pending)
        self._started = [*(each for each in self._started if not each.done()), share]
        return lambda: self._merged(self.plan.ranks.on_each(share.result))

    def wait(self) -> None:
        """Returns when the reward is free for another call."""
        wait(self._started)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _score(self, step: int, prompts: Batch, pending: Pending) -> _Share:
        own = pending.own()
        rows = [
            answered(prompts.rows[at], numpy.asarray(each.tokens, int), each.stopped, each.keeps_end, each.episode)
            for at, each in own.items()
        ]
        context = replace(self.plan.reward_context, ranks=Ranks(torch.device("cpu")), progress=Progress(step - 1))
        texts = list(map(self.plan.template.response_text, rows))
        scores = score_rows(self.reward, context, rows, texts) if rows else []
        return _Share(dict(zip(own, scores, strict=True)), context.progress.metrics.values())

    def _merged(self, shares: Sequence[_Share]) -> Scores:
        for name in dict.fromkeys(name for share in shares for name in share.metrics):
            kind, _, label = name.partition("/")
            having = [share for share in shares if name in share.metrics]
            total = sum(share.metrics[name] for share in having)
            if kind not in COUNTS:  # the mean of a part, over the rows that it could score
                counts = [len(share.scores) - share.metrics.get(f"unscored/{label}", 0) for share in having]
                weighted = sum(count * each.metrics[name] for count, each in zip(counts, having, strict=True))
                total = weighted / sum(counts)
            self.plan.reward_context.log(**{name: total})
        scores = {at: score for share in shares for at, score in share.scores.items()}
        return [scores[at] for at in range(len(scores))]
