"""The config values that may name something on disk."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alignlib.core.errors import UserError
from alignlib.data.sources import check_exists
from alignlib.models.settings import ADAPTER_FILE


def _places(tree: dict[str, Any]) -> Iterator[tuple[str, str, str, str]]:
    """The section, the key, the path in its value, and the rest of the value."""
    for section, values in tree.items():
        for key in ("path", "eval_path", "target", "adapter", "deepspeed", "nvme_path"):
            if isinstance(values, dict) and isinstance(value := values.get(key), str) and value:
                path = value.rpartition(":")[0] if key == "target" else value
                if key != "target" or path.endswith(".py"):
                    yield section, key, path, value.removeprefix(path)


def anchor(tree: dict[str, Any], folder: Path = Path()) -> None:
    """Makes absolute each path that exists in `folder`, so that the config means the same from any other."""
    for section, key, path, rest in _places(tree):
        if os.path.exists(local := folder / os.path.expanduser(path)):
            tree[section][key] = os.path.abspath(local) + rest


def check(tree: dict[str, Any]) -> None:
    for section, key, path, _ in _places(tree):
        if section == "data":
            check_exists(path, f"{section}.{key}")
        elif key in ("target", "deepspeed") and not os.path.isfile(path):
            raise UserError(f"{section}.{key}: there is no file {path}.")
        elif key == "nvme_path" and not os.path.isdir(path):
            raise UserError(f"{section}.{key}: there is no folder {path}.")
        elif key == "adapter" and not os.path.isfile(os.path.join(path, ADAPTER_FILE)):
            raise UserError(f"{section}.{key}: {path} is not a folder with an {ADAPTER_FILE}, as peft saves it.")
        elif key == "path" and os.path.isabs(path) and os.path.exists(path) and section != "reward":
            if not os.path.isfile(os.path.join(path, "config.json")):
                inside = f" Did you mean {path}/model?" if os.path.isdir(os.path.join(path, "model")) else ""
                raise UserError(f"{section}.path: {path} is not a model's folder, as it has no config.json.{inside}")
        elif not os.path.exists(path) and (path.startswith(("/", ".", "~")) or path.count("/") > 1):
            raise UserError(f"{section}.{key}: there is no folder {path}.")
