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
from alignlib.core.registry import KINDS, register, registered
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
    function = getattr(function, "func", function)
    code = (function if inspect.isroutine(function) else type(function).__call__).__code__
    constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return hashlib.sha256(code.co_code + ascii([constants, code.co_names]).encode()).hexdigest()


def send(tree: Tree, file: Path) -> None:
    """Writes those that the settings name, if there are any."""
    named = [word for value in flatten(tree).values() for word in (value if isinstance(value, list) else [value])]
    own = {name: each for name, each in functions.items() if f"{SOURCE}:{name}" in named}
    components = [
        (kind, name, each)
        for kind in KINDS
        for name, each in registered(kind).items()
        if name in named and each.__module__ == "__main__"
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
