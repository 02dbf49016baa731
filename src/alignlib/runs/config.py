"""From a tree of plain values to checked settings and components. Nothing heavy is imported."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from alignlib.buffers.base import Buffer
from alignlib.core.bounds import Natural
from alignlib.core.errors import UserError, first_line, suggest
from alignlib.core.registry import registered
from alignlib.core.trees import Tree
from alignlib.data.settings import DataSettings, PretrainSettings
from alignlib.engines.settings import OptimizerSettings, ParallelSettings
from alignlib.evaluation.settings import ALL_METRICS, EvalSettings
from alignlib.losses.base import Loss
from alignlib.models.settings import FrozenModelSettings, LoraSettings, SamplingSettings, TrainedModelSettings
from alignlib.rewards.base import Reward
from alignlib.runs import components, paths  # noqa: F401
from alignlib.runs.mistakes import unknown_keys, wrong_values
from alignlib.runs.settings import CheckpointSettings, LogSettings, TrainSettings
from alignlib.trainers.base import OfflineTrainer, Trainer

COMPONENTS = {"algorithm": "trainer", "loss": "loss", "buffer": "buffer", "reward": "reward"}  # section: kind
ROLES = ("model", "reference", "critic", "reward_model", "teacher")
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
    "optimizer": OptimizerSettings,
    "critic_optimizer": OptimizerSettings,
    "sampling": SamplingSettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "log": LogSettings,
}
SCALARS: dict[str, tuple[Any, Any]] = {"seed": (Natural, 0), "output_dir": (str | None, None)}  # type and default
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
    def metric_sections(self) -> set[str]:
        return set(_metric_sections(self.tree))

    def only_measures(self, section: str) -> bool:
        """Whether a role is there for the metrics alone, so that training does not depend on it."""
        owner = "reward" if section == "reward_model" else section
        return owner in ON_REQUEST and owner not in self.algorithm.sections

    def is_default(self, section: str) -> bool:
        return self.tree[section] == _defaults(SETTINGS[section]) | dict(self.algorithm.sections.get(section, {}))


def build_config(given: Mapping[str, Any]) -> Config:
    """Fills in the defaults and resolves interpolations. One error lists every wrong key, or every wrong value."""
    schemas, defaults = _shape(given)
    _refuse(list(unknown_keys(given, defaults, defaults, [*COMPONENTS, *SETTINGS])))
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.merge(defaults, given), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from error
    if "teacher" in tree and not tree["teacher"]["path"]:
        tree["teacher"]["path"] = DEFAULT_TEACHERS.get(str(tree["model"]["path"]))
    paths.anchor(tree)
    built: dict[str, Any] = {}
    problems: list[str] = []
    for section, schema in schemas.items():
        values = {k: v for k, v in tree[section].items() if k != "name"} if section in COMPONENTS else tree[section]
        try:
            built[section] = _validator(schema).validate_python([values])[0]
        except ValidationError as error:
            problems += wrong_values(section, error.errors())
        except UserError as error:
            problems.append(str(error))
    _refuse(problems)
    for section, value in built.items():  # as they were understood, so that "0.1" and 0.1 are one setting
        tree[section] = tree[section] | _plain(value) if dataclasses.is_dataclass(value) else value
    config = Config(tree=tree, **built)
    _refuse(list(_contradictions(config)))
    paths.check(tree)
    return config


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
    if "reward" in wanted:
        reward: Any = _component("reward", given, wanted["reward"]["name"])[1]
        wanted |= {role: {} for role in reward.roles}
    schemas: dict[str, Any] = {}
    defaults: Tree = {}
    for section in filter(wanted.__contains__, [*COMPONENTS, *SETTINGS]):
        if section in COMPONENTS:
            name, schemas[section] = _component(section, given, wanted[section]["name"], trainer)
            preferred = wanted[section] if name == wanted[section]["name"] else {}
            defaults[section] = {"name": name} | _defaults(schemas[section]) | dict(preferred)
        else:
            schemas[section] = SETTINGS[section]
            defaults[section] = _defaults(schemas[section]) | dict(wanted[section])
    for key, (schema, default) in SCALARS.items():
        schemas[key], defaults[key] = schema, default
    return schemas, defaults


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


@functools.cache
def _validator(schema: Any) -> TypeAdapter:
    # Wrapped in a list, as pydantic takes no options for a bare dataclass.
    options = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return TypeAdapter(list[schema], config=options)


def _contradictions(config: Config) -> Iterator[str]:
    for role in ROLES:
        settings = getattr(config, role)
        if settings and not settings.path and (role in ("model", "reward_model", "teacher") or settings.revision):
            yield f"{role}.path needs a value: a hub name or a folder."
        if isinstance(settings, TrainedModelSettings):
            yield from _lora_contradictions(role, settings)
    data, takes = config.data, config.algorithm.takes
    if config.sampling and takes == "prompts" and (data.max_length or math.inf) <= config.sampling.max_new_tokens:
        yield "data.max_length leaves no room for a prompt. Raise it, or lower sampling.max_new_tokens."
    elif data.max_length == 1:
        yield "data.max_length must leave room for two tokens. Raise it."
    if takes == "text" and (data.max_prompt_length or data.too_long != "drop"):
        yield "Text is trained in blocks of data.max_length, so remove data.max_prompt_length and data.too_long."
    if data.streaming and not config.train.max_steps:
        yield "A stream has no known end, so data.streaming needs train.max_steps. Set it."
    if config.stores_reference and not config.reference:
        yield f"loss={config.tree['loss']['name']} needs no reference. Remove algorithm.precompute and .reference_file."
    if data.streaming and "epoch" in (config.eval.every, config.checkpoint.every):
        yield "A stream has no epochs. Give eval.every and checkpoint.every in steps."
    if problem := config.algorithm.contradiction(config.tree):
        yield problem
    if config.algorithm.responders and data.streaming:
        yield "The teacher answers every prompt before training starts, so remove data.streaming."
    if config.stores_reference and data.streaming:
        yield "A stream's rows are not known beforehand. Remove algorithm.precompute and .reference_file."


def _lora_contradictions(role: str, settings: TrainedModelSettings) -> Iterator[str]:
    if settings.adapter and settings.lora != LoraSettings(lr=settings.lora.lr):
        yield f"{role}.adapter brings its own rank and modules. Of the {role}.lora keys, keep only lr."
    if not settings.uses_lora and settings.lora != LoraSettings():
        yield f"The {role}.lora keys act only with a rank. Set {role}.lora.rank=16."
    if not settings.uses_lora and settings.quantization != "none":
        yield f"Quantised weights cannot be trained, only an adapter on them. Set {role}.lora.rank=16."


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))
