"""Describes what users' programs and files rely on: config keys, presets, commands and import paths.

Both the release and the working tree run this file, so it uses only the public API.
"""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import tempfile
import tomllib
from pathlib import Path

from omegaconf import OmegaConf

import alignlib
from alignlib.cli.main import main
from alignlib.core.registry import registered

RECORD = Path(__file__).with_name("surface-1.json")

KINDS = ["trainer", "loss", "buffer", "reward", "metric", "optimizer", "schedule"]
COMMANDS = ["init", "check", "plan", "doctor", "inspect", "precompute", "completion"]
COMMANDS += ["resume", "compare", "eval", "generate", "export"]
# All the public names that these modules define are recorded.
MODULES = ["core.batch", "core.bounds", "core.streams", "losses.base", "losses.advantages", "losses.language"]
MODULES += ["trainers.base", "buffers.base", "rewards.base", "evaluation.metrics", "engines.optimizers"]
NOT_FOR_PLUGINS = {"logger", "excess", "accumulated_error", "do"}
# Of the other modules, and of what the listed ones import, plugins need only these.
OTHER_NAMES = ["core.registry:register", "core.registry:registered", "core.lazy:torch", "engines.role:Role"]
OTHER_NAMES += ["evaluation.metrics:Metric", "evaluation.metrics:Evaluation", "engines.optimizers:Schedule"]
# Plugins construct these, so the order of their fields matters. Other classes are subclassed, or handed to a plugin.
CONSTRUCTED = {"Record", "Row", "Batch", "Logits", "Run", "RunningMoments", "ScoreShaping"}
# Settings that a choice cannot be composed without.
REQUIRED = {
    "reward=function": "reward.target=os.path:basename",
    "reward=model": "reward_model.path=gpt2",
    "reward=classifier": "reward.path=gpt2 reward.label=good",
    "reward=regex": "reward.pattern=a",
    "reward=http": "reward.url=http://localhost/score",
    "reward=mix": "reward.parts.length.weight=0.5",
    "buffer=replay": "algorithm=distillm",
    "parallel=zero3-nvme": "parallel.nvme_path=/tmp",
    "experiment=deepspeed-chat-3-ppo": "model.path=gpt2 reward_model.path=gpt2",
    "experiment=dolly-gpt2-distillm": "model.path=gpt2 teacher.path=gpt2-xl",
    "experiment=dolly-gpt2-minillm": "model.path=gpt2 teacher.path=gpt2-xl",
}


def flattened(tree, prefix=""):
    """A nested config as {dotted key: value}."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def settings(command):
    """Every key that a command has, with its value."""
    values = flattened(OmegaConf.to_container(alignlib.compose(command.split())))
    if values["output_dir"]:  # a shipped experiment's is below the working folder
        values["output_dir"] = os.path.relpath(values["output_dir"])
    return values


def schema_keys():
    """Every key in the editors' schema, with the words that it accepts if it is a choice."""

    def choices(schema):
        own = [schema["const"]] if "const" in schema else schema.get("enum", [])
        return [*own, *(word for inner in schema.get("anyOf", ()) for word in choices(inner))]

    def keys(schema, prefix):
        for name, inner in schema["properties"].items():
            if "properties" in inner:
                yield from keys(inner, f"{prefix}{name}.")
            elif "." not in name:
                yield f"{prefix}{name}", sorted(set(choices(inner)), key=str)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        assert main(["init", folder, "--schema"]) == 0
        return dict(keys(json.loads(Path(folder, "alignlib.schema.json").read_text()), ""))


def options(command):
    """The options that a command's help names, and the values of those that take a choice."""
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([command, "--help"])
    flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.getvalue())
    choices = [word for listed in re.findall(r"\{([\w,-]+)\}", shown.getvalue()) for word in listed.split(",")]
    return sorted({*flags, *choices})


def components(kind):
    """The registered names of a kind, each with the names of its fields."""
    return {
        name: [field.name for field in dataclasses.fields(component) if field.init]
        for name, component in registered(kind).items()
    }


def find(path):
    """The object at `module:Name` or `module:Class.member`. Raises AttributeError if it is gone."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        declared = any(name in inspect.get_annotations(base) for base in getattr(found, "__mro__", ()))
        found = getattr(found, name, None) if declared else getattr(found, name)
    return found


def parameters(function):
    """The name, kind and default of each parameter. A default that is not a plain value is just `...`."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."

    return [
        [each.name, each.kind.name, default(each.default)] for each in inspect.signature(function).parameters.values()
    ]


def _defined_in(module):
    for node in ast.parse(inspect.getsource(importlib.import_module(module))).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets)


def _members(path, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("alignlib")]
    names = {name for base in own for name in vars(base)}
    if path.endswith((":Role", ":Evaluation")):  # their fields are how they are put together
        names -= {field.name for field in dataclasses.fields(kind)}
    elif not getattr(kind, "_is_protocol", False):  # the plugins check a context's attributes on the real object
        names |= {name for base in own for name in inspect.get_annotations(base)}
    return sorted(name for name in names - NOT_FOR_PLUGINS if name == "__call__" or not name.startswith("_"))


def _import_paths():
    paths = [f"alignlib:{name}" for name in alignlib.__all__] + [f"alignlib.{name}" for name in OTHER_NAMES]
    for module in MODULES:
        names = [name for name in _defined_in(f"alignlib.{module}") if name not in NOT_FOR_PLUGINS]
        paths += [f"alignlib.{module}:{name}" for name in names if not name.startswith("_")]
    for path in list(paths):
        if inspect.isclass(find(path)):
            paths += [f"{path}.{member}" for member in _members(path, find(path))]

    def is_called(path):
        constructed = path.partition(":")[2] in CONSTRUCTED and path != "alignlib.trainers.base:Run"
        return constructed or inspect.isfunction(find(path))

    return {path: parameters(find(path)) if is_called(path) else None for path in paths}


def _configs(checkout):
    """The whole config of each algorithm and experiment, and the section that each other preset or component sets."""

    def presets(group):
        return sorted(file.stem for file in (checkout / "conf" / group).glob("*.yaml"))

    own_data = "data.path=stanfordnlp/imdb"  # the demo data brings settings of its own
    whole = [f"algorithm={name} {own_data}" for name in presets("algorithm")]
    sections = dict.fromkeys(whole)
    for group in ("reward", "buffer", "optimizer", "parallel", "data"):
        sections |= {_completed(f"{group}={name}"): (group, f"{group}_model") for name in presets(group)}
    families = {each.loss_family: name for name, each in registered("trainer").items() if "loss" in each.sections}
    for name, loss in registered("loss").items():
        algorithm = families[getattr(loss, "family", "policy")]
        sections[f"algorithm={algorithm} loss={name.rpartition('/')[2]}"] = ("loss",)

    # Composing takes a seventh of a second, so each model's preset shares a command with another preset.
    models, configs = presets("model"), {}
    for command, wanted in sections.items():
        if models and "teacher.path" not in settings(command):  # only the default model has a default teacher
            command += f" model={models.pop()}"
        values = settings(command)
        configs[command] = {key: values[key] for key in values if not wanted or key.split(".")[0] in (*wanted, "model")}
    for name in models:
        configs[f"model={name}"] = {k: v for k, v in settings(f"model={name}").items() if k.startswith("model.")}
    experiments = [_completed(f"experiment={name}") for name in presets("experiment")]
    return configs | {command: settings(command) for command in ("", "algorithm=dpo", "algorithm=kto", *experiments)}


def _completed(choice):
    return f"{choice} {REQUIRED.get(choice, '')}".strip()


def describe(checkout):
    """The record of the version that is imported, whose files are in `checkout`."""
    return {
        "scripts": tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"],
        "commands": {command: options(command) for command in COMMANDS},
        "components": {kind: components(kind) for kind in KINDS},
        "keys": schema_keys(),
        "configs": _configs(checkout),
        "names": _import_paths(),
    }
