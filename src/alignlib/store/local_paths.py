"""Taking this machine's paths out of an export's files, for a copy that leaves it. The export itself keeps them."""

import json
import os
import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from alignlib.config import paths
from alignlib.store.lineage import CARD, SETTINGS, settings_of, snapshot_at

_NAMES_MODEL = re.compile(r".*name_or_path")
_NAMES_FILE = re.compile(r".*(path|file|dir|folder)s?")
# Their keys and values are tokens, which may look like anything.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json", "tekken.json")
_ABSOLUTE = re.compile(r"(?<![\w.:/<>~-])(/[^\s/'\"`,:;()\[\]{}<>]+){2,}")


def without_local_paths(folder: Path, names: list[str]) -> dict[str, bytes]:
    """The new content of those of the named files that have a local path.

    A model in the hub's cache gets its hub name, and any other path becomes `./` and its last part.
    """
    settings, rewritten = settings_of(folder), {}
    known = _paths_in(settings)
    for name in names:
        file = folder / name
        if name == SETTINGS and settings:
            if (clean := _in_values(settings, known)) != settings:
                rewritten[name] = OmegaConf.to_yaml(clean)
        elif name in (CARD, SETTINGS):
            rewritten[name] = _in_text(file.read_text(encoding="utf-8"), known)
        elif file.suffix == ".json" and file.name not in _VOCABULARIES:
            values = json.loads(file.read_bytes())
            if (clean := _in_json(values)) != values:
                rewritten[name] = json.dumps(clean, indent=2) + "\n"
    return {name: text.encode() for name, text in rewritten.items()}


def _paths_in(settings: dict[str, Any]) -> list[str]:
    """The local paths that the run's settings name, the longest first. They need not exist on this machine."""
    plugins = settings.get("plugins")
    named = [*(path for *_, path in paths.places(settings)), *map(str, plugins if isinstance(plugins, list) else ())]
    return sorted(set(filter(os.path.isabs, named)), key=len, reverse=True)


def _in_values(value: Any, known: list[str]) -> Any:
    if isinstance(value, dict):
        if "revision" in value and (snapshot := snapshot_at(str(value.get("path")))):
            value = value | {"revision": snapshot.revision}
        return {key: _in_values(inner, known) for key, inner in value.items()}
    if isinstance(value, list):
        return [_in_values(inner, known) for inner in value]
    return _in_text(value, known) if isinstance(value, str) else value


def _in_text(text: str, known: list[str]) -> str:
    """A text without its local paths.

    Besides those `known`, a word counts as one if its first folder exists here, which spares a prompt's `/no_think`.
    """
    for path in known:
        text = text.replace(path, _shown(path))
    return _ABSOLUTE.sub(lambda found: _shown(found[0]) if _starts_here(found[0]) else found[0], text)


def _starts_here(path: str) -> bool:
    return os.path.isdir("/" + path.split("/")[1])


def _in_json(value: Any, key: str = "") -> Any:
    """A JSON value without its local paths. A loader would follow one, so one that has no hub name is left empty."""
    if isinstance(value, dict):
        return {name: _in_json(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_in_json(inner, key) for inner in value]
    if not (isinstance(value, str) and os.path.isabs(value) and _NAMES_FILE.fullmatch(key)):
        return value
    if not _NAMES_MODEL.fullmatch(key):
        return None
    snapshot = snapshot_at(value)
    return snapshot.name if snapshot else ""


def _shown(path: str) -> str:
    snapshot = snapshot_at(path)
    return snapshot.name if snapshot else f"./{Path(path).name}"
