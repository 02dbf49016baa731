"""Nested values that a table's cell holds as text: in JSON, or as pandas and `datasets` print them.

pandas writes Python's notation. `datasets` writes numpy's, which has no commas between a list's items, so that
`ast.literal_eval` would refuse a list of objects and silently join a list of texts.
"""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

DEEPEST = 100  # levels of nesting

# Every repeat is possessive, so matching takes linear time. The escapes are those that `repr` writes.
_ESCAPE = r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"""
_TEXT = rf"""'(?:[^'\\\n\r\0]++|{_ESCAPE})*+'|"(?:[^"\\\n\r\0]++|{_ESCAPE})*+\""""
_TOKEN = re.compile(
    rf"""\s*+(?:
        (?P<text>{_TEXT})
      | (?P<number>[-+]?+(?:\d++(?:\.\d*+)?+(?:[eE][-+]?+\d++)?+|inf\b))
      | (?P<word>(?:None|True|False|nan)\b)
      | (?P<wrapper>(?:array|list|np\.(?:str_|bool_?+|float\d++|u?+int\d++))\()
      | (?P<mark>\.\.\.|[][{{}}():,])
    )""",
    re.VERBOSE,
)
_WRAPPER_END = re.compile(r"(?:,\s*+(?:dtype=[\w'<>|]++|shape=\([\d, ]*+\)))*+\s*+\)")
_OPENS_AN_OBJECT = re.compile(r"""\s*+(?:\[\s*+'?+)?+\{\s*+(?:"[^"\n]*+"|'[^'\n]*+')\s*+:""")
_WORDS = {"None": None, "True": True, "False": False, "nan": None}
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_CONSTANTS = {"NaN": None, "Infinity": float("inf"), "-Infinity": float("-inf")}

JSON = json.JSONDecoder(parse_constant=_CONSTANTS.__getitem__)  # reads NaN as a missing value


def looks_nested(text: str) -> bool:
    """Whether a text opens as an object or as a list of objects, in any of the notations."""
    return bool(_OPENS_AN_OBJECT.match(text))


def parse_nested(text: str) -> Any:
    """The value that a text spells, in JSON's types. NaN is None. Nothing is executed.

    Raises:
        ValueError: With the reason, as words that can follow "cannot be read:".
    """
    try:
        return JSON.decode(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    except ValueError as error:
        as_json = error
    literal = _Literal(text)
    try:
        return literal.whole()
    except _Unexpected as error:
        # The notation that read further is the one that was meant.
        if isinstance(as_json, json.JSONDecodeError) and as_json.pos >= literal.at:
            raise ValueError(f"it is not valid JSON ({as_json.msg}: character {as_json.pos + 1})") from error
        found = text[literal.at :].lstrip()[:20]
        where = f"at {found!r}" if found else "as it ends too soon"
        raise ValueError(f"it is neither JSON nor a Python literal, {where}") from error


def tidied(value: Any) -> Any:
    """A value from Arrow with None for NaN, and without the nulls in nested objects.

    Arrow gives each object the keys of all the others, filled with null.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: kept for key, inner in value.items() if (kept := tidied(inner)) is not None}
    if isinstance(value, list):
        return list(map(tidied, value))
    return None if isinstance(value, float) and math.isnan(value) else value


class _Unexpected(Exception):
    """The text at the parser's position does not belong there."""


class _Literal:
    """A parser of one value in Python's or numpy's notation."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self.from_arrow = False  # numpy's notation was seen, which is how the values of Arrow's tables are printed

    def whole(self) -> Any:
        value = self._value(depth=0)
        if self.text[self.at :].strip():
            raise _Unexpected
        if isinstance(value, list) and value and all(isinstance(each, str) and looks_nested(each) for each in value):
            with suppress(ValueError, RecursionError):  # `datasets` holds objects of mixed types as JSON texts
                return list(map(JSON.decode, value))
        return tidied(value) if self.from_arrow else value

    def _skips(self, mark: str) -> bool:
        """Moves past `mark` if it comes next, and says whether it did."""
        token = _TOKEN.match(self.text, self.at)
        if token and token["mark"] == mark:
            self.at = token.end()
            return True
        return False

    def _value(self, depth: int) -> Any:
        if depth > DEEPEST:
            raise ValueError("it is nested too deeply")
        token = _TOKEN.match(self.text, self.at)
        if token and token["mark"] == "...":
            raise ValueError("numpy left out some of its items, and wrote ... for them. Save it as JSON or Parquet")
        if not token or (token["mark"] and token["mark"] not in _CLOSING):
            raise _Unexpected
        self.at = token.end()
        if text := token["text"]:
            return ast.literal_eval(text) if "\\" in text else text[1:-1]
        if number := token["number"]:
            return int(number) if number.lstrip("+-").isdigit() else float(number)
        if token["word"]:
            return _WORDS[token["word"]]
        if token["wrapper"]:
            self.from_arrow |= token["wrapper"] == "array("
            return self._wrapped(depth + 1)
        if token["mark"] == "{":
            return self._object(depth + 1)
        return self._items(_CLOSING[token["mark"]], depth + 1)

    def _wrapped(self, depth: int) -> Any:
        value = self._value(depth)
        if not (end := _WRAPPER_END.match(self.text, self.at)):
            raise _Unexpected
        self.at = end.end()
        return value

    def _items(self, closing: str, depth: int) -> list[Any]:
        items, separated = [], True
        while not self._skips(closing):
            if not separated:
                if not self.text[self.at : self.at + 1].isspace():
                    raise _Unexpected
                self.from_arrow = True
            items.append(self._value(depth))
            separated = self._skips(",")
        return items

    def _object(self, depth: int) -> dict[str, Any]:
        fields, separated = {}, True
        while not self._skips("}"):
            if not separated:
                raise _Unexpected
            key = self._value(depth)
            if isinstance(key, list | dict) or not self._skips(":"):
                raise _Unexpected
            fields[str(key)] = self._value(depth)
            separated = self._skips(",")
        return fields
