"""From plain values to a checked dataclass, with a message for each wrong value."""

import difflib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from alignlib.core.errors import UserError


def validated(key: str, schema: Any, values: Any) -> Any:
    try:
        return _validator(schema).validate_python([values])[0]
    except ValidationError as error:
        raise UserError("\n".join(_wrong_values(key, error.errors()))) from None


@functools.cache
def _validator(schema: Any) -> TypeAdapter:
    # Wrapped in a list, as pydantic takes no options for a bare dataclass.
    options = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    return TypeAdapter(list[schema], config=options)


def _wrong_values(section: str, problems: Iterable[Any]) -> Iterator[str]:
    """One message for each key, from pydantic's problems."""
    for key, group in itertools.groupby(problems, lambda problem: _key_of(section, problem)):
        alternatives = list(group)
        value = alternatives[0]["input"]
        rules = " or ".join(
            problem["msg"].removeprefix("Input should ").partition(", unable")[0] for problem in alternatives
        )
        choices = re.findall(r"'(.+?)'", rules)
        nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
        if alternatives[0]["type"] == "unexpected_keyword_argument":
            yield f"{key} is not a key."
        elif value is None or alternatives[0]["type"] == "missing":
            yield f"{key} needs a value."
        else:
            message = f"{key}={value}: {'it must ' * rules.startswith('be ')}{rules}."
            yield f"{message} Did you mean {nearest[0]}?" if nearest else message


def _key_of(section: str, problem: Any) -> str:
    # Among the keys, pydantic lists which member of a union it tried.
    parts = [
        part
        for part in map(str, problem["loc"][1:])
        if re.fullmatch(r"\w+", part) and part not in ("bool", "str", "int")
    ]
    return ".".join([section, *parts])
