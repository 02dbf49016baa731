"""Functions and components that exist only in the calling process, as in a notebook, and their way to its workers."""

import hashlib
import inspect
import itertools
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alignlib.core.errors import UserError, first_line
from alignlib.core.registry import KINDS, is_from_file, register, registered
from alignlib.core.trees import Tree, flatten

SOURCE = "in-memory"  # in `reward.target`, in place of a file or a module
functions: dict[str, Callable[..., Any]] = {}


def remember(function: Callable[..., Any]) -> str:
    """Returns its target. Two closures of one function get different ones."""
    stem = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return f"{SOURCE}:{next(name for name in names if functions.setdefault(name, function) is function)}"


def fingerprint(function: Any) -> str:
    """Of its own code. What it captures or calls cannot be compared."""
    given = [getattr(function, name, None) for name in ("args", "keywords")]
    function = getattr(function, "func", function)
    routine = function if inspect.isroutine(function) else type(function).__call__
    parts = [given, *(getattr(routine, name, None) for name in ("__code__", "__defaults__", "__kwdefaults__"))]
    return hashlib.sha256(ascii(_described(parts)).encode()).hexdigest()


def _described(value: Any) -> Any:
    """Alike in every process, so with no addresses, line numbers or order of a set."""
    if inspect.iscode(value):
        return [value.co_code, value.co_names, _described(value.co_consts)]
    if isinstance(value, dict | frozenset):
        return sorted(ascii(_described(each)) for each in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    return value if isinstance(value, int | float | str | bytes) else type(value).__name__


def send(tree: Tree, file: Path) -> None:
    """Writes those that the settings name, if there are any."""
    named = [word for value in flatten(tree).values() for word in (value if isinstance(value, list) else [value])]
    own = {name: each for name, each in functions.items() if f"{SOURCE}:{name}" in named}
    components = [
        (kind, name, each)
        for kind in KINDS
        for name, each in registered(kind).items()
        if name in named and not each.__module__.startswith("alignlib.") and not is_from_file(each)
    ]
    if not (own or components):
        return
    import cloudpickle

    try:
        file.write_bytes(pickle.dumps((sys.path, cloudpickle.dumps((own, components)))))
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"Code that you gave from Python cannot be sent to the workers ({first_line(error)}). Put it in a file, "
            "and name that in reward.target or plugins."
        ) from error


def receive(file: Path) -> None:
    """From this worker's own launcher, through its private temporary folder."""
    if file.exists():
        paths, packed = pickle.loads(file.read_bytes())
        sys.path += paths
        own, components = pickle.loads(packed)
        functions.update(own)
        for kind, name, component in components:
            register(kind, name)(component)
