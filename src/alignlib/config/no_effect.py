"""Keys that are set, and do nothing in this run.

They get a warning and not an error, since one experiment file serves many machines and jobs.
"""

import itertools
import os
from collections.abc import Iterator

from alignlib.config.config import Components, Config
from alignlib.config.environment_rules import environment_keys_without_effect
from alignlib.config.generator_rules import generator_keys_without_effect
from alignlib.config.sections import ROLES
from alignlib.config.settings import LogSettings
from alignlib.core.errors import Problem
from alignlib.evaluation.direction import known_direction
from alignlib.evaluation.settings import ALL_METRICS, EvalSettings
from alignlib.trainers.on_policy_kd import OnPolicyKD

KEYS_OF_METRICS = {
    ("exposure-bias", ALL_METRICS): ("exposure_length", "exposure_samples"),
    ("pass-at-k", "majority"): ("k", "samples", "pass_score"),
    ("lm-eval", ALL_METRICS): ("tasks", "task_shots", "task_limit"),
}


def keys_without_effect(config: Config, components: Components) -> Iterator[Problem]:
    """A warning for each."""
    trainer = components.algorithm
    yield from _parallel(config)
    yield from _best(config)
    yield from itertools.starmap(_no_effect, generator_keys_without_effect(config, components))
    yield from itertools.starmap(_no_effect, environment_keys_without_effect(config))
    for role in ROLES:
        if (settings := getattr(config, role)) and settings.revision and os.path.isabs(settings.path or ""):
            yield _no_effect(f"{role}.revision", f"{role}.path is a folder")
    for metrics, names in KEYS_OF_METRICS.items():
        if set(metrics) & set(config.eval.metrics):
            continue
        for name in names:
            if getattr(config.eval, name) != getattr(EvalSettings(), name):
                yield _no_effect(f"eval.{name}", f"eval.metrics does not list {metrics[0]}")
    if isinstance(trainer, OnPolicyKD) and not components.reward and trainer.reward_weight != OnPolicyKD.reward_weight:
        yield _no_effect("algorithm.reward_weight", "no reward is set")
    if config.log.project != LogSettings.project and not config.log.wandb:
        yield _no_effect("log.project", "log.wandb is off")


def _parallel(config: Config) -> Iterator[Problem]:
    parallel = config.parallel
    holders = [parallel, *filter(None, (getattr(config, role) for role in ROLES))]
    offloads = [getattr(holder, key, None) for holder in holders for key in ("offload_optimizer", "offload_params")]
    if parallel.nvme_path and "nvme" not in offloads:
        yield _no_effect("parallel.nvme_path", "nothing is offloaded to NVMe")
    if parallel.gather_for_sampling != "auto" and not any(holder.zero_stage in (3, "auto") for holder in holders):
        yield _no_effect("parallel.gather_for_sampling", "no model is sharded by ZeRO-3")


def _best(config: Config) -> Iterator[Problem]:
    metric, asked = config.checkpoint.best, config.checkpoint.best_is
    if asked and not metric:
        yield _no_effect("checkpoint.best_is", "checkpoint.best names no metric")
    elif asked and metric and known_direction(metric) not in (None, asked):
        yield Problem(
            "checkpoint.best_is",
            f"checkpoint.best_is={asked} keeps the {asked} {metric}, which is usually the worst. "
            "If that is not meant, set checkpoint.best_is=null.",
        )


def _no_effect(key: str, reason: str) -> Problem:
    return Problem(key, f"{key} has no effect, since {reason}.")
