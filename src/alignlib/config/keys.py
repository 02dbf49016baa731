"""A list of every config key, read from the dataclasses. The JSON Schema, shell completion and the docs use it."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from alignlib.config.compose.request import Request
from alignlib.config.sections import COMPONENTS, SCALARS, SETTINGS
from alignlib.config.sweep_settings import SweepSettings
from alignlib.core.registry import registered

REQUIRED = dataclasses.MISSING  # the default of a key that has none
SCALAR_MEANINGS = {
    "seed": "decides the data order, the samples, the mini-batches and a fresh adapter",
    "output_dir": "the run's folder; if it holds a run, that run goes on",
    "plugins": "files and modules that register components",
}


@dataclass(frozen=True)
class Key:
    """One config key. Two components of a section may each have a key of the same name."""

    name: str  # dotted
    hint: Any  # its type annotation
    default: Any  # as a plain value, or REQUIRED
    meaning: str

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of its values."""
        try:
            return TypeAdapter(self.hint).json_schema()
        except PydanticUserError:  # a plugin's own type, which pydantic cannot describe
            return {}


def classes() -> Iterator[tuple[str, str | None, Any]]:
    """Yields `(section, name, dataclass)` for every component, then `(section, None, dataclass)` for other sections."""
    for section, kind in COMPONENTS.items():
        for name, component in registered(kind).items():
            if name != "none":
                yield section, name.rpartition("/")[2], component  # users do not type the family of `ranking/hinge`
    for section, settings in (SETTINGS | {"sweep": SweepSettings}).items():
        yield section, None, settings


def scalar_keys() -> list[Key]:
    """The top-level keys that are in no section, such as `seed`."""
    return [Key(name, hint, default, SCALAR_MEANINGS[name]) for name, (hint, default) in SCALARS.items()]


def all_keys() -> list[Key]:
    """The keys of every section and every registered component."""
    return [*scalar_keys(), *(key for section, _, schema in classes() for key in keys_of(schema, section))]


def keys_of(schema: Any, prefix: str) -> Iterator[Key]:
    """The keys of a dataclass that stands under `prefix`, with those of the dataclasses nested in it."""
    hints, meanings = get_type_hints(schema, include_extras=True), _comments(schema)
    for field in filter(lambda field: field.init, dataclasses.fields(schema)):
        name, hint = f"{prefix}.{field.name}", hints[field.name]
        if dataclasses.is_dataclass(hint):
            yield from keys_of(hint, name)
        else:
            default = field.default if field.default_factory is REQUIRED else field.default_factory()
            plain = default if default is REQUIRED else to_jsonable_python(default)
            yield Key(name, hint, plain, meanings.get(field.name, ""))


def choices(group: str, request: Request) -> list[str]:
    """The names that `GROUP=NAME` accepts: presets and registered components."""
    components = [name for section, name, _ in classes() if section == group and name]
    return sorted({*request.presets(group), *components})


@functools.cache
def _comments(schema: Any) -> dict[str, str]:
    """The meaning of each field of a dataclass, which is the comment at the end of its line."""
    found: dict[str, str] = {}
    for each in reversed(schema.__mro__):
        with suppress(OSError, TypeError):  # a class with no source file
            found |= re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(each), re.M)
    return found
