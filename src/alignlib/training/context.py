"""The run as its trainer sees it."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cached_property
from itertools import zip_longest
from statistics import fmean
from typing import Any

import torch
import transformers

from alignlib.buffers.on_policy import OnPolicyBuffer
from alignlib.core.batch import Batch, Row
from alignlib.core.errors import RunError, UserError
from alignlib.core.streams import Key, stream
from alignlib.data.examples import as_batch
from alignlib.engines.role import Role
from alignlib.evaluation.rollouts import describe
from alignlib.evaluation.samples import sample_line
from alignlib.losses.base import Loss
from alignlib.losses.language import cross_entropy
from alignlib.reporting.terminal import SAMPLES_SHOWN
from alignlib.rewards.base import Scores
from alignlib.rewards.episodes import score_rows
from alignlib.rewards.texts import ResponseTexts
from alignlib.trainers.base import Statistics
from alignlib.training.grading import Grader
from alignlib.training.models import Models
from alignlib.training.rollouts import FreshRollouts, RolloutSource
from alignlib.training.step_metrics import StepMetrics
from alignlib.training.update import update

logger = logging.getLogger(__name__)


class MissingRole(UserError, AttributeError):
    """A trainer asked for a role that the run does not have. Being an AttributeError, it lets `hasattr` ask."""


class TrainerRun:
    """Implements `TrainerContext`, which documents what a trainer may call. The loop makes one for each job."""

    def __init__(self, models: Models, rollouts: RolloutSource | None = None) -> None:
        plan = self.plan = models.plan
        self.models, self.learners = models, models.learners
        self.rollouts = rollouts or FreshRollouts(plan)
        self.config, self.ranks, self.template = plan.config, plan.ranks, plan.template
        self.loss: Any = plan.components.loss
        self.buffer: Any = plan.components.buffer
        self.total_steps = plan.total_steps
        self.has_reward = plan.components.reward is not None
        self._progress = plan.reward_context.progress
        # The rows that `sample` has logged in this step, by `id`, each with any line of samples.jsonl.
        self._logged: dict[int, tuple[Row, dict[str, Any] | None]] = {}
        self._most_samples: int | None = None  # the lines that will be written or shown, if not all

    def begin(self, purpose: str, step: int) -> None:
        """Starts the metrics of a step (`train`), or of the evaluation after it (`eval`).

        This also seeds the global generators, so that a user's reward which draws from them resumes exactly too.
        """
        self._progress.steps_done, self._progress.metrics = max(step - 1, 0), StepMetrics()
        self._progress.is_training = purpose == "train"
        self._logged.clear()
        self._most_samples = max(self.config.log.samples, SAMPLES_SHOWN) if purpose == "train" else None
        key = (self.config.seed, "global", purpose, step, self.ranks.rank)
        transformers.set_seed(int(stream(*key).integers(2**32)))

    @property
    def steps_done(self) -> int:
        return self._progress.steps_done

    @property
    def metrics(self) -> StepMetrics:
        """All that has been logged since `begin`."""
        return self._progress.metrics

    @property
    def policy(self) -> Role:
        return self._role("policy")

    @property
    def reference(self) -> Role:
        return self._role("reference")

    @property
    def critic(self) -> Role:
        return self.models.roles.get("critic") or self.policy

    @property
    def teacher(self) -> Role:
        return self._role("teacher")

    def _role(self, name: str) -> Role:
        if name in self.models.roles:
            return self.models.roles[name]
        if name not in self.plan.trainer.sections:
            raise MissingRole(f"The trainer uses run.{name}, which it has not asked for. Add {name!r} to its sections.")
        raise MissingRole(
            f"The trainer uses run.{name}, which is not loaded: the loss does not use it, its outputs are stored, "
            "or another job samples."
        )

    def log(self, **metrics: Any) -> None:
        self.metrics.log(**metrics)

    def held_out(self) -> Batch:
        views = self.plan.data.views
        return as_batch(views.of_kind("replies")) if views.offers("replies") else Batch([])

    def spare_prompts(self, count: int, key: Key) -> Batch:
        return as_batch(self.plan.data.train.spare(count, key), key)

    def experience(self, prompts: Batch) -> Batch:
        if isinstance(self.buffer, OnPolicyBuffer):
            self.buffer.release()
        return self.rollouts.experience(self, prompts)

    def with_responses(self, prompts: Batch) -> Batch:
        responders = self.models.stored_responses
        rows = [stored.answered(row) for row in prompts.rows for stored in responders]
        batch = Batch(rows, prompts.key, group=len(responders))
        self.metrics.counted["tokens"] += batch.token_count
        return batch

    def with_teacher(self, rollout: Batch) -> Batch:
        return self._grader(rollout)

    @cached_property
    def _grader(self) -> Grader:
        teachers = self.plan.teachers
        role = None if teachers and teachers.are_served else self.teacher
        assert teachers
        return Grader(teachers, self.template, self.ranks, role)

    def with_reference(self, batch: Batch) -> Batch:
        if not getattr(self.loss, "uses_reference", True):
            return batch
        if stored := self.models.stored_reference:
            return batch.with_rows(reference_log_probs=stored.log_probs(batch))
        return batch.with_rows(reference_log_probs=batch.row_sums(self.reference.log_probs(batch)))

    def sample(self, prompts: Batch, teacher_mix: float = 0.0) -> Batch:
        rollout = self.policy.sample(prompts, teacher_mix=teacher_mix)
        lines = self._log_samples(rollout.rows, self._texts(rollout.rows))
        self._logged |= {id(row): (row, line) for row, line in zip_longest(rollout.rows, lines)}
        self._log_lengths(rollout)
        self.metrics.counted["tokens"] += rollout.token_count
        return rollout

    def score(self, rollout: Batch, logged: bool = True) -> Batch:
        unseen = Batch([row for row in rollout.rows if id(row) not in self._logged])  # `sample` counted the others
        self.metrics.counted["tokens"] += unseen.token_count
        responses = self._texts(rollout.rows)
        if logged:
            scores = self.scores(rollout.rows, responses)
            self._log_scored(rollout, unseen, responses, scores)
        else:
            with self._unlogged():
                scores = self.scores(rollout.rows, responses)
        scored = [index for index, score in enumerate(scores) if score is not None]
        if len(scored) < len(scores):
            left_out = [row for row, score in zip(rollout.rows, scores, strict=True) if score is None]
            if not all(row.episode and row.episode.reward is None for row in left_out):  # those have had their warning
                logger.warning("The reward gave some rows no score. They are left out, and counted as `unscored`.")
            rollout = rollout.select(scored)
        return rollout.with_rows(scores=torch.tensor([scores[index] for index in scored]))

    def scores(self, rows: Sequence[Row], responses: Sequence[str]) -> Sequence[float | None]:
        """The reward's score for each row, or None where it gives none."""
        reward = self.plan.components.reward
        if reward is None:
            raise UserError("The trainer calls run.score, but has no reward. Add 'reward' to its sections.")
        # A user's code may change the working directory, or turn gradients off for its own model.
        with self.ranks.clock.phase("scoring"), chdir(os.curdir), torch.set_grad_enabled(torch.is_grad_enabled()):
            scores = self.rollouts.early_scores(rows)
            if scores is None:
                scores = score_rows(reward, self.plan.reward_context, rows, responses)
        for row, score in zip(rows, scores, strict=True):
            if score is not None and not math.isfinite(score):
                raise RunError(f"reward={self.config.tree['reward']['name']} gave {score} for {row.record.origin}.")
        return scores

    def update(
        self,
        batch: Batch,
        *,
        unless: Callable[[Statistics], bool] | None = None,
        pretraining: Loss = cross_entropy,
        **losses: Loss,
    ) -> Statistics:
        with self.ranks.clock.phase("updating"):
            statistics = update(self.models, batch, losses, pretraining, unless, self.metrics)
            if self.ranks.device.type == "cuda":
                torch.cuda.synchronize()  # or the optimizer's time would count towards the next phase
        return statistics

    def _texts(self, rows: Sequence[Row]) -> ResponseTexts:
        return ResponseTexts(self.ranks, rows, self.template.response_text)

    def _log_samples(self, rows: Sequence[Row], responses: ResponseTexts) -> list[dict[str, Any]]:
        """Logs the first rows, as far as there is room among the samples, and returns their lines."""
        room = None if self._most_samples is None else max(self._most_samples - len(self.metrics.samples), 0)
        lines = [sample_line(self.template, *each) for each in zip(rows, responses.gathered(room), strict=False)]
        self.metrics.samples += lines
        return lines

    def _log_lengths(self, rollout: Batch) -> None:
        self.log(length=fmean(rollout.lengths), stop_rate=fmean(row.stopped for row in rollout.rows))

    def _log_scored(self, rollout: Batch, unseen: Batch, responses: ResponseTexts, scores: Scores) -> None:
        unseen_texts = responses if len(unseen) == len(rollout) else self._texts(unseen.rows)
        new_lines = iter(self._log_samples(unseen.rows, unseen_texts))
        for row, score in zip(rollout.rows, scores, strict=True):
            line = self._logged[id(row)][1] if id(row) in self._logged else next(new_lines, None)
            if line:
                line["reward"] = score
        statistics = describe(self.ranks, rollout, responses, scores)
        if len(unseen) < len(rollout):
            del statistics["length"], statistics["stop_rate"]
            if unseen:
                self._log_lengths(unseen)
        self.log(**statistics)

    @contextmanager
    def _unlogged(self) -> Iterator[None]:
        """Discards what a reward logs in the block."""
        kept, self._progress.metrics = self.metrics, StepMetrics()
        try:
            yield
        finally:
            self._progress.metrics = kept
