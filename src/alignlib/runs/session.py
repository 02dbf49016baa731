"""A run on one rank, with its models loaded: the object that trainers and rewards are handed."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from alignlib.core.batch import Batch, Record, Row
from alignlib.core.errors import RunError, UserError
from alignlib.core.ranks import Ranks
from alignlib.data.examples import as_batch
from alignlib.engines.layout import Layout
from alignlib.engines.learner import Learner, step_together
from alignlib.engines.optimizer import schedule
from alignlib.engines.role import Role
from alignlib.engines.settings import OptimizerSettings
from alignlib.evaluation.rollouts import describe
from alignlib.losses.base import Loss, Outputs
from alignlib.losses.language import cross_entropy
from alignlib.models.loading import Blueprint
from alignlib.models.settings import SamplingSettings
from alignlib.models.source import ModelSource
from alignlib.runs import stored_reference
from alignlib.runs.config import Config
from alignlib.runs.inputs import read_inputs
from alignlib.runs.job import Job
from alignlib.runs.stored_responses import Responder, Responses, name_of
from alignlib.trainers.base import OfflineTrainer, Statistics

logger = logging.getLogger(__name__)


@dataclass
class Sheet:
    """What one step or one evaluation has to report."""

    averaged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    counted: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    samples: list[dict[str, Any]] = field(default_factory=list)

    def metrics(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.averaged.items()} | self.counted


class Session:
    reference: Role
    critic: Role
    teacher: Role

    def __init__(self, config: Config, ranks: Ranks, job: Job | None = None) -> None:
        """Reads and checks all that can be, short of loading weights."""
        self.config, self.ranks, self.job = config, ranks, job or Job()
        self.steps_done = 0
        self.loss: Any = config.loss
        self.buffer: Any = config.buffer
        self.sheet = Sheet()
        inputs = self.inputs = read_inputs(config, self.job)
        if config.algorithm.validates and not (self.job.only_reads or inputs.data.held_out):
            raise UserError(
                "The schedule follows the loss on held-out rows. Set data.eval_path or data.eval_fraction, or keep the "
                "threshold fixed with algorithm.validate_every=null."
            )
        self.cast, self.template, self.data = inputs.cast, inputs.template, inputs.data
        train = config.train
        self.total_steps = train.max_steps or train.epochs * self.data.steps_per_epoch(train.batch_size)
        self._classifiers: dict[str, Role] = {}
        self._stored: stored_reference.StoredReference | None = None
        self._responses: list[Responses] = []
        self.blueprints = list(filter(self._stays, self.cast.blueprints))
        if config.reward:
            config.reward.prepare(self, self.data.columns)
        self.layout = Layout(config.parallel, self.blueprints, ranks, config.optimizer.clip_norm)
        if (
            "reward" in config.algorithm.sections
            and config.sampling
            and (config.sampling.top_k or config.sampling.top_p < 1)
        ):
            logger.warning(
                "With sampling.top_k or sampling.top_p the samples do not follow the policy, so the KL penalty is "
                "biased and may turn negative. Leave them at 0 and 1 for training."
            )
        self.learners: dict[str, Learner] = {}

    def _stays(self, blueprint: Blueprint) -> bool:
        """A model whose outputs are stored is loaded only to compute them, unless a metric reads it."""
        config, key = self.config, blueprint.source.key
        if self.job.only_reads or key in config.metric_sections:
            return True
        return {"reference": not config.stores_reference, "teacher": config.algorithm.reads_teacher_logits}.get(
            key, True
        )

    def load(self) -> None:
        config, cast = self.config, self.cast
        responders = () if self.job.only_reads else config.algorithm.responders
        if config.stores_reference and not self.job.only_reads:  # first, so that it has gone when the policy comes
            self.store_reference()
        if cast.teacher and cast.teacher in self.blueprints:
            self.teacher = self._load_role("teacher", cast.teacher, None)
        if cast.teacher and "teacher" in responders:
            self._store_responses("teacher", cast.teacher)
        if self.job.only_reads:
            self.policy = self._load_role("model", cast.policy, None)
        else:
            self.policy = self.critic = self._load_learner("policy", cast.policy, config.optimizer)
        if config.algorithm.reads_teacher_logits and not self.job.only_reads:
            self.policy.teacher = self.teacher
            self.policy.engine.network.width = len(cast.policy.source.tokenizer)
        if "policy" in responders:  # before any checkpoint is restored
            self._store_responses("policy", cast.policy)
        if cast.reference and cast.reference in self.blueprints:
            self.reference = self._load_role("reference", cast.reference, None)
        elif config.reference and not cast.reference:
            self.reference = replace(self.policy, adapter_off=True)
        if cast.critic and config.critic_optimizer:
            self.critic = self._load_learner("critic", cast.critic, config.critic_optimizer)
        for blueprint in self.blueprints:
            if blueprint.task == "classifier":
                self._classifiers[blueprint.source.key] = self._load_role("reward model", blueprint, None)

    def store_reference(self) -> None:
        algorithm, blueprint = self.config.algorithm, self.cast.reference
        assert isinstance(algorithm, OfflineTrainer) and blueprint

        precision = self.layout.place(blueprint).precision
        facts = self.ranks.on_main(lambda: stored_reference.identity(blueprint.source, precision, self.data))
        path = Path(algorithm.reference_file or stored_reference.usual_path(self.config.data, facts))
        self._stored = stored_reference.store_reference(
            path, facts, self.data, self.ranks, partial(self._briefly, "reference", blueprint)
        )

    def _store_responses(self, name: str, blueprint: Blueprint) -> None:
        template = self.inputs.teacher_template if name == "teacher" else self.template
        responder = Responder(self.config, self.inputs, self.ranks, blueprint.source, template)
        loaded: Any = (
            partial(nullcontext, getattr(self, name))
            if hasattr(self, name)
            else partial(self._briefly, name, blueprint)
        )
        self._responses.append(responder.responses(self.layout.place(blueprint).precision, loaded))

    @contextmanager
    def _briefly(self, name: str, blueprint: Blueprint) -> Iterator[Role]:
        role = self._load_role(name, blueprint, None)
        yield role
        role.engine.close()
        gc.collect()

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

    def fingerprints(self) -> dict[str, str]:
        """What the run starts from, by content, so that a file may move but not change."""
        sources = self.cast.sources | {
            each.source.key: each.source for each in self.blueprints if each.task == "classifier"
        }
        if self.cast.reference and self.config.reference and self.config.reference.adapter:
            sources["reference"] = self.cast.reference.source
        found = {"data": self.data.train.fingerprint} | {key: source.fingerprint for key, source in sources.items()}
        code = self.config.reward.fingerprint() if self.config.reward else None
        if self.inputs.corpus:
            found["pretrain"] = self.inputs.corpus.rows.fingerprint
        if self.config.algorithm.validates:
            found["the held-out rows"] = self.data.held_out_fingerprint
        return found | ({"reward": code} if code else {})

    def source(self, role: str) -> ModelSource:
        return self.cast.sources[role]

    def classifier(self, source: ModelSource) -> Callable[[Sequence[Sequence[int]]], torch.Tensor]:
        self.blueprints.append(Blueprint(source, "classifier"))
        return lambda rows: self._classifiers[source.key].classify(rows)

    def log(self, **metrics: Any) -> None:
        for name, value in metrics.items():
            self.sheet.averaged[name].append(float(value))

    def scores(self, records: Sequence[Record], responses: Sequence[str]) -> Sequence[float | None]:
        assert self.config.reward
        scores = self.config.reward(self, records, responses)
        for record, score in zip(records, scores, strict=True):
            if score is not None and not math.isfinite(score):
                raise RunError(f"reward={self.config.tree['reward']['name']} gave {score} for {record.origin}.")
        return scores

    def score(self, rollout: Batch) -> Batch:
        records = [row.record for row in rollout.rows]
        responses = [self.template.response_text(row) for row in rollout.rows]
        scores = self.scores(records, responses)
        for record, response, score in zip(records, responses, scores, strict=True):
            self.sheet.samples.append({"prompt": record.prompt, "response": response, "reward": score})
        self.log(**describe(rollout, responses, scores))
        self.sheet.counted["tokens"] += sum(map(len, rollout.rows))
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
        # Two names for one role, as with a value head, share one pass.
        own_losses: dict[str, list[Loss]] = defaultdict(list)
        for name, loss in losses.items():
            own_losses["policy" if getattr(self, name) is self.policy else name].append(loss)
        learners = {name: self.learners[name] for name in own_losses}
        statistics = _added(
            [learners[name].backward(batch, partial(_joint_loss, own)) for name, own in own_losses.items()]
        )
        if (corpus := self.inputs.corpus) and self.config.pretrain:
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

    def _load_learner(self, name: str, blueprint: Blueprint, settings: OptimizerSettings) -> Role:
        role = self._load_role(name, blueprint, settings)
        self.learners[name] = Learner(role, schedule(settings, self._total_updates()), settings.clip_norm)
        return role

    def _total_updates(self) -> int:
        if not self.buffer:
            return self.total_steps
        size = self.config.train.batch_size
        if not self.data.train.size:
            return self.total_steps * self.buffer.updates(size)
        epochs, steps = divmod(self.total_steps, self.data.steps_per_epoch(size))
        full, rest = divmod(self.data.train.size, size)
        return (epochs * full + steps) * self.buffer.updates(size) + (epochs * self.buffer.updates(rest) if rest else 0)

    def _load_role(self, name: str, blueprint: Blueprint, optimizer: OptimizerSettings | None) -> Role:
        source = blueprint.source
        logger.info(f"Loading the {name}: {source.path}")
        if not blueprint.packs:
            logger.warning(
                f"{source.config.model_type} models cannot run packed, so their rows are padded: slower, same results."
            )
        tokens = self.config.train.micro_batch_tokens or (1024 if self.ranks.device.type == "cpu" else 4096)
        engine = self.layout.start(blueprint, optimizer)
        if blueprint is self.cast.teacher:
            engine.network.width = len(source.tokenizer)
        return Role(blueprint, engine, self.ranks, tokens, self.config.sampling or SamplingSettings())


def _pretraining_loss(loss: Loss, coef: float, outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
    value = loss(outputs, batch)["loss"]
    return {"loss": coef * value, "pretrain_loss": value}


def _joint_loss(losses: list[Loss], outputs: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
    return _added([loss(outputs, batch) for loss in losses])


def _added(terms: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: sum(term[name] for term in terms if name in term) for term in terms for name in term}
