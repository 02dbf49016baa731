"""A run's models on one rank: which of them load, in what order, and what is stored in their place."""

import gc
import hashlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from alignlib.config.config import COMPONENTS, Config
from alignlib.core.batch import Record
from alignlib.core.errors import Tolerance, UserError
from alignlib.data.files import Malformed
from alignlib.data.schemas import Item
from alignlib.distributed.ranks import Ranks
from alignlib.engines.layout import Layout
from alignlib.engines.learner import Learner
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.role import Role
from alignlib.generation.stopping import extra_stop_tokens
from alignlib.models.loading import ModelSpec
from alignlib.models.settings import SamplingSettings
from alignlib.models.source import ModelSource
from alignlib.store.checkpoint import Checkpoint
from alignlib.trainers.base import OfflineTrainer, OnPolicyTrainer
from alignlib.training import stored_reference
from alignlib.training.job import Job
from alignlib.training.plan import read_inputs
from alignlib.training.step_metrics import StepMetrics
from alignlib.training.stored_responses import Responder, Responses

logger = logging.getLogger(__name__)

SAMPLED_RECORDS = 256


def only_rolls_out(key: str) -> bool:
    """Whether a fingerprint is of something that a training job on stored experience does not have."""
    return key.startswith(("reward", "reference"))


def _plugin_file(component: object) -> Path | None:
    module = type(component).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file and module.partition(".")[0] not in ("alignlib", "__main__") else None


class Models:
    reference: Role
    critic: Role
    teacher: Role

    def __init__(self, config: Config, ranks: Ranks, job: Job | None = None, tolerant: Tolerance = nullcontext) -> None:
        """Reads and checks all that can be, short of loading weights."""
        self.config, self.ranks, self.job = config, ranks, job or Job()
        self.buffer: Any = config.buffer
        inputs = self.inputs = read_inputs(config, self.job, tolerant)
        with tolerant():
            if config.algorithm.validates and not (self.job.only_reads or inputs.data.held_out):
                raise UserError(
                    "The schedule follows the loss on held-out rows. Set data.eval_path or data.eval_fraction, or keep "
                    "the threshold fixed with algorithm.validate_every=null."
                )
        self.cast, self.template, self.data = inputs.cast, inputs.template, inputs.data
        train = config.train
        self.total_steps = train.max_steps or train.epochs * self.data.steps_per_epoch(config.step_size)
        self.steps_done, self.sheet = 0, StepMetrics()
        self._classifiers: dict[str, Role] = {}
        self._stored: stored_reference.StoredReference | None = None
        self._responses: list[Responses] = []
        if self.job.name == "rollout":
            self._freeze_trained_roles()
        self.specs = list(filter(self._stays, self.cast.specs))
        if config.reward and not self.learns_only:
            with tolerant():
                config.reward.prepare(self, self.data.columns)
        for settings in filter(None, (config.sampling, config.eval.sampling)):
            with tolerant():
                extra_stop_tokens(settings, self.template.tokenizer)
        with tolerant():
            self.layout = Layout(config.parallel, self.specs, ranks, config.optimizer.clip_norm)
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

    @property
    def learns_only(self) -> bool:
        """Whether another job makes the experience, and so holds the reward and the reference."""
        return self.config.half == "train" and self.job.name == "train"

    @property
    def micro_batch_tokens(self) -> int:
        return self.config.train.micro_batch_tokens or (1024 if self.ranks.device.type == "cpu" else 4096)

    @property
    def max_new_tokens(self) -> int:
        return (self.config.sampling or self.config.eval.sampling).max_new_tokens

    def _freeze_trained_roles(self) -> None:
        def weights(role: str) -> Iterator[tuple[str, torch.Tensor]]:
            saved = self._frozen_at.tensors(role, only="weight") if self._frozen_at else ()
            return ((name, weight) for name, _, weight in saved)

        trained = {role: spec for role in ("policy", "critic") if (spec := getattr(self.cast, role))}
        self.cast = replace(
            self.cast, **{role: replace(each, frozen_at=partial(weights, role)) for role, each in trained.items()}
        )

    def _stays(self, spec: ModelSpec) -> bool:
        """A model whose outputs are stored is loaded only to compute them, unless a metric reads it."""
        config, key = self.config, spec.source.key
        if self.learns_only and key == "reference":
            return False
        if self.job.only_reads or key in config.metric_sections:
            return True
        return {"reference": not config.stores_reference, "teacher": config.algorithm.reads_teacher_logits}.get(
            key, True
        )

    def load(self, frozen_at: Checkpoint | None = None) -> None:
        """A rollout job runs the trained roles as they are in `frozen_at`, or as they start."""
        config, cast = self.config, self.cast
        self._frozen_at = frozen_at
        responders = () if self.job.only_reads else config.algorithm.responders
        if config.stores_reference and not self.job.only_reads:  # first, so that it has gone when the policy comes
            self.store_reference()
        if cast.teacher and cast.teacher in self.specs:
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
        if cast.reference and cast.reference in self.specs:
            self.reference = self._load_role("reference", cast.reference, None)
        elif config.reference and not (cast.reference or self.learns_only):
            self.reference = replace(self.policy, at_start=True)
        if cast.critic and config.critic_optimizer:
            self.critic = self._load_learner("critic", cast.critic, config.critic_optimizer)
        for spec in self.specs:
            if spec.task == "classifier":
                self._classifiers[spec.source.key] = self._load_role("reward model", spec, None)

    def store_reference(self) -> None:
        algorithm, spec = self.config.algorithm, self.cast.reference
        assert isinstance(algorithm, OfflineTrainer) and spec

        precision = self.layout.place(spec).precision
        facts = self.ranks.on_main(lambda: stored_reference.identity(spec.source, precision, self.data))
        path = Path(algorithm.reference_file or stored_reference.usual_path(self.config.data, facts))
        self._stored = stored_reference.store_reference(
            path, facts, self.data, self.ranks, partial(self._briefly, "reference", spec)
        )

    def _store_responses(self, name: str, spec: ModelSpec) -> None:
        template = self.inputs.teacher_template if name == "teacher" else self.template
        responder = Responder(self.config, self.inputs, self.ranks, spec.source, template)
        loaded: Any = (
            partial(nullcontext, getattr(self, name)) if hasattr(self, name) else partial(self._briefly, name, spec)
        )
        self._responses.append(responder.responses(self.layout.place(spec).precision, loaded))

    @contextmanager
    def _briefly(self, name: str, spec: ModelSpec) -> Iterator[Role]:
        role = self._load_role(name, spec, None)
        yield role
        role.engine.close()
        gc.collect()

    def fingerprints(self) -> dict[str, str]:
        """What the run starts from, by content, so that a file may move but not change."""
        sources = self.cast.sources | {each.source.key: each.source for each in self.specs if each.task == "classifier"}
        if self.cast.reference and self.config.reference and self.config.reference.adapter:
            sources["reference"] = self.cast.reference.source
        sources = {key: source for key, source in sources.items() if not (self.learns_only and only_rolls_out(key))}
        found = {"data": self.data.train.fingerprint} | {key: source.fingerprint for key, source in sources.items()}
        code = self.config.reward.fingerprint() if self.config.reward and not self.learns_only else None
        if self.inputs.corpus:
            found["pretrain"] = self.inputs.corpus.rows.fingerprint
        if self.config.algorithm.validates:
            found["the held-out rows"] = self.data.held_out_fingerprint
        found |= {"reward": code} if code else {}
        for section in COMPONENTS:
            file = _plugin_file(getattr(self.config, section))
            if file and not (self.learns_only and only_rolls_out(section)):
                found[f"{section}.code"] = hashlib.sha256(file.read_bytes()).hexdigest()
        return {key: value for key, value in found.items() if not self.config.only_measures(key.partition(".")[0])}

    def some_records(self) -> list[Record]:
        return [example.rows[0].record for example in self.data.train.spare(SAMPLED_RECORDS, ("some",))]

    def references(self, record: Record) -> list[str]:
        settings = self.config.data
        for source in (*settings.train_sources, *settings.held_out_sources):  # each may have its own column names
            with suppress(Malformed):
                item = Item(
                    record.origin, record.columns, source.columns or settings.columns, settings.reads_as_written
                )
                if item.references:
                    return item.references
        return []

    def log(self, **metrics: Any) -> None:
        for name, value in metrics.items():
            self.sheet.averaged[name].append(float(value))

    def source(self, role: str) -> ModelSource:
        return self.cast.sources[role]

    def classifier(self, source: ModelSource) -> Callable[[Sequence[Sequence[int]]], torch.Tensor]:
        self.specs.append(ModelSpec(source, "classifier"))
        return lambda rows: self._classifiers[source.key].classify(rows)

    def _load_learner(self, name: str, spec: ModelSpec, settings: OptimizerSettings) -> Role:
        if not spec.learns:
            return self._load_role(name, spec, None)
        role = self._load_role(name, spec, settings)
        idle = self.config.algorithm.idle_steps if name == "policy" and self.cast.critic else 0
        self.learners[name] = Learner(role, settings, self._updates(self.total_steps) - self._updates(idle))
        return role

    def _updates(self, steps: int) -> int:
        """Those of the first steps, if no row goes unscored."""
        if not self.buffer:
            return steps
        algorithm, size = self.config.algorithm, self.config.step_size
        responses = algorithm.responses_per_prompt if isinstance(algorithm, OnPolicyTrainer) else 1
        if not self.data.train.size:
            return steps * self.buffer.updates(size * responses)
        epochs, more = divmod(steps, self.data.steps_per_epoch(size))
        full, rest = divmod(self.data.train.size, size)
        last = self.buffer.updates(rest * responses) if rest else 0
        return (epochs * full + more) * self.buffer.updates(size * responses) + epochs * last

    def _load_role(self, name: str, spec: ModelSpec, optimizer: OptimizerSettings | None) -> Role:
        source = spec.source
        logger.info(f"Loading the {name}: {source.path}")
        if not spec.packs:
            logger.warning(
                f"{source.config.model_type} models cannot run packed, so their rows are padded: slower, same results."
            )
        engine = self.layout.start(spec, optimizer)
        if spec is self.cast.teacher:
            engine.network.width = len(source.tokenizer)
        return Role(spec, engine, self.ranks, self.micro_batch_tokens, self.config.sampling or SamplingSettings())
