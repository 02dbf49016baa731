"""The config values that may name something on disk."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from alignlib.config.sections import ROLES
from alignlib.core.errors import Problem, Problems, UserError
from alignlib.data.settings import TEMPLATE_SUFFIXES
from alignlib.data.sources import check_exists
from alignlib.models.settings import ADAPTER_FILE

KEYS = (
    "path",
    "eval_path",
    "target",
    "adapter",
    "deepspeed",
    "nvme_path",
    "template",
    "cache_dir",
    "reference_file",
    "folder",
)
WRITTEN = ("cache_dir", "reference_file", "folder")  # these need not exist yet
# These keys name a file only with such an ending. Otherwise they name a module or a built-in template.
SUFFIXES: dict[str, str | tuple[str, ...]] = {"target": ".py", "template": TEMPLATE_SUFFIXES}


def _sections(tree: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each section by its dotted key, with the parts of a reward and the sources of the data."""
    for section, values in tree.items():
        if isinstance(values, dict):
            yield section, values
            if section == "reward" and isinstance(parts := values.get("parts"), dict):
                yield from ((f"reward.parts.{label}", each) for label, each in parts.items() if isinstance(each, dict))
            if section in ("environment", "teacher") and isinstance(choices := values.get("choices"), dict):
                named = ((f"{section}.choices.{label}", each) for label, each in choices.items())
                yield from ((key, each) for key, each in named if isinstance(each, dict))
            if section == "data" and isinstance(sources := values.get("sources"), list):
                sources[:] = [{"path": each} if isinstance(each, str) else each for each in sources]
                yield from ((f"data.sources.{at}", each) for at, each in enumerate(sources) if isinstance(each, dict))


def places(tree: dict[str, Any]) -> Iterator[tuple[str, Any, Any, str]]:
    """Each setting that may name a file: its section's name and values, its key, and the path in its value.

    For a tool or a task, their list takes the place of the section, and the key is an index.
    """
    for section, values in _sections(tree):
        if section.startswith("environment"):
            yield from _tools(section, values)
        if section == "eval" and isinstance(tasks := values.get("tasks"), list):
            yield from (("eval.tasks", tasks, at, task) for at, task in enumerate(tasks) if str(task).endswith(".yaml"))
        for key in KEYS:
            if isinstance(value := values.get(key), str) and value:
                path = value.rpartition(":")[0] if key == "target" else value
                if path.endswith(SUFFIXES.get(key, "")):
                    yield section, values, key, path


def _tools(section: str, values: dict[str, Any]) -> Iterator[tuple[str, Any, int, str]]:
    if isinstance(values.get("tools"), str):
        values["tools"] = [values["tools"]]
    for index, target in enumerate(tools if isinstance(tools := values.get("tools"), list) else ()):
        if (path := str(target).rpartition(":")[0]).endswith(".py"):
            yield f"{section}.tools", tools, index, path


def _anchor_command(values: dict[str, Any], folder: Path) -> None:
    """Only the program and its script: a later word may be a path inside a container."""
    with suppress(ValueError):  # a quote that is not closed is reported with the section
        words = shlex.split(command) if isinstance(command := values.get("command"), str) else command
        if isinstance(words, list):
            values["command"] = [
                os.path.abspath(folder / str(word)) if at < 3 and os.path.isfile(folder / str(word)) else word
                for at, word in enumerate(words)
            ]


def anchor(tree: dict[str, Any], folder: Path = Path()) -> None:
    """Makes absolute each path that exists in `folder`, so that the config means the same from any other."""
    for _, values, key, path in places(tree):
        if os.path.exists(local := folder / os.path.expanduser(path)) or (key in WRITTEN and "${" not in path):
            values[key] = os.path.abspath(local) + values[key].removeprefix(path)
    for section, values in _sections(tree):
        if section.startswith("environment"):
            _anchor_command(values, folder)
    if isinstance(plugins := tree.get("plugins"), str | list):
        listed = map(str, [plugins] if isinstance(plugins, str) else plugins)
        tree["plugins"] = [os.path.abspath(folder / each) if (folder / each).is_file() else each for each in listed]


def check(tree: dict[str, Any], problems: Problems) -> None:
    """Adds a problem for each path that must exist and does not."""
    for section, _, key, path in places(tree):
        if key in WRITTEN:
            continue
        try:
            _check(section, key, path)
        except UserError as error:
            # Without its model, function or data, a whole section is of no use.
            is_needed = key in ("path", "target", "adapter") or isinstance(key, int)
            problems.add(
                Problem(f"{section}.{key}", str(error)), section.partition(".")[0] if is_needed else f"{section}.{key}"
            )


def _check(section: str, key: str | int, path: str) -> None:
    if isinstance(key, int):
        if not os.path.isfile(path):
            raise UserError(f"{section}: there is no file {path}.")
    elif section.startswith(("data", "pretrain")) and key != "template":
        check_exists(path, f"{section}.{key}")
    elif key in ("target", "deepspeed", "template") and not os.path.isfile(path):
        raise UserError(f"{section}.{key}: there is no file {path}.")
    elif key == "nvme_path" and not os.path.isdir(path):
        raise UserError(f"{section}.{key}: there is no folder {path}.")
    elif key == "adapter" and not os.path.isfile(os.path.join(path, ADAPTER_FILE)):
        raise UserError(f"{section}.{key}: {path} is not a folder with an {ADAPTER_FILE}, as peft saves it.")
    elif key == "path" and os.path.isabs(path) and os.path.exists(path) and section in ROLES:
        if not os.path.isfile(os.path.join(path, "config.json")):
            inside = f" Did you mean {path}/model?" if os.path.isdir(os.path.join(path, "model")) else ""
            raise UserError(f"{section}.path: {path} is not a model's folder, as it has no config.json.{inside}")
    elif not os.path.exists(path) and (path.startswith(("/", ".", "~")) or path.count("/") > 1):
        raise UserError(f"{section}.{key}: there is no folder {path}.")
