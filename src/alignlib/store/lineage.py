"""Which model on the hub a local folder comes from."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

CARD, SETTINGS = "README.md", "training.yaml"  # of an export

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})/?")
_UNREADABLE = (OSError, ValueError, RecursionError, yaml.YAMLError)


class HubModel(NamedTuple):
    name: str
    revision: str | None = None


def snapshot_at(path: str) -> HubModel | None:
    """The hub model that a path is, if it is a folder of Hugging Face's cache or a link to one."""
    found = _SNAPSHOT.fullmatch(path) or _SNAPSHOT.fullmatch(os.path.realpath(path))
    return HubModel(found[1].replace("--", "/"), found[2]) if found else None


def base_of(path: str, revision: str | None) -> HubModel | None:
    """The hub model that `path` is, or that it was trained from through any number of alignlib's exports."""
    seen: list[str] = []
    while _is_local(path):
        if snapshot := snapshot_at(path):
            return snapshot
        model = settings_of(Path(path)).get("model") if os.path.isabs(path) else None
        if path in seen or not (isinstance(model, dict) and isinstance(model.get("path"), str)):
            return None
        seen.append(path)
        path, revision = model["path"], model.get("revision")
        # That folder may be gone, or hold another model by now, so what the card recorded comes first.
        if _is_local(path) and (recorded := _named_in_card(seen[-1])):
            return recorded
    return HubModel(path, revision)


def settings_of(export: Path) -> dict[str, Any]:
    """The settings of the run that made an export. Any other folder has none."""
    with suppress(*_UNREADABLE):
        if isinstance(settings := yaml.safe_load((export / SETTINGS).read_bytes()), dict):
            return settings
    return {}


def _is_local(path: str) -> bool:
    return path.startswith(("/", "."))  # a push leaves ./NAME of a path


def _named_in_card(export: str) -> HubModel | None:
    """The base model in an export's card. A downloaded model's card would not do: it names that model's ancestor."""
    with suppress(*_UNREADABLE, IndexError, AttributeError):
        metadata = yaml.safe_load(Path(export, CARD).read_text(encoding="utf-8").split("---\n")[1])
        names = metadata.get("base_model")
        if isinstance(name := names[0] if isinstance(names, list) else names, str):
            return HubModel(name, metadata.get("base_model_revision"))
    return None
