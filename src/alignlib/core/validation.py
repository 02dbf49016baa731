"""From plain values to a checked dataclass, with a `Problem` for each wrong value."""

import difflib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from alignlib.core.errors import Problem, SeveralErrors


def validated(key: str, schema: Any, values: Any) -> Any:
    """Builds `schema` from the `values` that stand under `key` in the config.

    A class that can stand under several keys, as a reward can inside a mix, checks itself in a method
    `check_settings(key)`, so that its messages name the right one. Others may use `__post_init__`.
    """
    try:
        built = _validator(schema).validate_python([values])[0]
    except ValidationError as error:
        raise SeveralErrors(_wrong_values(key, error.errors())) from None
    if hasattr(built, "check_settings"):
        built.check_settings(key)
    return built


@functools.cache
def _validator(schema: Any) -> TypeAdapter:
    # Wrapped in a list, as pydantic takes no options for a bare dataclass.
    options = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return TypeAdapter(list[schema], config=options)


def _wrong_values(section: str, errors: Iterable[Any]) -> Iterator[Problem]:
    """One problem for each key. pydantic reports a wrong value once for each member of a union."""
    for key, group in itertools.groupby(errors, lambda error: _key_of(section, error["loc"])):
        alternatives = list(group)
        kind, value = alternatives[0]["type"], alternatives[0]["input"]
        if kind == "unexpected_keyword_argument":
            yield Problem(key, f"{key} is not a key.")
        elif value is None or kind == "missing":
            yield Problem(key, f"{key} needs a value.")
        else:
            yield Problem(key, f"{key}={value}: {_rules(alternatives)}.{_nearest_choice(value, alternatives)}")


def _rules(errors: list[Any]) -> str:
    rules = " or ".join(error["msg"].removeprefix("Input should ").partition(", unable")[0] for error in errors)
    return f"it must {rules}" if rules.startswith("be ") else rules


def _nearest_choice(value: Any, errors: list[Any]) -> str:
    expected = " ".join(error["ctx"]["expected"] for error in errors if error["type"] == "literal_error")
    nearest = difflib.get_close_matches(str(value).lower(), re.findall(r"'(.+?)'", expected), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _key_of(section: str, location: tuple[Any, ...]) -> str:
    # The first part is the place in our wrapping list. Among the rest, pydantic names the union member that it tried.
    parts = [part for part in map(str, location[1:]) if re.fullmatch(r"\w+", part)]
    return ".".join([section, *(part for part in parts if part not in ("bool", "str", "int"))])
