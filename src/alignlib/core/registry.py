"""The registry of components by kind and name, and the loading of plugins."""

import dataclasses
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from alignlib.core.errors import UserError, suggest

Component = TypeVar("Component", bound=type)

KINDS = ("trainer", "loss", "buffer", "reward", "metric", "optimizer", "schedule")
_components: dict[str, dict[str, type]] = {kind: {} for kind in KINDS}
# The built-in components that are newer than the first release. Users had plugins of these names, and those win.
REPLACEABLE = {
    *(("trainer", name) for name in ("on-policy-kd", "online-dpo", "rft")),
    ("loss", "cispo"),
    *(("reward", name) for name in ("judge", "math", "environment")),
    *(("metric", name) for name in ("episodes", "pass-at-k", "majority", "lm-eval", "sampled-kl")),
}


def register(kind: str, name: str) -> Callable[[Component], Component]:
    """A class decorator that makes a dataclass available to configs. Its fields become config keys.

    Args:
        kind: One of "trainer", "loss", "buffer", "reward", "metric", "optimizer" and "schedule".
        name: What a config chooses it by, as in `loss=NAME`. No other class of that kind may have it.
    """
    if kind not in _components:
        raise UserError(f"{kind!r} is not a kind of component. {suggest(kind, _components)}")

    def add(component: Component) -> Component:
        if not dataclasses.is_dataclass(component):
            raise UserError(f"The {kind} {name!r} must be a dataclass: put @dataclass beneath @register.")
        earlier = _components[kind].get(name, component)
        # The same class may be registered again, as when a notebook cell is run twice.
        is_same = (earlier.__module__, earlier.__qualname__) == (component.__module__, component.__qualname__)
        if is_same or ((kind, name) in REPLACEABLE and is_built_in(earlier)):
            _components[kind][name] = component
        elif not ((kind, name) in REPLACEABLE and is_built_in(component)):
            raise UserError(f"The {kind} name {name!r} is taken by {earlier.__qualname__}. Choose another.")
        return component

    return add


def is_built_in(component: type) -> bool:
    return component.__module__.startswith("alignlib.")


def registered(kind: str) -> dict[str, type]:
    """Every component of a kind by name, including those of installed plugins and of `ALIGNLIB_PLUGINS`."""
    _load_plugins(os.environ.get("ALIGNLIB_PLUGINS", ""))
    return _components[kind]


@functools.cache
def _load_plugins(listed: str) -> None:
    """Imports the `alignlib.plugins` entry points, then the files and modules in `listed`."""
    installed = [entry.module for entry in importlib.metadata.entry_points(group="alignlib.plugins")]
    for source in installed + listed.replace(",", os.pathsep).split(os.pathsep):
        if source.strip():
            import_source(source.strip(), "ALIGNLIB_PLUGINS")


def load_listed(sources: object) -> None:
    """Imports the files and modules that the `plugins` key lists. Its value may also be a single one, or null."""
    if not sources:
        return
    for source in sources if isinstance(sources, list) else [sources]:
        import_source(str(source), "plugins")


def import_source(source: str, key: str) -> ModuleType:
    """Imports a `.py` file or a module that the user named under `key`."""
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"{key}: there is no file {source}.")
    try:
        return _import_file(Path(source).resolve()) if source.endswith(".py") else importlib.import_module(source)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{key}: importing {source} failed with {type(error).__name__}: {error}") from error


def is_from_file(component: type) -> bool:
    """Whether a class comes from a plugin file that was imported by its path, so that a worker can import it too."""
    return bool(re.search("_[0-9a-f]{8}$", component.__module__))


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # The module's name ends in a hash of the path, so a plugin called random.py cannot shadow the real module.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))  # the file may import its neighbours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
