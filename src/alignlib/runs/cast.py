"""Which model plays which role. All of this is settled from configs and tokenizers, before any weights load."""

import logging
from dataclasses import dataclass

from alignlib.core.errors import UserError
from alignlib.models.loading import Blueprint
from alignlib.models.source import ModelSource
from alignlib.runs.config import ROLES, Config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cast:
    sources: dict[str, ModelSource]  # by config section, for those that name a model
    policy: Blueprint
    reference: Blueprint | None
    critic: Blueprint | None  # a separate one

    @property
    def context(self) -> float:
        """The longest row that every model which reads the policy's tokens can take."""
        return min(blueprint.source.context for blueprint in (self.policy, self.reference, self.critic) if blueprint)


def choose_cast(config: Config) -> Cast:
    named = {role: getattr(config, role) for role in ROLES}
    sources = {role: ModelSource(role, settings) for role, settings in named.items() if settings and settings.path}
    policy = sources["model"]
    for role in ("model", "reference", "critic"):
        if role in sources:
            _check_reads_policy_tokens(sources[role], policy)
    critic = _separate_critic(sources) if config.critic else None
    value_head = config.critic is not None and critic is None
    if value_head and not config.is_default("critic_optimizer"):
        raise UserError(
            "critic_optimizer has no effect here: the critic is a head on the policy, and shares its optimizer. "
            "Remove those keys, or set critic.path for a separate critic."
        )
    if config.critic:
        logger.info(
            f"Critic: {f'a separate model, from {critic.source.path}' if critic else 'a value head on the policy'}"
        )
    reference = Blueprint(sources.get("reference", policy), "lm") if config.reference else None
    return Cast(sources, Blueprint(policy, "lm-with-values" if value_head else "lm"), reference, critic)


def _check_reads_policy_tokens(source: ModelSource, policy: ModelSource) -> None:
    if not source.is_causal:
        kind = "an encoder-decoder" if source.config.is_encoder_decoder else f"a {source.config.model_type}"
        raise UserError(f"{source.key}.path: {source.path} is {kind} model. Choose a decoder-only one, such as gpt2.")
    if source is not policy and not source.shares_tokens_with(policy):
        raise UserError(
            f"{source.key}.path: {source.path} has another tokenizer than {policy.path}, and would misread its "
            "tokens. Choose a model of the same family."
        )


def _separate_critic(sources: dict[str, ModelSource]) -> Blueprint | None:
    if critic := sources.get("critic"):
        if critic.labels > 1:
            raise UserError(
                f"critic.path: {critic.path} has {critic.labels} outputs. A critic has one, or no head yet."
            )
        return Blueprint(critic, "critic")
    scorer = sources.get("reward_model")
    if scorer and scorer.is_causal and scorer.labels == 1 and scorer.shares_tokens_with(sources["model"]):
        return Blueprint(scorer, "critic")
    return None
