"""Reward functions, tools, environments and components that exist only in the calling process, as in a notebook.

A worker cannot import them, so the launcher pickles them with `send` and the worker loads them with `receive`.
"""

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
from alignlib.core.registry import KINDS, is_built_in, is_from_file, register, registered
from alignlib.core.trees import Tree, flatten

SOURCE = "in-memory"  # in `reward.target`, in place of a file or a module
functions: dict[str, Callable[..., Any]] = {}


def remember(function: Callable[..., Any]) -> str:
    """Keeps a function under a name of its own, and returns the `reward.target` that refers to it.

    Two closures of one function get different names.
    """
    stem = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    name = next(name for name in names if functions.get(name, function) is function)
    functions[name] = function
    return f"{SOURCE}:{name}"


def fingerprint(function: Any) -> str:
    """A hash of a function's code and default arguments, by which a resume notices that it has changed.

    It does not cover what the function captures or calls.
    """
    if inspect.isclass(function):
        methods = inspect.getmembers(function, inspect.isfunction)
        return hashlib.sha256(ascii([(name, fingerprint(each)) for name, each in methods]).encode()).hexdigest()
    given = [getattr(function, name, None) for name in ("args", "keywords")]  # those of a functools.partial
    function = getattr(function, "func", function)
    routine = function if inspect.isroutine(function) else type(function).__call__
    parts = [given, *(getattr(routine, name, None) for name in ("__code__", "__defaults__", "__kwdefaults__"))]
    return hashlib.sha256(ascii(_described(parts)).encode()).hexdigest()


def _described(value: Any) -> Any:
    """A description of a value that is the same in every process: no addresses, line numbers or set order."""
    if inspect.iscode(value):
        return [value.co_code, value.co_names, _described(value.co_consts)]
    if isinstance(value, dict | frozenset):
        return sorted(ascii(_described(each)) for each in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    return value if isinstance(value, int | float | str | bytes) else type(value).__name__


def send(tree: Tree, file: Path) -> None:
    """Pickles the in-memory functions and components that the config `tree` names. With none, no file is written."""
    named = [word for value in flatten(tree).values() for word in (value if isinstance(value, list) else [value])]
    own = {name: each for name, each in functions.items() if f"{SOURCE}:{name}" in named}
    components = [
        (kind, name, each)
        for kind in KINDS
        for name, each in registered(kind).items()
        if name in named and not is_built_in(each) and not is_from_file(each)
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
    """Registers what `send` wrote, if it wrote anything.

    Unpickling is safe here, because the file comes from this worker's launcher through a private temporary folder.
    """
    if file.exists():
        paths, packed = pickle.loads(file.read_bytes())
        sys.path += paths
        own, components = pickle.loads(packed)
        functions.update(own)
        for kind, name, component in components:
            register(kind, name)(component)
