"""A run on one rank, with its models loaded: the object that trainers are handed."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import Any

import torch

from alignlib.config.config import Config
from alignlib.core.batch import Batch, Row
from alignlib.core.errors import RunError, Tolerance
from alignlib.core.streams import Key
from alignlib.data.examples import as_batch
from alignlib.distributed.ranks import Ranks
from alignlib.engines.learner import step_together
from alignlib.evaluation.rollouts import describe
from alignlib.losses.base import Loss, Outputs
from alignlib.losses.language import cross_entropy
from alignlib.trainers.base import OnPolicyTrainer, Statistics
from alignlib.training.job import Job
from alignlib.training.models import Models
from alignlib.training.step_metrics import StepMetrics
from alignlib.training.stored_responses import name_of

logger = logging.getLogger(__name__)


class Session(Models):
    def __init__(self, config: Config, ranks: Ranks, job: Job | None = None, tolerant: Tolerance = nullcontext) -> None:
        super().__init__(config, ranks, job, tolerant)
        self.loss: Any = config.loss
        self.stored_experience: Callable[[Batch], Batch] | None = None

    def with_responses(self, prompts: Batch) -> Batch:
        rows = [Row(row.prompt, *each[name_of(row)], row.record) for row in prompts.rows for each in self._responses]
        batch = Batch(rows, prompts.key, group=len(self._responses))
        self.sheet.counted["tokens"] += batch.token_count
        return batch

    def held_out(self) -> Batch:
        views = self.data.views
        return as_batch(views.of_kind("replies")) if views.offers("replies") else Batch([])

    def sample(self, prompts: Batch, teacher_mix: float = 0.0) -> Batch:
        rollout = self.policy.sample(prompts, teacher_mix=teacher_mix)
        for row in rollout.rows:
            self.sheet.samples.append(
                {"prompt": row.record.prompt, "response": self.template.response_text(row), "reward": None}
            )
        self.log(length=fmean(rollout.lengths), stop_rate=fmean(row.stopped for row in rollout.rows))
        self.sheet.counted["tokens"] += rollout.token_count
        return rollout

    def with_reference(self, batch: Batch) -> Batch:
        if not getattr(self.loss, "uses_reference", True):
            return batch
        sums = self._stored(batch) if self._stored else batch.row_sums(self.reference.log_probs(batch))
        return batch.with_rows(reference_log_probs=sums)

    def spare_prompts(self, count: int, key: Key) -> Batch:
        return as_batch(self.data.train.spare(count, key), key)

    def experience(self, prompts: Batch) -> Batch:
        algorithm = self.config.algorithm
        assert isinstance(algorithm, OnPolicyTrainer)
        return self.stored_experience(prompts) if self.stored_experience else algorithm.experience(self, prompts)

    def scores(self, rows: Sequence[Row], responses: Sequence[str]) -> Sequence[float | None]:
        assert self.config.reward
        with self.ranks.clock.phase("scoring"):
            scores = self.config.reward(self, rows, responses)
        for row, score in zip(rows, scores, strict=True):
            if score is not None and not math.isfinite(score):
                raise RunError(f"reward={self.config.tree['reward']['name']} gave {score} for {row.record.origin}.")
        return scores

    def score(self, rollout: Batch, logged: bool = True) -> Batch:
        kept = self.sheet
        kept.counted["tokens"] += rollout.token_count
        self.sheet = kept if logged else StepMetrics()
        responses = [self.template.response_text(row) for row in rollout.rows]
        scores = self.scores(rollout.rows, responses)
        for row, response, score in zip(rollout.rows, responses, scores, strict=True):
            self.sheet.samples.append({"prompt": row.record.prompt, "response": response, "reward": score})
        self.log(**describe(rollout, responses, scores))
        self.sheet = kept
        scored = [index for index, score in enumerate(scores) if score is not None]
        if len(scored) < len(scores):
            logger.warning("The reward gave some rows no score. They are left out, and counted as `unscored`.")
        return rollout.select(scored).with_rows(scores=torch.tensor([scores[index] for index in scored]))

    def update(
        self,
        batch: Batch,
        *,
        unless: Callable[[Statistics], bool] | None = None,
        pretraining: Loss = cross_entropy,
        **losses: Loss,
    ) -> Statistics:
        with self.ranks.clock.phase("updating"):
            statistics = self._update(batch, unless, pretraining, losses)
            if self.ranks.device.type == "cuda":
                torch.cuda.synchronize()  # or the optimizer's time would count towards the next phase
        return statistics

    def _update(
        self, batch: Batch, unless: Callable[[Statistics], bool] | None, pretraining: Loss, losses: dict[str, Loss]
    ) -> Statistics:
        # Two names for one role, as with a value head, share one pass.
        own_losses: dict[str, list[Loss]] = defaultdict(list)
        for name, loss in losses.items():
            own_losses["policy" if getattr(self, name) is self.policy else name].append(loss)
        head_alone = "policy" in own_losses and "policy" not in losses
        if head_alone:
            own_losses["policy"].append(_hold_trunk_still)
        self.learners["policy"].decays = not head_alone
        learners = {name: self.learners[name] for name in own_losses}
        statistics = _added(
            [learners[name].backward(batch, partial(_joint_loss, own)) for name, own in own_losses.items()]
        )
        if (corpus := self.inputs.corpus) and self.config.pretrain and "policy" in losses:
            weighted = partial(_pretraining_loss, pretraining, self.config.pretrain.coef)
            statistics = _added([statistics, learners["policy"].backward(corpus.next(len(batch)), weighted)])
        rates = [learner.lr for learner in learners.values()]
        finite = math.isfinite(statistics["loss"])
        applied, norms = step_together(list(learners.values()), finite and not (unless and unless(statistics)))
        self.sheet.counted["skipped_updates"] += not applied
        self.log(**statistics)
        for (name, learner), rate, norm in zip(learners.items(), rates, norms, strict=True):
            prefix = "" if name == "policy" else f"{name}_"
            self.sheet.averaged.setdefault(f"{prefix}lr", [rate])  # that of the step's first update
            if math.isfinite(norm):
                self.log(**{f"{prefix}grad_norm": norm})
            if learner.loss_scale:
                self.log(**{f"{prefix}loss_scale": learner.loss_scale.value})
                self.sheet.counted[f"{prefix}overflows"] += not math.isfinite(norm)
                learner.loss_scale.adjust(overflowed=not math.isfinite(norm))
        # An overflow in fp16 is routine, and the loss scale answers it. Nothing else that is not finite will heal.
        overflowed = [
            learner for learner, norm in zip(learners.values(), norms, strict=True) if not math.isfinite(norm)
        ]
        if not all(learner.loss_scale for learner in overflowed) or not (finite or overflowed):
            raise RunError(
                f"The loss ({statistics['loss']:.4g}) or its gradient is not finite, so training stopped before the "
                "update. Lower optimizer.lr" + ", and check the scale of the reward" * bool(self.config.reward) + "."
            )
        return statistics


def _hold_trunk_still(outputs: Any, batch: Batch) -> dict[str, torch.Tensor]:
    """Every weight gets a gradient, as ZeRO expects, and all but the value head's is zero."""
    outputs.hidden.register_hook(torch.zeros_like)
    return {"loss": outputs.log_probs.sum() * 0}


def _pretraining_loss(loss: Loss, coef: float, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
    value = loss(outputs, batch)["loss"]
    return {"loss": coef * value, "pretrain_loss": value}


def _joint_loss(losses: list[Loss], outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
    return _added([loss(outputs, batch) for loss in losses])


def _added(terms: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: sum(term[name] for term in terms if name in term) for term in terms for name in term}
