"""Which model plays which role. All of this is settled from configs and tokenizers, before any weights load."""

import logging
from dataclasses import dataclass, field, fields, replace

from alignlib.config.config import Components, Config
from alignlib.config.sections import ROLES
from alignlib.core.errors import UserError
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.models.loading import ModelSpec, Task
from alignlib.models.settings import FrozenModelSettings, ModelSettings, TrainedModelSettings
from alignlib.models.source import ModelSource
from alignlib.models.tokenizers import reads_tokens_of
from alignlib.trainers.base import Trainer
from alignlib.training.job import Job

logger = logging.getLogger(__name__)

Sources = dict[str, ModelSource]  # by config section


@dataclass(frozen=True)
class RolePlan:
    """The models of one job, and what each is used for. `Models` loads what this says."""

    sources: Sources  # of every section that names a model
    policy: ModelSpec
    reference: ModelSpec | None = None  # a separate one
    critic: ModelSpec | None = None  # a separate one; otherwise any critic is a value head on the policy
    teacher: ModelSpec | None = None
    policy_is_reference: bool = False  # the reference is the policy with its adapter off, or its top layers reset
    stores_reference: bool = False  # the reference's log-probabilities are computed beforehand
    responders: tuple[str, ...] = ()  # the roles that answer every prompt beforehand
    reads_teacher_logits: bool = False  # the policy's losses do
    not_resident: frozenset[str] = field(default_factory=frozenset)  # roles that are loaded briefly, or not at all

    @property
    def specs(self) -> list[ModelSpec]:
        """Every separate model but a reward's, the policy first."""
        return [spec for spec in (self.policy, self.reference, self.critic, self.teacher) if spec]

    @property
    def resident_specs(self) -> list[ModelSpec]:
        """The models that stay loaded for the whole job."""
        return [spec for spec in self.specs if spec.source.key not in self.not_resident]

    def adopt(self, changes: TokenizerChanges) -> None:
        """Gives the run's template and new tokens to every model that reads the policy's token ids."""
        policy = self.policy.source
        for spec in self.specs:
            if spec is self.teacher:
                continue
            source = spec.source
            source.adopt(changes)
            if spec.trained and spec.trained.frozen_layers and source.new_tokens:
                raise UserError(
                    f"{source.key}.frozen_layers freezes the embeddings, so the template's new tokens could "
                    "not be learnt. Remove it, or choose a data.template that adds none."
                )
            if not reads_tokens_of(source, policy):
                raise UserError(
                    f"{source.key}.path: {source.path} has another tokenizer than {policy.path}, and would misread its "
                    "tokens. Choose a model of the same family."
                )

    def context(self, trainer: Trainer) -> float:
        """The longest row that every model which reads the policy's tokens in training can take."""
        readers = [self.policy, self.critic]
        if trainer.reads_teacher_logits:
            readers.append(self.teacher)
        if "reference" in trainer.sections:
            readers.append(self.reference)
        return min(spec.source.context for spec in readers if spec)


def open_sources(config: Config) -> Sources:
    """A source for each section that names a model. Nothing is read until it is needed."""
    named = {role: getattr(config, role) for role in ROLES}
    if teacher := config.teacher:
        inherited = FrozenModelSettings(teacher.path, teacher.revision)
        for label, choice in teacher.choices.items():
            named[f"teacher.choices.{label}"] = FrozenModelSettings(choice.path) if choice.path else inherited
    return {role: ModelSource(role, settings) for role, settings in named.items() if settings and settings.path}


def plan_roles(config: Config, components: Components, job: Job, sources: Sources) -> RolePlan:
    """Decides the roles of a job, and refuses a model that cannot play its own."""
    if job.is_inference:
        return _for_inference(config, components.algorithm, job.weights, sources)
    roles = _for_training(config, components, sources)
    if job.name == "rollout":
        critic = replace(roles.critic, frozen=True) if roles.critic else None
        return replace(roles, policy=replace(roles.policy, frozen=True), critic=critic)
    if job.from_stored_rollouts:
        policy = replace(roles.policy, keeps_start=False)
        unused = {"reference", "teacher"} if components.algorithm.grades_samples else {"reference"}
        return replace(roles, policy=policy, policy_is_reference=False, not_resident=roles.not_resident | unused)
    return roles


def _for_training(config: Config, components: Components, sources: Sources) -> RolePlan:
    trainer, policy = components.algorithm, sources["model"]
    _check_architectures(sources, config, trainer)
    task = _policy_task(policy, scores=trainer.takes == "whole pairs")
    critic = _separate_critic(config, sources)
    if critic:
        logger.info(f"Critic: a separate model, from {critic.path}")
    elif config.critic:
        _check_value_head(config)
        logger.info("Critic: a value head on the policy")
        task = "lm-with-values"
    policy_is_reference = _policy_can_be_reference(config) and not components.stores_reference
    if policy_is_reference:
        how = "its adapter off" if config.model.lora.rank else "its trained layers as they started"
        logger.info(f"Reference: the policy with {how}")
    reference = None if policy_is_reference else _separate_reference(config, sources, policy)
    for trained in filter(None, (policy, critic)):
        _check_trainable(trained)
    # A model whose outputs are stored is loaded only to compute them, unless a metric reads it.
    stored = {
        "reference": components.stores_reference,
        "teacher": not (trainer.reads_teacher_logits or trainer.grades_samples),
    }
    whole_for = {name: _needs_whole_weights(config, components, name) for name in ("optimizer", "critic_optimizer")}
    keeps_start = policy_is_reference and config.model.frozen_layers > 0
    return RolePlan(
        sources,
        ModelSpec(policy, task, config.seed, whole_for["optimizer"], keeps_start),
        reference=ModelSpec(reference, "lm") if reference else None,
        critic=ModelSpec(critic, "critic", config.seed, whole_for["critic_optimizer"]) if critic else None,
        teacher=_loaded_teacher(config, sources),
        policy_is_reference=policy_is_reference,
        stores_reference=components.stores_reference,
        responders=trainer.responders,
        reads_teacher_logits=trainer.reads_teacher_logits,
        not_resident=frozenset(key for key in stored if stored[key]) - config.metric_sections,
    )


def _for_inference(config: Config, trainer: Trainer, weights: str | None, sources: Sources) -> RolePlan:
    """The policy is frozen, and has the `weights` of a trained model if there are any. There is no critic."""
    start, policy = sources["model"], ModelSource("model", _frozen(config.model, weights))
    sources = sources | {"model": policy}
    _check_architectures(sources, config, trainer)
    task = _policy_task(policy, scores=trainer.takes == "whole pairs" or policy.labels > 0)
    if config.reference and not (config.reference.path or weights):
        raise UserError("reference.path needs a value: the model to compare with.")
    reference = _separate_reference(config, sources, start)
    return RolePlan(
        sources,
        ModelSpec(policy, task, config.seed),
        reference=ModelSpec(reference, "lm") if reference else None,
        teacher=_loaded_teacher(config, sources),
    )


def _loaded_teacher(config: Config, sources: Sources) -> ModelSpec | None:
    is_loaded = config.teacher and not config.teacher.is_served and "teacher" in sources
    return ModelSpec(sources["teacher"], "lm") if is_loaded else None


def _frozen(settings: ModelSettings, weights: str | None) -> FrozenModelSettings:
    frozen = FrozenModelSettings(**{each.name: getattr(settings, each.name) for each in fields(ModelSettings)})
    return replace(frozen, path=weights, revision=None, adapter=None, quantization="none") if weights else frozen


def _policy_task(policy: ModelSource, scores: bool) -> Task:
    if scores and policy.labels > 1:
        raise UserError(
            f"model.path: {policy.path} has {policy.labels} outputs. A reward model has one, or no head yet."
        )
    return "reward" if scores else "lm"


def _needs_whole_weights(config: Config, components: Components, section: str) -> str | None:
    """The setting to blame, if the optimizer of this section cannot work on shards."""
    optimizer = getattr(components, section)
    return f"{section}={config.tree[section]['name']}" if optimizer and not optimizer.elementwise else None


def _check_architectures(sources: Sources, config: Config, trainer: Trainer) -> None:
    for role in ("model", "reference", "critic", "teacher"):
        source = None if role == "teacher" and not _loaded_teacher(config, sources) else sources.get(role)
        if source and (reason := source.architecture.why_refused):
            raise UserError(
                f"{source.key}.path: {source.path} cannot be used, since a token's state depends on later tokens or on "
                f"more than its ids ({reason}). Choose another model."
            )
        if not source or source.is_causal:
            continue
        if source.config.is_encoder_decoder and trainer.encoder_decoders:
            continue
        kind = "an encoder-decoder" if source.config.is_encoder_decoder else f"a {source.config.model_type}"
        raise UserError(
            f"{source.key}.path: {source.path} is {kind} model, which algorithm={config.tree['algorithm']['name']} "
            "cannot use. Choose a decoder-only one, such as gpt2."
        )


def _check_trainable(source: ModelSource) -> None:
    settings, key, kind = source.settings, source.key, source.config.model_type
    assert isinstance(settings, TrainedModelSettings)
    if settings.dropout and not source.dropout_keys:
        raise UserError(f"{key}.dropout: {kind} models have no dropout. Remove it.")
    for name in ("router_loss_coef", "freeze_router"):
        if getattr(settings, name) and not source.architecture.has_experts:
            raise UserError(f"{key}.{name}: {source.path} has no routers that transformers declares. Remove it.")
    if settings.train_vision and not source.takes_images:
        raise UserError(f"{key}.train_vision: {source.path} has no vision tower. Remove it.")
    if settings.frozen_layers and not source.architecture.freezes_layers:
        raise UserError(f"{key}.frozen_layers does not know how the layers of {kind} models connect. Use LoRA instead.")
    if settings.frozen_layers and settings.frozen_layers >= source.depth:
        raise UserError(f"{key}.frozen_layers must leave one of the {source.depth} blocks of {source.path} to train.")


def router_loss_coef(source: ModelSource, trainer: Trainer) -> float:
    """The weight of a trained role's balancing loss. transformers adds it only if the config asks for router logits."""
    assert isinstance(source.settings, TrainedModelSettings)
    if source.settings.router_loss_coef is not None:
        return source.settings.router_loss_coef
    config = source.config.get_text_config()
    if not (trainer.balances_experts and getattr(config, "output_router_logits", False)):
        return 0.0
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", 0.0)


def _check_value_head(config: Config) -> None:
    for section in ("critic", "critic_optimizer"):
        if section in config.tree and not config.is_default(section):
            raise UserError(
                f"{section} has no effect here: the critic is a head on the policy, and shares its settings. "
                "Remove those keys, or set critic.path for a separate critic."
            )


def _policy_can_be_reference(config: Config) -> bool:
    """Whether the policy keeps its starting weights, and the user has asked for nothing else of the reference."""
    keeps_its_start = config.model.lora.rank or config.model.frozen_layers
    return bool(config.reference and not config.reference.path and keeps_its_start and config.is_default("reference"))


def _separate_reference(config: Config, sources: Sources, start: ModelSource) -> ModelSource | None:
    """The model of `reference.path`, or by default the policy's `start`, a saved adapter included."""
    own, policy = config.reference, config.model
    if own is None or own.path:
        return sources.get("reference")
    quantization = policy.quantization if own.quantization == "none" else own.quantization
    inherited = replace(own, path=policy.path, revision=policy.revision, adapter=own.adapter or policy.adapter)
    return start.for_role("reference", replace(inherited, quantization=quantization))


def _separate_critic(config: Config, sources: Sources) -> ModelSource | None:
    """The model of `critic.path`, or by default a copy of the reward model, if that can read the policy's tokens."""
    own, policy, scorer = config.critic, sources["model"], sources.get("reward_model")
    if critic := sources.get("critic"):
        if not (critic.is_causal and policy.is_causal):
            raise UserError("The critic of an encoder-decoder is a head on its decoder. Remove critic.path.")
        if critic.labels > 1:
            raise UserError(
                f"critic.path: {critic.path} has {critic.labels} outputs. A critic has one, or no head yet."
            )
        return critic
    if not (own and scorer and scorer.is_causal and scorer.labels == 1 and reads_tokens_of(scorer, policy)):
        return None
    start = scorer.settings
    if start.adapter and own.lora.rank:
        raise UserError(
            "The critic goes on training reward_model.adapter, which has its own rank. Remove critic.lora.rank."
        )
    inherited = replace(own, path=start.path, revision=start.revision, adapter=own.adapter or start.adapter)
    return ModelSource("critic", inherited)
