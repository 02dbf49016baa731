"""Which model plays which role. All of this is settled from configs and tokenizers, before any weights load."""

import logging
from dataclasses import dataclass, fields, replace

from alignlib.config.config import ROLES, Config
from alignlib.core.errors import UserError
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.models.kernels.attention import PACKABLE
from alignlib.models.loading import ModelSpec, Task
from alignlib.models.settings import FrozenModelSettings, ModelSettings, TrainedModelSettings
from alignlib.models.source import ModelSource
from alignlib.training.job import Job

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolePlan:
    sources: dict[str, ModelSource]  # by config section, for those that name a model
    policy: ModelSpec
    reference: ModelSpec | None  # a separate one: the policy with its fresh adapter off needs none
    critic: ModelSpec | None  # a separate one
    teacher: ModelSpec | None

    @property
    def specs(self) -> list[ModelSpec]:
        return [spec for spec in (self.policy, self.reference, self.critic, self.teacher) if spec]

    def adopt(self, dialect: TokenizerChanges) -> None:
        """Every model that reads the policy's tokens gets the same new ones."""
        for spec in filter(lambda each: each is not self.teacher, self.specs):
            spec.source.adopt(dialect)
            if spec.trained and spec.trained.frozen_layers and spec.source.new_tokens:
                raise UserError(
                    f"{spec.source.key}.frozen_layers freezes the embeddings, so the template's new tokens could "
                    "not be learnt. Remove it, or choose a data.template that adds none."
                )
            _check_reads_tokens(spec.source, self.policy.source)

    def context(self, config: Config) -> float:
        """The longest row that every model which reads the policy's tokens in training can take."""
        readers = [self.policy, self.critic, self.teacher if config.algorithm.reads_teacher_logits else None]
        readers += [self.reference] * ("reference" in config.algorithm.sections)
        return min(spec.source.context for spec in readers if spec)


def choose_cast(config: Config, job: Job) -> RolePlan:
    named = {role: getattr(config, role) for role in ROLES}
    sources = {role: ModelSource(role, settings) for role, settings in named.items() if settings and settings.path}
    if job.only_reads:
        sources["model"] = ModelSource("model", _frozen(config.model, job.weights))
    policy = sources["model"]
    scores = config.algorithm.takes == "whole pairs" or (job.only_reads and policy.labels > 0)
    for role in ("model", "reference", "critic", "teacher"):
        if role in sources:
            _check_architecture(sources[role], config)
    task: Task = "reward" if scores else "lm"
    if task == "reward" and policy.labels > 1:
        raise UserError(
            f"model.path: {policy.path} has {policy.labels} outputs. A reward model has one, or no head yet."
        )
    critic = None if job.only_reads else _separate_critic(config, sources)
    value_head = config.critic is not None and critic is None and not job.only_reads
    for section in ("critic", "critic_optimizer") if value_head else ():
        if not config.is_default(section):
            raise UserError(
                f"{section} has no effect here: the critic is a head on the policy, and shares its settings. "
                "Remove those keys, or set critic.path for a separate critic."
            )
    if critic or value_head:
        logger.info(f"Critic: {f'a separate model, from {critic.path}' if critic else 'a value head on the policy'}")
    reference = _separate_reference(config, sources, job)
    for trained in filter(None, (policy, critic)):
        _check_trainable(trained)
    keeps_start = bool(config.reference and not reference and config.model.frozen_layers and config.half != "train")
    return RolePlan(
        sources,
        ModelSpec(
            policy, "lm-with-values" if value_head else task, config.seed, _whole(config, "optimizer"), keeps_start
        ),
        ModelSpec(reference, "lm") if reference else None,
        ModelSpec(critic, "critic", config.seed, _whole(config, "critic_optimizer")) if critic else None,
        ModelSpec(sources["teacher"], "lm") if "teacher" in sources else None,
    )


def _whole(config: Config, section: str) -> str | None:
    return None if getattr(config, section).elementwise else f"{section}={config.tree[section]['name']}"


def _check_trainable(source: ModelSource) -> None:
    settings, key, kind = source.settings, source.key, source.config.model_type
    if not isinstance(settings, TrainedModelSettings):
        return
    if settings.dropout and not source.dropout_keys:
        raise UserError(f"{key}.dropout: {kind} models have no dropout. Remove it.")
    if settings.frozen_layers and kind not in PACKABLE | {"t5", "mt5"}:
        raise UserError(f"{key}.frozen_layers does not know how the layers of {kind} models connect. Use LoRA instead.")
    if settings.frozen_layers and settings.frozen_layers >= source.depth:
        raise UserError(f"{key}.frozen_layers must leave one of the {source.depth} blocks of {source.path} to train.")


def _frozen(settings: ModelSettings, weights: str | None) -> FrozenModelSettings:
    frozen = FrozenModelSettings(**{field.name: getattr(settings, field.name) for field in fields(ModelSettings)})
    return replace(frozen, path=weights, revision=None, adapter=None, quantization="none") if weights else frozen


def _check_architecture(source: ModelSource, config: Config) -> None:
    if not (source.is_causal or (source.config.is_encoder_decoder and config.algorithm.encoder_decoders)):
        kind = "an encoder-decoder" if source.config.is_encoder_decoder else f"a {source.config.model_type}"
        raise UserError(
            f"{source.key}.path: {source.path} is {kind} model, which algorithm={config.tree['algorithm']['name']} "
            "cannot use. Choose a decoder-only one, such as gpt2."
        )


def _check_reads_tokens(source: ModelSource, policy: ModelSource) -> None:
    if source is not policy and not (source.is_causal == policy.is_causal and source.shares_tokens_with(policy)):
        raise UserError(
            f"{source.key}.path: {source.path} has another tokenizer than {policy.path}, and would misread its "
            "tokens. Choose a model of the same family."
        )


def _separate_reference(config: Config, sources: dict[str, ModelSource], job: Job) -> ModelSource | None:
    """By default the policy as it started, a saved adapter included."""
    own, policy = config.reference, config.model
    if own is None or own.path:
        return sources.get("reference")
    shares = policy.lora.rank or policy.frozen_layers
    if shares and config.is_default("reference") and not (config.stores_reference or job.only_reads):
        how = "its adapter off" if policy.lora.rank else "its trained layers as they started"
        logger.info(f"Reference: the policy with {how}")
        return None
    if job.only_reads and not job.weights:
        raise UserError("reference.path needs a value: the model to compare with.")
    quantization = policy.quantization if own.quantization == "none" else own.quantization
    inherited = replace(own, path=policy.path, revision=policy.revision, adapter=own.adapter or policy.adapter)
    return ModelSource("reference", replace(inherited, quantization=quantization))


def _separate_critic(config: Config, sources: dict[str, ModelSource]) -> ModelSource | None:
    own, scorer = config.critic, sources.get("reward_model")
    if critic := sources.get("critic"):
        if not critic.is_causal or not sources["model"].is_causal:
            raise UserError("The critic of an encoder-decoder is a head on its decoder. Remove critic.path.")
        if critic.labels > 1:
            raise UserError(
                f"critic.path: {critic.path} has {critic.labels} outputs. A critic has one, or no head yet."
            )
        return critic
    policy = sources["model"]
    if (
        own
        and scorer
        and scorer.is_causal
        and policy.is_causal
        and scorer.labels == 1
        and scorer.shares_tokens_with(policy)
    ):
        start = scorer.settings
        if start.adapter and own.lora.rank:
            raise UserError(
                "The critic goes on training reward_model.adapter, which has its own rank. Remove critic.lora.rank."
            )
        return ModelSource(
            "critic", replace(own, path=start.path, revision=start.revision, adapter=own.adapter or start.adapter)
        )
    return None
