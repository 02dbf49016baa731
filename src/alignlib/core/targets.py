"""A user's function or class that a setting names, as `file.py:name` or `module:name`."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alignlib.core import in_memory
from alignlib.core.errors import Problem, suggest
from alignlib.core.registry import import_source


def check_target(target: str, key: str) -> None:
    """Refuses a target of another form. It runs none of the user's code."""
    source, _, name = target.rpartition(":")
    if not (source and name):
        raise Problem(key, f"{key}={target} must look like file.py:name or module:name.")


def load_target(target: str, key: str, kind: str = "function") -> Any:
    """Imports what a target names, which is a `kind`. Any kind but a function may also be a dict of such."""
    source, _, name = target.rpartition(":")
    if source == in_memory.SOURCE:
        if name not in in_memory.functions:
            raise Problem(key, f"{key}: {name} was given from Python. Give it again, or name its file.")
        return in_memory.functions[name]
    found = {
        name: value
        for name, value in vars(import_source(source, key)).items()
        if callable(value) or (kind != "function" and isinstance(value, Mapping) and not name.startswith("__"))
    }
    if name not in found:
        raise Problem(key, f"{key}: {source} has no {kind} {name}. {suggest(name, found)}")
    return found[name]


def fingerprint_of_target(target: str, key: str) -> str:
    """A hash of the file of a target that has been loaded, or of the code of one that was given from Python."""
    source, _, name = target.rpartition(":")
    if source == in_memory.SOURCE:
        return in_memory.fingerprint(in_memory.functions[name])
    file = import_source(source, key).__file__
    return f"{name}:{hashlib.sha256(Path(file).read_bytes() if file else b'').hexdigest()}"
