"""From a tree of plain values to checked settings and components. Nothing heavy is imported."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from alignlib.buffers import on_policy  # noqa: F401  (importing a built-in component registers it)
from alignlib.buffers.base import Buffer
from alignlib.core.bounds import Natural
from alignlib.core.errors import UserError, first_line, suggest
from alignlib.core.registry import registered
from alignlib.data.settings import DataSettings
from alignlib.engines.settings import OptimizerSettings, ParallelSettings
from alignlib.losses.base import Loss
from alignlib.models.settings import ModelSettings, SamplingSettings
from alignlib.rewards import classifiers, function  # noqa: F401
from alignlib.rewards.base import Reward
from alignlib.runs import paths
from alignlib.runs.settings import EvalSettings, LogSettings, TrainSettings
from alignlib.trainers import ppo  # noqa: F401
from alignlib.trainers.base import Trainer

Tree = dict[str, Any]

COMPONENTS = {"algorithm": "trainer", "loss": "loss", "buffer": "buffer", "reward": "reward"}  # section: kind
ROLES = ("model", "reference", "critic", "reward_model")
SETTINGS: dict[str, type] = {
    **dict.fromkeys(ROLES, ModelSettings),
    "data": DataSettings,
    "parallel": ParallelSettings,
    "train": TrainSettings,
    "optimizer": OptimizerSettings,
    "critic_optimizer": OptimizerSettings,
    "sampling": SamplingSettings,
    "eval": EvalSettings,
    "log": LogSettings,
}
SCALARS: dict[str, tuple[Any, Any]] = {"seed": (Natural, 0), "output_dir": (str | None, None)}  # type and default
ALWAYS = ("algorithm", "model", "data", "parallel", "train", "optimizer", "sampling", "eval", "log")


@dataclass
class Config:
    tree: Tree  # every key with its value, as config.yaml holds it
    algorithm: Trainer
    model: ModelSettings
    data: DataSettings
    parallel: ParallelSettings
    train: TrainSettings
    optimizer: OptimizerSettings
    sampling: SamplingSettings
    eval: EvalSettings
    log: LogSettings
    seed: int
    output_dir: str | None
    # These exist where the algorithm or its reward asks for them.
    loss: Loss | None = None
    buffer: Buffer | None = None
    reward: Reward | None = None
    reference: ModelSettings | None = None
    critic: ModelSettings | None = None
    reward_model: ModelSettings | None = None
    critic_optimizer: OptimizerSettings | None = None

    def is_default(self, section: str) -> bool:
        return self.tree[section] == _defaults(SETTINGS[section]) | dict(self.algorithm.sections.get(section, {}))


def build_config(given: Mapping[str, Any]) -> Config:
    """Fills in the defaults and resolves interpolations. One error lists every wrong key, or every wrong value."""
    schemas, defaults = _shape(given)
    _refuse(list(_unknown_keys(given, defaults, defaults)))
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.merge(defaults, given), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {first_line(error)}") from error
    paths.anchor(tree)
    built, problems = {}, []
    for section, schema in schemas.items():
        values = {k: v for k, v in tree[section].items() if k != "name"} if section in COMPONENTS else tree[section]
        try:
            built[section] = _validator(schema).validate_python([values])[0]
        except ValidationError as error:
            problems += [_explain(section, problem) for problem in error.errors()]
        except UserError as error:
            problems.append(str(error))
    _refuse(problems)
    config = Config(tree=tree, **built)
    _refuse(list(_contradictions(config)))
    paths.check(tree)
    return config


def escaped(value: Any) -> Any:
    """Text that looks like an interpolation must still be text when the config is read again."""
    if isinstance(value, Mapping):
        return {key: escaped(inner) for key, inner in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _shape(given: Mapping[str, Any]) -> tuple[dict[str, Any], Tree]:
    """The type of each section that this run has, and its default values."""
    trainer: Any = _component("algorithm", given, "ppo")[1]
    wanted: dict[str, Mapping[str, Any]] = {section: {} for section in ALWAYS} | {"algorithm": {"name": "ppo"}}
    wanted |= trainer.sections
    if "reward" in wanted:
        reward: Any = _component("reward", given, wanted["reward"]["name"])[1]
        wanted |= {role: {} for role in reward.roles}
    schemas: dict[str, Any] = {}
    defaults: Tree = {}
    for section in filter(wanted.__contains__, [*COMPONENTS, *SETTINGS]):
        if section in COMPONENTS:
            name, schemas[section] = _component(section, given, wanted[section]["name"])
            preferred = wanted[section] if name == wanted[section]["name"] else {}
            defaults[section] = {"name": name} | _defaults(schemas[section]) | dict(preferred)
        else:
            schemas[section] = SETTINGS[section]
            defaults[section] = _defaults(schemas[section]) | dict(wanted[section])
    for key, (schema, default) in SCALARS.items():
        schemas[key], defaults[key] = schema, default
    return schemas, defaults


def _component(section: str, given: Mapping[str, Any], default: str) -> tuple[str, type]:
    values = given.get(section)
    name = str(values.get("name", default)) if isinstance(values, Mapping) else default
    choices = registered(COMPONENTS[section])
    if name not in choices:
        raise UserError(f"{section}={name} is not registered. {suggest(name, choices)}")
    return name, choices[name]


def _defaults(schema: Any) -> Tree:
    values: Tree = {}
    for field in filter(lambda field: field.init, dataclasses.fields(schema)):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        values[field.name] = None if value is dataclasses.MISSING else to_jsonable_python(value)
    return values


def _unknown_keys(given: Mapping[str, Any], known: Tree, root: Tree, prefix: str = "") -> Iterator[str]:
    for key, value in given.items():
        dotted = f"{prefix}{key}"
        if key not in known and dotted in (*COMPONENTS, *SETTINGS):
            users = " and ".join(
                f"{section}={root[section]['name']}" for section in ("algorithm", "reward") if section in root
            )
            yield f"{dotted} is not used with {users}. Remove it{', or add reward=model' * (dotted == 'reward_model')}."
        elif key not in known:
            leaf = next(_leaves(value, f"{dotted}."), dotted) if isinstance(value, Mapping) else dotted
            yield f"{leaf} is not a key. {_nearest_key(leaf, root, known, prefix)}"
        elif isinstance(known[key], dict) and known[key]:
            if isinstance(value, Mapping):
                yield from _unknown_keys(value, known[key], root, f"{dotted}.")
            else:
                yield f"{dotted} is a section, not a value. Set its keys: {', '.join(known[key])}."


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else [f"{prefix}{key}"]


# What other trainers call our keys.
SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "max_grad_norm": "optimizer.clip_norm",
    "num_train_epochs": "train.epochs",
    "ppo_epochs": "buffer.epochs",
    "gradient_accumulation_steps": "train.micro_batch_tokens",
    "model_name_or_path": "model.path",
}


def _nearest_key(wrong: str, root: Tree, siblings: Tree, prefix: str) -> str:
    keys = list(_leaves(root))
    last = wrong.rpartition(".")[2].lower()
    if synonym := difflib.get_close_matches(last, SYNONYMS, n=1, cutoff=0.85):
        beside = prefix + SYNONYMS[synonym[0]].rpartition(".")[2]
        return f"Did you mean {beside if beside in keys else SYNONYMS[synonym[0]]}?"
    near = (
        difflib.get_close_matches(wrong, keys, n=1, cutoff=0.9)
        or [key for key in keys if key.replace(".", "_").endswith(f"_{last}")]
        or [
            prefix + key
            for key in difflib.get_close_matches(wrong.removeprefix(prefix), [*_leaves(siblings), *siblings], n=1)
        ]
        or difflib.get_close_matches(wrong, keys, n=1, cutoff=0.75)
    )
    return f"Did you mean {' or '.join(near[:3])}?" if near else f"The keys here are: {', '.join(siblings)}."


@functools.cache
def _validator(schema: Any) -> TypeAdapter:
    # Wrapped in a list, as pydantic takes no options for a bare dataclass.
    options = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return TypeAdapter(list[schema], config=options)


def _explain(section: str, problem: Any) -> str:
    key, value = ".".join(map(str, (section, *problem["loc"][1:]))), problem["input"]
    if value is None:
        return f"{key} needs a value."
    message = f"{key}={value}: {problem['msg'].replace('Input should', 'it must')}."
    if problem["type"] == "literal_error":
        nearest = difflib.get_close_matches(str(value).lower(), re.findall(r"'(.+?)'", problem["ctx"]["expected"]), n=1)
        message += f" Did you mean {nearest[0]}?" if nearest else ""
    return message


def _contradictions(config: Config) -> Iterator[str]:
    for role in ROLES:
        settings = getattr(config, role)
        if settings and not settings.path and (role in ("model", "reward_model") or settings.revision):
            yield f"{role}.path needs a value: a hub name or a folder."
    if config.parallel.zero_stage is None and (config.parallel.devices or 1) > 1:
        yield f"parallel=single is one process. For {config.parallel.devices} devices use parallel=zero2."
    if config.data.max_length and config.data.max_length <= config.sampling.max_new_tokens:
        yield "data.max_length leaves no room for a prompt. Raise it, or lower sampling.max_new_tokens."


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))
