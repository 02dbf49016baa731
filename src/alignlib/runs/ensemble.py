"""A run's models on one rank: which of them load, in what order, and what is stored in their place."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from alignlib.core.errors import UserError
from alignlib.core.ranks import Ranks
from alignlib.engines.layout import Layout
from alignlib.engines.learner import Learner
from alignlib.engines.optimizer import schedule
from alignlib.engines.role import Role
from alignlib.engines.settings import OptimizerSettings
from alignlib.models.loading import Blueprint
from alignlib.models.settings import SamplingSettings
from alignlib.models.source import ModelSource
from alignlib.runs import stored_reference
from alignlib.runs.config import Config
from alignlib.runs.inputs import read_inputs
from alignlib.runs.job import Job
from alignlib.runs.stored_responses import Responder, Responses
from alignlib.trainers.base import OfflineTrainer

logger = logging.getLogger(__name__)


class Ensemble:
    reference: Role
    critic: Role
    teacher: Role

    def __init__(self, config: Config, ranks: Ranks, job: Job | None = None) -> None:
        """Reads and checks all that can be, short of loading weights."""
        self.config, self.ranks, self.job = config, ranks, job or Job()
        self.buffer: Any = config.buffer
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
        if config.algorithm.reads_teacher_logits:
            self.policy.teacher = None if self.job.only_reads else self.teacher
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
        found |= {"reward": code} if code else {}
        return {key: value for key, value in found.items() if not self.config.only_measures(key)}

    def source(self, role: str) -> ModelSource:
        return self.cast.sources[role]

    def classifier(self, source: ModelSource) -> Callable[[Sequence[Sequence[int]]], torch.Tensor]:
        self.blueprints.append(Blueprint(source, "classifier"))
        return lambda rows: self._classifiers[source.key].classify(rows)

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
