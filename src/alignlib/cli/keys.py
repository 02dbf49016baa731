"""Every config key, read from the registered dataclasses: for the editors' schema, completion and the docs."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from alignlib.config.compose.request import Request
from alignlib.config.config import COMPONENTS, SCALARS, SETTINGS
from alignlib.core.registry import registered
from alignlib.sweeps.request import SweepSettings

REQUIRED = dataclasses.MISSING
SCALAR_MEANINGS = {
    "seed": "decides the data order, the samples, the mini-batches and a fresh adapter",
    "output_dir": "the run's folder; if it holds a run, that run goes on",
    "plugins": "files and modules that register components",
}


@dataclass(frozen=True)
class Key:
    name: str  # dotted
    hint: Any
    default: Any
    meaning: str

    @property
    def schema(self) -> dict[str, Any]:
        try:
            return TypeAdapter(self.hint).json_schema()
        except PydanticUserError:  # a plugin's own type
            return {}


def classes() -> Iterator[tuple[str, str | None, Any]]:
    """Each section with its dataclass, or with the name and the dataclass of each component that it can hold."""
    for section, kind in COMPONENTS.items():
        yield from (
            (section, name.rpartition("/")[2], each) for name, each in registered(kind).items() if name != "none"
        )
    yield from ((section, None, each) for section, each in (SETTINGS | {"sweep": SweepSettings}).items())


def scalar_keys() -> list[Key]:
    return [Key(name, hint, default, SCALAR_MEANINGS[name]) for name, (hint, default) in SCALARS.items()]


def all_keys() -> list[Key]:
    return [*scalar_keys(), *(key for section, _, schema in classes() for key in keys_of(schema, section))]


def keys_of(schema: Any, prefix: str) -> Iterator[Key]:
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
    components = [name for section, name, _ in classes() if section == group and name]
    return sorted({*request.presets(group), *components})


def _comments(schema: Any) -> dict[str, str]:
    """A field's documentation is the comment at the end of its line."""
    found: dict[str, str] = {}
    for each in reversed(schema.__mro__):
        with suppress(OSError, TypeError):
            found |= re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(each), re.M)
    return found
