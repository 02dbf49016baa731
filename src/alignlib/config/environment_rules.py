"""How `environment` bears on the other settings: refusals and warnings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from alignlib.config.config import Components, Config
from alignlib.core.endpoint import check_url
from alignlib.core.errors import Problem
from alignlib.environments.settings import KEYS_OF_KIND, SourceSettings
from alignlib.rewards.episodes import EnvironmentAlone


def environment_contradictions(config: Config, components: Components) -> Iterator[Problem]:
    environment, sections = config.environment, components.algorithm.sections
    if not environment:
        if isinstance(components.reward, EnvironmentAlone) and "environment" not in config.tree:
            yield Problem("reward.name", "reward=environment needs one. Choose an environment, or another reward.")
        return
    if "sampling" in sections and not config.learns_from("reward"):
        yield Problem(
            "environment",
            f"algorithm={config.tree['algorithm']['name']} cannot learn from episodes. "
            "Use ppo, grpo, rloo, rft or on-policy-kd, or remove environment.",
        )
    if config.data.formatted:
        yield Problem("data.formatted", "An episode is rendered anew for each turn, so remove data.formatted.")
    if config.data.too_long != "drop":
        yield Problem("data.too_long", "An episode's prompt cannot be cut. Set data.too_long=drop.")
    if config.eval.sampling.beams > 1:
        yield Problem("eval.sampling.beams", "Beam search cannot play episodes. Set eval.sampling.beams=1.")
    for key, source in environment.sources():
        if source.url:
            try:
                check_url(key, re.sub("^ws", "http", source.url) if source.name == "openenv" else source.url)
            except Problem as problem:
                yield problem


def environment_keys_without_effect(config: Config) -> Iterator[tuple[str, str]]:
    """Each such key, with the reason."""
    if not (environment := config.environment):
        return
    default = SourceSettings()
    for key, source in environment.sources():
        for name in (each.name for each in fields(default) if each.name not in ("name", "tools")):
            if getattr(source, name) != getattr(default, name) and name not in KEYS_OF_KIND[source.name]:
                yield f"{key}.{name}", f"{key}.name is {source.name}"
        if source.token_variable and source.name == "mcp" and not source.url:
            yield f"{key}.token_variable", f"{key}.url is not set"
    if environment.choices and environment.name != "by-column":
        yield "environment.choices", "environment.name is not by-column"
    if environment.fixed_order and config.generator.name == "vllm":
        yield "environment.fixed_order", "vLLM admits turns in its own order"
    if config.only_measures("environment") and config.tree["algorithm"]["name"] != "none" and not config.eval.metrics:
        yield (
            "environment",
            f"algorithm={config.tree['algorithm']['name']} plays no episodes, and eval.metrics is empty",
        )


def environment_warnings(config: Config, given: Mapping[str, Any]) -> Iterator[Problem]:
    if not (environment := config.environment):
        return
    is_named = "name" in (given.get("reward") or {})
    if environment.name in ("tools", "mcp") and "reward" in config.trainer_type.sections and not is_named:
        yield Problem(
            "reward",
            "No reward is set, and tools alone usually give none, so nothing may be learnt. Choose one with "
            "reward=NAME, or set reward=environment if the tools return an Observation with a reward.",
        )
    if config.eval.sampling.no_repeat_ngram:
        yield Problem(
            "eval.sampling.no_repeat_ngram",
            "eval.sampling.no_repeat_ngram keeps the model from repeating a tool call. Set it to 0.",
        )
