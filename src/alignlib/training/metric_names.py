"""The names that a run may write to metrics.jsonl, worked out from its config alone.

Each built-in trainer, loss and metric lists its own. Those here are logged for it by the loop and the context. A name
counts if some setting of the run's components logs it, such as fp16's `loss_scale`, so that none is refused wrongly.
"""

from dataclasses import dataclass
from typing import Any

from alignlib.config.config import Config
from alignlib.core.clock import PHASES
from alignlib.core.registry import is_built_in, registered
from alignlib.engines.settings import ROUTING_NAMES
from alignlib.environments.statistics import BY_TOOL, EPISODE_NAMES
from alignlib.evaluation import rollouts
from alignlib.evaluation.evaluation import is_in_all
from alignlib.evaluation.metrics import Episodes
from alignlib.evaluation.passing import PassAtK
from alignlib.evaluation.settings import ALL_METRICS
from alignlib.generation import counts
from alignlib.generation.settings import SYNC_NAMES
from alignlib.losses.correction import MISMATCH_NAMES

EVAL = "eval/"
EVERY_STEP = ("loss", "tokens", "tokens_per_second", "skipped_updates", "peak_memory_gb", "seconds")
EACH_LEARNER = ("lr", "grad_norm", "loss_scale", "overflows", *ROUTING_NAMES)  # the critic's start with `critic_`
EACH_REWARD = ("reward", "unscored", "timed_out")  # for a part of a mix, each is followed by /LABEL


@dataclass(frozen=True)
class MetricNames:
    """What a run may log: the `known` names, and whatever its plugins add."""

    known: frozenset[str]
    open_prefix: str | None  # a plugin may log any name that starts with this
    has_tools: bool = False  # each has metrics in its own name

    @classmethod
    def of(cls, config: Config) -> "MetricNames":
        measured, rewards = _measured(config), _rewards(config)
        trainer, loss = config.trainer_type, config.component_types.get("loss")
        # A plugin that extends a built-in class inherits its list of names, but may log more.
        if not all(map(is_built_in, [trainer, *rewards, *([loss] if loss else [])])):
            return cls(frozenset(), open_prefix="")
        step, held_out = _logged_in_training(config, trainer, loss)
        held_out += [name for metric in filter(is_built_in, measured) for name in metric.result_names]
        if PassAtK in measured:
            held_out += [f"pass_at_{k}{end}" for k in config.eval.k for end in ("", "_sem")]
        known = frozenset([*step, *(EVAL + name for name in held_out)])
        return cls(
            known,
            open_prefix=None if all(map(is_built_in, measured)) and not config.eval.tasks else EVAL,
            has_tools=bool(config.environment),
        )

    def may_include(self, name: str) -> bool:
        if self.has_tools and name.removeprefix(EVAL).removeprefix("episodes/").startswith(BY_TOOL):
            return True
        return name in self.known or (self.open_prefix is not None and name.startswith(self.open_prefix))

    @staticmethod
    def measurer_of(name: str) -> str | None:
        """The built-in metric that logs this name, if `eval.metrics` lists it."""
        metrics: dict[str, Any] = {key: kind for key, kind in registered("metric").items() if is_built_in(kind)}
        return next((key for key, kind in metrics.items() if name in [EVAL + each for each in kind.result_names]), None)


def _logged_in_training(config: Config, trainer: Any, loss: Any) -> tuple[list[str], list[str]]:
    """The names in a step's line, and those in an evaluation's before they get their prefix."""
    terms = getattr(loss, "term_names", ())
    step = [*EVERY_STEP, *(f"seconds/{phase}" for phase in PHASES), *EACH_LEARNER, *trainer.step_names, *terms]
    held_out = [*trainer.evaluation_names, *(terms if trainer.evaluates_loss else ())]
    if "critic" in trainer.sections:
        step += [f"critic_{name}" for name in EACH_LEARNER]
    if "sampling" in trainer.sections:
        step += [*counts.NAMES, *MISMATCH_NAMES, *SYNC_NAMES]
    if "pretrain" in trainer.sections:
        step.append("pretrain_loss")
    if "job" in config.tree.get("buffer", {}) or config.generator.lag:
        step.append("staleness")
    if config.learns_from("reward"):
        parts = [f"{name}/{label}" for label in _parts(config) for name in EACH_REWARD]
        scored = ["tokens", *rollouts.DESCRIBED, *EACH_REWARD, *parts, *(EPISODE_NAMES if config.environment else ())]
        step, held_out = step + scored, held_out + scored
    if "reward" in step:
        step.append("reward_smoothed")
    return step, held_out


def _measured(config: Config) -> list[Any]:
    known, names = registered("metric"), config.eval.metrics
    chosen = [kind for name, kind in known.items() if name in names or (ALL_METRICS in names and is_in_all(kind))]
    return [kind for kind in chosen if kind is not Episodes or config.environment]


def _parts(config: Config) -> dict[str, Any]:
    reward = config.tree.get("reward", {})
    return reward["parts"] if reward.get("name") == "mix" else {}


def _rewards(config: Config) -> list[type]:
    whole = config.component_types.get("reward")
    return [whole, *(registered("reward")[part["name"]] for part in _parts(config).values())] if whole else []
