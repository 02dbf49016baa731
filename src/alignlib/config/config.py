"""From a tree of plain values to checked settings and components. Nothing heavy is imported."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic_core import to_jsonable_python

from alignlib.buffers.base import Buffer
from alignlib.buffers.disk import DiskBuffer
from alignlib.config import (
    built_ins,  # noqa: F401
    paths,
)
from alignlib.config.contradictions import contradictions
from alignlib.config.paths import ROLES
from alignlib.config.settings import CheckpointSettings, LogSettings, TrainSettings
from alignlib.config.unknown_keys import known_part
from alignlib.core import secrets
from alignlib.core.bounds import Natural
from alignlib.core.errors import Problems, UserError, first_line, suggest, under_key
from alignlib.core.registry import load_listed, registered
from alignlib.core.trees import Tree
from alignlib.core.validation import validated
from alignlib.data.settings import DataSettings, PretrainSettings
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.settings import ParallelSettings
from alignlib.evaluation.settings import ALL_METRICS, EvalSettings
from alignlib.losses.base import Loss
from alignlib.models.settings import FrozenModelSettings, SamplingSettings, TrainedModelSettings
from alignlib.rewards.base import Reward
from alignlib.rewards.mix import Mix, part_schema
from alignlib.trainers.base import OfflineTrainer, Trainer

COMPONENTS = {"algorithm": "trainer", "loss": "loss", "buffer": "buffer", "reward": "reward"}  # section: kind
COMPONENTS |= {"optimizer": "optimizer", "critic_optimizer": "optimizer"}
DEFAULT_TEACHERS = {"distilbert/distilgpt2": "openai-community/gpt2"}
ON_REQUEST = {"teacher": {}, "reference": {}, "reward": {"name": "sentiment"}}  # sections that a metric may add
SETTINGS: dict[str, type] = {
    "model": TrainedModelSettings,
    "reference": FrozenModelSettings,
    "critic": TrainedModelSettings,
    "reward_model": FrozenModelSettings,
    "teacher": FrozenModelSettings,
    "data": DataSettings,
    "pretrain": PretrainSettings,
    "parallel": ParallelSettings,
    "train": TrainSettings,
    "sampling": SamplingSettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "log": LogSettings,
}
SCALARS: dict[str, tuple[Any, Any]] = {  # type and default
    "seed": (Natural, 0),
    "output_dir": (str | None, None),
    "plugins": (list[str], []),
}
ALWAYS = ("algorithm", "model", "data", "parallel", "train", "optimizer", "eval", "checkpoint", "log")


@dataclass
class Config:
    tree: Tree  # every key with its value, as config.yaml holds it
    algorithm: Trainer
    model: TrainedModelSettings
    data: DataSettings
    parallel: ParallelSettings
    train: TrainSettings
    optimizer: OptimizerSettings
    eval: EvalSettings
    checkpoint: CheckpointSettings
    log: LogSettings
    seed: int
    output_dir: str | None
    plugins: list[str]
    # These exist where the algorithm or its reward asks for them.
    loss: Loss | None = None
    buffer: Buffer | None = None
    reward: Reward | None = None
    sampling: SamplingSettings | None = None
    reference: FrozenModelSettings | None = None
    critic: TrainedModelSettings | None = None
    reward_model: FrozenModelSettings | None = None
    teacher: FrozenModelSettings | None = None
    pretrain: PretrainSettings | None = None
    critic_optimizer: OptimizerSettings | None = None

    @property
    def stores_reference(self) -> bool:
        algorithm = self.algorithm
        return isinstance(algorithm, OfflineTrainer) and bool(algorithm.precompute or algorithm.reference_file)

    @property
    def step_size(self) -> int:
        """The examples of a step."""
        return self.train.batch_size * self.algorithm.batches_per_step

    @property
    def half(self) -> str:
        """Which part of each step this job does: `rollout`, `train` or `both`."""
        return self.buffer.job if isinstance(self.buffer, DiskBuffer) else "both"

    @property
    def metric_sections(self) -> set[str]:
        return set(_metric_sections(self.tree))

    def only_measures(self, section: str) -> bool:
        """Whether a role is there for the metrics alone, so that training does not depend on it."""
        owner = "reward" if section == "reward_model" else section
        return owner in ON_REQUEST and owner not in self.algorithm.sections

    def is_default(self, section: str) -> bool:
        others = {key: value for key, value in self.tree.items() if key != section}
        return self.tree[section] == _shape(others)[1].get(section, _defaults(type(getattr(self, section))))


def build_config(given: Mapping[str, Any]) -> Config:
    """Fills in the defaults and resolves interpolations. One error lists every wrong key, value and path."""
    problems = Problems()
    with problems.noted():
        config = examine(given, problems)
    problems.refuse()
    return config


def examine(given: Mapping[str, Any], problems: Problems) -> Config:
    """Goes on past a mistake, with the default in its place. Raises only what it cannot go past."""
    load_listed(given.get("plugins"))
    schemas, defaults = _shape(given)
    tree = _resolved(known_part(given, defaults, [*COMPONENTS, *SETTINGS], problems), defaults, problems)
    if "teacher" in tree and not tree["teacher"]["path"]:
        tree["teacher"]["path"] = DEFAULT_TEACHERS.get(str(tree["model"]["path"]))
    paths.anchor(tree)
    for message in secrets.leaks(tree):
        problems.add(UserError(message))
    paths.check(tree, problems)
    built = {section: _built(section, schemas[section], tree, defaults, problems) for section in schemas}
    for section, value in built.items():  # as they were understood, so that "0.1" and 0.1 are one setting
        if section in SCALARS:
            tree[section] = value
        elif value is not None:
            tree[section] = tree[section] | _plain(value)
    if not all(built[section] for section in ALWAYS):
        problems.refuse()
    config = Config(tree=tree, **built)
    wrong = set(re.findall(r"^[\w.]*\w", "\n".join(map(str, problems.found)), re.M))
    for message in contradictions(config, ROLES):
        if not wrong & set(re.findall(r"[\w.]*\w", message)):  # or it may follow from a default that stands in
            problems.add(UserError(message), *{message.partition(".path needs")[0]} & set(ROLES))
    if not (getattr(config.loss, "uses_reference", True) or "reference" in config.metric_sections):
        config.reference = None  # a value has turned it off, such as loss.beta=0
    return config


def _resolved(given: Tree, defaults: Tree, problems: Problems) -> Tree:
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.merge(defaults, given), resolve=True)
    except OmegaConfBaseException as error:
        problems.add(UserError(f"{error.full_key}: {first_line(error)}"))
        *parents, last = str(error.full_key).partition("[")[0].split(".")
        holder = functools.reduce(lambda values, key: values.get(key) or {}, parents, given)
        if holder.pop(last, None) is None:
            problems.refuse()
        if last == "path":
            problems.broken.update(parents[:1])
        return _resolved(given, defaults, problems)
    return tree


def _built(section: str, schema: Any, tree: Tree, defaults: Tree, problems: Problems) -> Any:
    """With defaults for the keys that a message blames, or None if that does not help."""
    values, usual = tree[section], defaults[section]
    if section in COMPONENTS:
        values = {key: value for key, value in values.items() if key != "name"}
    while True:
        try:
            with under_key(section.removeprefix("critic_"), section):
                return validated(section, schema, values)
        except UserError as error:
            for line in str(error).splitlines():
                problems.add(UserError(line))
            if section in SCALARS:
                return usual
            named = re.findall(rf"(?:\b{section}| )\.(\w+)", str(error))
            blamed = {key: usual[key] for key in named if key in values and values[key] != usual[key]}
            if not blamed or "path" in blamed or "sources" in blamed:
                problems.broken.add(section)
            if not blamed:
                return None
            values = values | blamed


def as_one_job(tree: Tree) -> Tree:
    """The same experiment, where it was split into rollout jobs and training jobs."""
    whole = {"job": "both", "steps": 1, "folder": None}
    return tree | {"buffer": tree["buffer"] | whole} if "job" in tree.get("buffer", {}) else tree


def with_defaults(tree: Tree) -> Tree:
    """A saved config, with any keys that a later release has added."""
    filled: Any = OmegaConf.to_container(OmegaConf.merge(_shape(tree)[1], tree))
    return filled


def _shape(given: Mapping[str, Any]) -> tuple[dict[str, Any], Tree]:
    """The type of each section that this run has, and its default values."""
    trainer: Any = _component("algorithm", given, "ppo")[1]
    wanted: dict[str, Mapping[str, Any]] = {section: {} for section in ALWAYS} | {"algorithm": {"name": "ppo"}}
    wanted |= trainer.sections
    if "loss" in wanted:
        loss = _component("loss", given, wanted["loss"]["name"], trainer)[1]
        if not getattr(loss, "uses_reference", True):
            wanted.pop("reference", None)
    asked = [section for section in _metric_sections(given) if section in given or ALL_METRICS not in _metrics(given)]
    wanted = {section: ON_REQUEST[section] for section in asked} | wanted
    parts: dict[str, tuple[str, Any]] = {}
    if "reward" in wanted:
        reward: Any = _component("reward", given, wanted["reward"]["name"])[1]
        parts = _parts(given["reward"].get("parts") or {}) if reward is Mix else {}
        wanted |= {role: {} for each in (reward, *(schema for _, schema in parts.values())) for role in each.roles}
    schemas: dict[str, Any] = {}
    defaults: Tree = {}
    for section in filter(wanted.__contains__, [*COMPONENTS, *SETTINGS]):
        if section in COMPONENTS:
            name, schemas[section] = _component(section, given, wanted[section].get("name", "adamw"), trainer)
            # An algorithm's values are for the component that it names. Its learning rate is for any optimizer.
            usual = registered(COMPONENTS[section]).get(wanted[section].get("name", name), schemas[section])
            same = name == wanted[section].get("name", name) or (
                section == "buffer" and issubclass(schemas[section], usual)
            )
            preferred = {key: value for key, value in wanted[section].items() if same and key != "name"}
            defaults[section] = {"name": name} | _defaults(schemas[section]) | dict(preferred)
        else:
            schemas[section] = SETTINGS[section]
            defaults[section] = _defaults(schemas[section]) | dict(wanted[section])
    for label, (name, schema) in parts.items():
        defaults["reward"]["parts"][label] = {"name": name, "weight": 1.0} | _defaults(schema)
    for key, (schema, default) in SCALARS.items():
        schemas[key], defaults[key] = schema, default
    return schemas, defaults


def _parts(given: Any) -> dict[str, tuple[str, Any]]:
    if not (isinstance(given, Mapping) and all(isinstance(values, Mapping) for values in given.values())):
        raise UserError(
            "reward.parts must give each label its keys, as in {number: {weight: 1}, length: {weight: 0.1}}."
        )
    return {label: part_schema(label, values) for label, values in given.items()}


def _metrics(given: Mapping[str, Any]) -> list[str]:
    section = given.get("eval")
    names = section.get("metrics") if isinstance(section, Mapping) else None
    return names.split(",") if isinstance(names, str) else list(map(str, names)) if isinstance(names, list) else []


def _metric_sections(given: Mapping[str, Any]) -> Iterator[str]:
    known: Any = registered("metric")
    for name in _metrics(given):
        if name not in (*known, ALL_METRICS):
            raise UserError(f"eval.metrics: {name} is not registered. {suggest(name, known)}")
        yield from ON_REQUEST if name == ALL_METRICS else getattr(known[name], "sections", ())


def sections_of(given: Mapping[str, Any]) -> set[str]:
    """Those that a run of these settings uses."""
    return set(_shape(given)[0])


def _component(section: str, given: Mapping[str, Any], default: str, trainer: Any = None) -> tuple[str, type]:
    values = given.get(section)
    name = str(values.get("name", default)) if isinstance(values, Mapping) else default
    choices = known = registered(COMPONENTS[section])
    # Two families may each have a component of one name, as `hinge` and `ranking/hinge`.
    if family := getattr(trainer, f"{section}_family", None):
        suited = {key: each for key, each in known.items() if getattr(each, "family", family) == family}
        choices = {key.removeprefix(f"{family}/"): each for key, each in suited.items()}
    if name in known and name not in choices:
        raise UserError(f"{section}={name} does not suit this algorithm. Choose from: {', '.join(sorted(choices))}.")
    if name not in choices:
        raise UserError(f"{section}={name} is not registered. {suggest(name, choices)}")
    return name, choices[name]


def _plain(settings: Any) -> Tree:
    fields = filter(lambda field: field.init, dataclasses.fields(settings))
    return {field.name: to_jsonable_python(getattr(settings, field.name)) for field in fields}


def _defaults(schema: Any) -> Tree:
    values: Tree = {}
    for field in filter(lambda field: field.init, dataclasses.fields(schema)):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        values[field.name] = None if value is dataclasses.MISSING else to_jsonable_python(value)
    return values
