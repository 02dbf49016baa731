"""A run's models on one rank, with their weights loaded."""

import gc
import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from alignlib.config.generator_rules import correction_of
from alignlib.core.batch import Batch
from alignlib.engines.advice import shortage, slow_sampling
from alignlib.engines.factory import EngineFactory
from alignlib.engines.learner import Learner
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.role import Role
from alignlib.environments.player import Player
from alignlib.generation.annotating import Annotator
from alignlib.generation.counts import DecodingCounts
from alignlib.generation.generator import Generator
from alignlib.generation.local import LocalGenerator
from alignlib.generation.rollouts import sample
from alignlib.generation.vllm.generator import Serving, VllmGenerator
from alignlib.models.loading import ModelSpec
from alignlib.models.settings import SamplingSettings
from alignlib.training.plan import RunPlan
from alignlib.training.roles import router_loss_coef
from alignlib.training.served_responses import ServedResponses
from alignlib.training.serving import weights_folder
from alignlib.training.stored_reference import StoredReference
from alignlib.training.stored_responses import StoredResponses

logger = logging.getLogger(__name__)


class Models:
    """The roles that a `RunPlan` names, and the stored outputs that take the place of some. It is empty until `load`.

    Use it as a context manager, which lets go of the weights, stops any servers, and removes their files and the
    engines'.
    """

    def __init__(self, plan: RunPlan, folder: Path | None = None) -> None:
        """`folder` is the job's, which vLLM needs for its logs."""
        self.plan, self.folder = plan, folder
        self.roles: dict[str, Role] = {}  # `policy`, and any `reference`, `critic` and `teacher`
        self.learners: dict[str, Learner] = {}  # for the roles that are trained
        self.generators: dict[str, Generator] = {}  # for the roles that write text
        self.decoding_counts = DecodingCounts()  # of them all
        self.stored_reference: StoredReference | None = None
        self.stored_responses: list[StoredResponses] = []  # the teacher's first
        self.annotator: Annotator | None = None  # of the policy's rollouts, where the sampler's numbers will not do
        self.player: Player | None = None  # of the policy's episodes
        self._engines = EngineFactory(plan.layout, plan.ranks)
        self._servers = ExitStack()

    def __enter__(self) -> "Models":
        return self

    def __exit__(self, *_: object) -> None:
        if self.player:
            self.player.close()
        self._servers.close()
        self._engines.close()
        # A role and its generator refer to each other, which would keep the weights until the next garbage collection.
        for role in self.roles.values():
            vars(role).pop("sampler", None)
        # So would this object and its plan: an error that jinja raised for a probe holds their frames in a cycle.
        self.annotator = None
        self.generators.clear()
        self.learners.clear()
        self.roles.clear()
        self.plan.reward_context.classifiers.clear()

    def load(self, leave_out: Collection[str] = ()) -> None:
        """Loads every role, except a `reference` or a `teacher` that is in `leave_out`."""
        roles = self.plan.roles
        absent = {*roles.not_resident, *leave_out}
        self._warn_of_memory()
        if episodes := self.plan.episodes:
            self.player = Player(episodes.catalogue, episodes.reader, self.plan.episode_context, self.plan.ranks)
            self.player.connect()
        # Stored outputs are computed first, so that the model behind them is freed before the policy loads.
        if roles.stores_reference:
            self.store_reference()
        if roles.teacher and "teacher" not in absent:
            self.roles["teacher"] = self._load_role("teacher", roles.teacher)
        if roles.teacher and "teacher" in roles.responders:
            self._store_responses("teacher", roles.teacher)
        elif "teacher" in roles.responders:
            self.stored_responses.append(ServedResponses(self.plan))
            logger.info(f"The teacher's responses are in {self.stored_responses[-1].path}")
        policy = self._load_policy()
        if "policy" in roles.responders:  # as it starts, before any checkpoint is restored
            self._store_responses("policy", roles.policy)
        if roles.reference and "reference" not in absent:
            self.roles["reference"] = self._load_role("reference", roles.reference)
        elif roles.policy_is_reference:
            # The output of frozen layers is reused only between passes over the same micro-batches.
            tokens = policy.micro_batch_tokens if roles.policy.keeps_start else self.plan.layout.passes.scoring_tokens
            reference = replace(policy, at_start=True, micro_batch_tokens=tokens)
            self.roles["reference"] = self._with_generator("reference", reference)
        if roles.critic and self.plan.components.critic_optimizer:
            self._load_trained("critic", roles.critic, self.plan.components.critic_optimizer, idle_steps=0)
        reward = self.plan.reward_context
        for spec in reward.classifier_specs:
            reward.classifiers[spec.source.key] = self._load_role("reward model", spec)
        if "policy" in self.generators and not roles.responders:
            self._choose_sampler(policy)

    def prepare_generator(self) -> None:
        """Starts any servers. Call it once the policy has the weights that it will sample with."""
        if "policy" in self.generators:
            self.generators["policy"].prepare()

    def _choose_sampler(self, policy: Role) -> None:
        """Has vLLM sample for the policy if the run says so, and the trainer go over what it did not sample itself."""
        plan, local = self.plan, self.generators["policy"]
        assert isinstance(local, LocalGenerator)
        local.player = self.player
        if plan.served:
            self.generators["policy"] = self._servers.enter_context(self._served("policy"))
        correction = correction_of(plan.config, plan.components)
        if plan.job.name != "generate" and (plan.served or plan.config.generator.lag or correction.kind != "none"):
            self.annotator = Annotator(policy, correction, plan.reward_context.progress.log_in_training)
        policy.sampler = self._sample

    def _sample(self, prompts: Batch, settings: SamplingSettings, teacher_mix: float) -> Batch:
        return self.received(sample(self.generators["policy"], prompts, settings, teacher_mix), settings)

    def received(self, rollout: Batch, settings: SamplingSettings) -> Batch:
        """A rollout from the policy's generator, with its episodes checked and any columns of the trainer's own."""
        if self.player:
            self.player.watch(rollout.rows)
        return self.annotator(rollout, settings) if self.annotator else rollout

    def _served(self, name: str) -> closing[VllmGenerator]:
        plan, local = self.plan, self.generators[name]
        assert self.folder and isinstance(local, LocalGenerator)
        settings, sampling, longest = plan.config.generator, plan.config.sampling, 0
        if sampling and not plan.job.is_inference:
            wanted = plan.example_lengths.longest_prompt + sampling.max_new_tokens
            longest = int(min(wanted, local.role.spec.source.context))
        if self.player:
            longest = plan.episode_context
        log = plan.reward_context.progress.log_in_training
        serving = Serving(settings, self.folder / "logs", weights_folder(settings, self.folder), longest, log)
        return closing(VllmGenerator(local, self.learners.get(name), serving))

    def _warn_of_memory(self) -> None:
        estimate = self.plan.layout.estimate
        if warning := shortage(estimate):
            logger.warning(warning)
        elif estimate.hardware.device_type == "cuda":
            for warning in slow_sampling(estimate):
                logger.warning(warning)

    def store_reference(self) -> None:
        """Reads the reference's log-probabilities from their file, which is computed if it does not exist."""
        spec = self.plan.roles.reference
        assert spec
        stored = self.stored_reference = StoredReference(self.plan, spec, partial(self._borrowed, "reference", spec))
        verb = "read from" if stored.was_complete else "stored in"
        logger.info(f"Reference: its log-probabilities are {verb} {stored.path}")

    def _store_responses(self, name: str, spec: ModelSpec) -> None:
        stored = StoredResponses(self.plan, spec, partial(self._answering, name, spec))
        self.stored_responses.append(stored)
        logger.info(f"The responses of {spec.source.path} are in {stored.path}")

    @contextmanager
    def _answering(self, name: str, spec: ModelSpec) -> Iterator[Role]:
        """A role that is to answer every prompt. Any servers for it run only during the block."""
        with self._borrowed(name, spec) as role, ExitStack() as stack:
            if name in self.plan.served:
                stack.callback(setattr, role, "sampler", role.sampler)
                role.sampler = partial(sample, stack.enter_context(self._served(name)))
            yield role

    @contextmanager
    def _borrowed(self, name: str, spec: ModelSpec) -> Iterator[Role]:
        """The role if it is resident, and otherwise one that is loaded for the length of the block."""
        if name in self.roles:
            yield self.roles[name]
            return
        role = self._load_role(name, spec)
        yield role
        del self.generators[name]
        role.engine.close()
        gc.collect()

    def _load_policy(self) -> Role:
        plan, roles = self.plan, self.plan.roles
        idle_steps = plan.trainer.idle_steps if roles.critic else 0  # a value head learns in them, with the policy
        policy = self._load_trained("policy", roles.policy, plan.components.optimizer, idle_steps)
        if roles.reads_teacher_logits:
            policy.teacher = self.roles["teacher"]
        if plan.trainer.reads_teacher_logits:  # then the padding of its vocabulary was never trained
            policy.engine.network.width = len(roles.policy.source.tokenizer)
        return policy

    def _load_trained(self, name: str, spec: ModelSpec, optimizer: OptimizerSettings, idle_steps: int) -> Role:
        """A role that training changes, with its learner unless this job only runs it."""
        role = self.roles[name] = self._load_role(name, spec, optimizer if spec.learns else None)
        if spec.learns:
            role.router_loss_coef = router_loss_coef(spec.source, self.plan.trainer)
            updates = self.plan.updates_in(self.plan.total_steps) - self.plan.updates_in(idle_steps)
            self.learners[name] = Learner(role, optimizer, updates)
        return role

    def _load_role(self, name: str, spec: ModelSpec, optimizer: OptimizerSettings | None = None) -> Role:
        plan, source = self.plan, spec.source
        logger.info(f"Loading the {name}: {source.path}")
        if not spec.packs:
            logger.warning(
                f"{source.config.model_type} models cannot run packed, so their rows are padded: slower, same results. "
                f"The reason: {source.architecture.why_slow.rstrip('.')}."
            )
        engine = self._engines.start(spec, optimizer)
        if spec is plan.roles.teacher and not plan.trainer.grades_samples:
            engine.network.width = len(source.tokenizer)
        tokens = plan.layout.passes.tokens_of(spec)
        role = Role(spec, engine, plan.ranks, tokens, plan.config.sampling or SamplingSettings())
        return self._with_generator(name, role) if spec.generates else role

    def _with_generator(self, name: str, role: Role) -> Role:
        layout = self.plan.layout
        gpu_kernels = layout.uses_gpu_kernels(role.spec)
        self.generators[name] = LocalGenerator(role, layout.estimate.cache_tokens, self.decoding_counts, gpu_kernels)
        role.sampler = partial(sample, self.generators[name])
        return role
