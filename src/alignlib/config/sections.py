"""The config's schema: which sections a run has, the dataclass of each, and its default values.

There is no fixed schema. The trainer's `sections`, the loss, the reward and the metrics each ask for what they use, so
a run has no keys of another algorithm.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from alignlib.config import built_ins  # noqa: F401
from alignlib.config.settings import CheckpointSettings, ExportSettings, LogSettings, TrainSettings
from alignlib.core.bounds import Natural
from alignlib.core.errors import Problem, suggest
from alignlib.core.registry import registered
from alignlib.core.trees import Tree, flatten, merged
from alignlib.data.settings import DataSettings, PretrainSettings
from alignlib.engines.settings import ParallelSettings
from alignlib.environments.settings import EnvironmentSettings
from alignlib.evaluation.settings import ALL_METRICS, MINILLM_LIMITS, EvalSettings
from alignlib.generation.settings import GeneratorSettings
from alignlib.models.settings import FrozenModelSettings, SamplingSettings, TeacherSettings, TrainedModelSettings
from alignlib.rewards.mix import Mix, part_schema

# The sections that name a registered class, with its kind in the registry.
COMPONENTS = {
    "algorithm": "trainer",
    "loss": "loss",
    "buffer": "buffer",
    "reward": "reward",
    "optimizer": "optimizer",
    "critic_optimizer": "optimizer",
}
# The sections that are plain settings.
SETTINGS: dict[str, type] = {
    "model": TrainedModelSettings,
    "reference": FrozenModelSettings,
    "critic": TrainedModelSettings,
    "reward_model": FrozenModelSettings,
    "teacher": TeacherSettings,
    "data": DataSettings,
    "pretrain": PretrainSettings,
    "parallel": ParallelSettings,
    "train": TrainSettings,
    "sampling": SamplingSettings,
    "generator": GeneratorSettings,
    "environment": EnvironmentSettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "export": ExportSettings,
    "log": LogSettings,
}
# The keys at the top level, with their types and defaults.
SCALARS: dict[str, tuple[Any, Any]] = {
    "seed": (Natural, 0),
    "output_dir": (str | None, None),
    "plugins": (list[str], []),
}
# Patterns of the sections whose keys are of the user's own choosing.
OPEN_SECTIONS = (
    r"reward\.parts",
    r"environment\.(choices|arguments)",
    r"parallel\.deepspeed",
    r"\w*optimizer\.schedule_options",
    r"data\.(template|image)_kwargs",
    r"teacher\.choices",
)
ROLES = ("model", "reference", "critic", "reward_model", "teacher")  # the sections that describe a model
ALWAYS = (
    "algorithm",
    "model",
    "data",
    "parallel",
    "train",
    "optimizer",
    "generator",
    "eval",
    "checkpoint",
    "export",
    "log",
)
FOR_METRICS = ("teacher", "reference", "reward")  # the sections that a metric may add to a run

# The component of a section for which neither the user nor the trainer names one.
DEFAULT_NAMES = {"algorithm": "ppo", "reward": "sentiment", "optimizer": "adamw", "critic_optimizer": "adamw"}

# Under MiniLLM's protocol no call could be made twice, so every metric samples episodes in this way.
EPISODE_DECODING = {"no_repeat_ngram": 0, "max_length": 2**31, "max_new_tokens": 512}

Wanted = dict[str, Mapping[str, Any]]  # sections, each with the values that the trainer prefers to its defaults


@dataclass(frozen=True)
class Schema:
    """The sections and top-level keys of one run."""

    types: dict[str, Any]
    defaults: Tree


def schema_for(given: Mapping[str, Any]) -> Schema:
    """The schema that follows from the components and metrics which `given` names."""
    trainer = _component("algorithm", given, {}, None)[1]
    wanted = _wanted_sections(given, trainer)
    parts = _reward_parts(given, wanted, trainer)
    if "reward" in wanted:
        rewards = [_component("reward", given, wanted["reward"], trainer)[1], *(kind for _, kind in parts.values())]
        wanted |= {role: {} for reward in rewards for role in reward.roles}
    types: dict[str, Any] = {}
    defaults: Tree = {}
    for section in filter(wanted.__contains__, COMPONENTS):
        name, types[section] = _component(section, given, wanted[section], trainer)
        preferred = _preferred_values(section, wanted[section], name, types[section])
        defaults[section] = {"name": name} | defaults_of(types[section]) | preferred
    for section in filter(wanted.__contains__, SETTINGS):
        types[section] = SETTINGS[section]
        defaults[section] = defaults_of(types[section]) | dict(wanted[section])
    if "environment" in wanted:
        defaults["eval"]["sampling"] = defaults["eval"]["sampling"] | EPISODE_DECODING
    defaults["eval"]["judged"] = defaults["eval"]["judged"] | _limits_set_on_purpose(given, "environment" in wanted)
    for label, (name, kind) in parts.items():
        defaults["reward"]["parts"][label] = {"name": name, "weight": 1.0} | defaults_of(kind)
    for key, (kind, default) in SCALARS.items():
        types[key], defaults[key] = kind, default
    return Schema(types, defaults)


def _limits_set_on_purpose(given: Mapping[str, Any], plays_episodes: bool) -> dict[str, int]:
    """The limits in `eval.sampling` that equal MiniLLM's, and so would later be taken for defaults."""
    chosen = flatten({"eval": given.get("eval")})
    if plays_episodes:
        chosen = flatten(EPISODE_DECODING, "eval.sampling.") | chosen
    return {name: usual for name, usual in MINILLM_LIMITS.items() if chosen.get(f"eval.sampling.{name}") == usual}


def sections_of(given: Mapping[str, Any]) -> set[str]:
    """The sections and top-level keys that a run of these settings uses."""
    return set(schema_for(given).types)


def with_defaults(tree: Tree) -> Tree:
    """A saved config, with any keys that a later release has added."""
    return merged(schema_for(tree).defaults, tree)


def defaults_of(kind: Any) -> Tree:
    """The default of each field of a dataclass, as plain values. A field without one is None."""
    values: Tree = {}
    for field in dataclasses.fields(kind):
        if field.init:
            value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            values[field.name] = None if value is dataclasses.MISSING else to_jsonable_python(value)
    return values


def metric_sections(given: Mapping[str, Any]) -> Iterator[str]:
    """The sections that the metrics of `eval.metrics` read."""
    known: Any = registered("metric")
    for name in _metric_names(given):
        if name == ALL_METRICS:
            yield from FOR_METRICS
        elif name in known:
            yield from getattr(known[name], "sections", ())
        else:
            raise Problem("eval.metrics", f"eval.metrics: {name} is not registered. {suggest(name, known)}")


def _metric_names(given: Mapping[str, Any]) -> list[str]:
    """`eval.metrics` as the user gave it, before it is validated."""
    section = given.get("eval")
    names = section.get("metrics") if isinstance(section, Mapping) else None
    if isinstance(names, str | int):
        return str(names).split(",")
    return list(map(str, names)) if isinstance(names, list) else []


def _wanted_sections(given: Mapping[str, Any], trainer: Any) -> Wanted:
    wanted: Wanted = {section: {} for section in ALWAYS}
    wanted |= trainer.sections
    optional = getattr(trainer, "optional_sections", ())
    wanted |= {
        section: {} for section in optional if section in given or (section == "reward" and has_environment(given))
    }
    if "loss" in wanted and not getattr(_component("loss", given, wanted["loss"], trainer)[1], "uses_reference", True):
        wanted.pop("reference", None)
    # `all` means the metrics that can be measured, so it adds only the roles that the user has named.
    takes_any = ALL_METRICS in _metric_names(given)
    for section in metric_sections(given):
        if section in given or not takes_any:
            wanted.setdefault(section, {})
    if has_environment(given):
        wanted["environment"] = {}
        if "reward" in wanted:
            wanted["reward"] = {"name": "environment"}
    return wanted


def has_environment(given: Mapping[str, Any]) -> bool:
    """Whether the settings have that section, which `environment=none` takes away again."""
    section = given.get("environment")
    return bool(section) and not (isinstance(section, Mapping) and section.get("name") == "none")


def _reward_parts(given: Mapping[str, Any], wanted: Wanted, trainer: Any) -> dict[str, tuple[str, Any]]:
    """The name and class of each part of a mixed reward, by label."""
    if "reward" not in wanted or _component("reward", given, wanted["reward"], trainer)[1] is not Mix:
        return {}
    section = given.get("reward")
    parts = (section.get("parts") if isinstance(section, Mapping) else None) or {}
    if not (isinstance(parts, Mapping) and all(isinstance(values, Mapping) for values in parts.values())):
        raise Problem(
            "reward.parts",
            "reward.parts must give each label its keys, as in {number: {weight: 1}, length: {weight: 0.1}}.",
        )
    return {label: part_schema(label, values) for label, values in parts.items()}


def _preferred_values(section: str, wanted: Mapping[str, Any], name: str, kind: type) -> Tree:
    """A trainer's values are for the component that it names. If it names none, they are for any."""
    usual = wanted.get("name", name)
    extends_usual = section == "buffer" and issubclass(kind, registered("buffer").get(usual, kind))
    if name != usual and not extends_usual:
        return {}
    return {key: value for key, value in wanted.items() if key != "name"}


def _component(section: str, given: Mapping[str, Any], wanted: Mapping[str, Any], trainer: Any) -> tuple[str, Any]:
    """The name and class of a section's component: the user's choice, the trainer's, or the usual one."""
    choices = known = registered(COMPONENTS[section])
    # Two families may each have a component of one name, as `hinge` and `ranking/hinge`.
    if family := getattr(trainer, f"{section}_family", None):
        suited = {key: each for key, each in known.items() if getattr(each, "family", family) == family}
        choices = {key.removeprefix(f"{family}/"): each for key, each in suited.items()}
    default = wanted.get("name", DEFAULT_NAMES.get(section, family if section == "buffer" else None))
    values, key = given.get(section), f"{section}.name"
    listed = ", ".join(sorted(choices))
    if default is None and not (isinstance(values, Mapping) and "name" in values):
        raise Problem(key, f"This algorithm has no default {section}, so set {section}=NAME. Choose from: {listed}.")
    name = str(values.get("name", default) if isinstance(values, Mapping) else default)
    if name in known and name not in choices:
        raise Problem(key, f"{section}={name} does not suit this algorithm. Choose from: {listed}.")
    if name not in choices:
        raise Problem(key, f"{section}={name} is not registered. {suggest(name, choices)}")
    return name, choices[name]
