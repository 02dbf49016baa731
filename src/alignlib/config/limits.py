"""The limits on a config's size, depth and expansion, past which it would take minutes or overflow the stack.

docs/configuration.md states them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from alignlib.core.errors import UserError

MOST_BYTES = 2_000_000  # of an experiment's files, and in characters of its keys and values
MOST_VALUES = 50_000  # each scalar, list and section is one
MOST_LEVELS = 32  # of lists, sections and `${...}` inside one another
MOST_DIGITS = 1_000
MOST_INTERPOLATIONS = 2_000
MOST_FILES = 1_000
LONGEST_CHAIN = 100  # of files that each build on the next
MOST_STAGES = 500
MOST_JOBS = 10_000  # of a grid


class PastLimit(UserError):
    """Settings that are past a limit. `place` is their file or key, and `excess` says what they have too much of."""

    def __init__(self, place: object, excess: str, limit: int, fix: str) -> None:
        super().__init__(f"{place}: {excess} (the limit is {limit:,}). {fix}")
        self._given = (str(place), excess, limit, fix)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._given


def too_deep(place: object) -> PastLimit:
    return PastLimit(place, "too many levels of nesting", MOST_LEVELS, "Flatten it.")


def too_many_digits(place: object) -> PastLimit:
    return PastLimit(place, "too many digits in a number", MOST_DIGITS, "If it is text, put it in quotes.")


def too_many_values(place: object) -> PastLimit:
    excess = "too many values, counting each repeat by an alias, `extends` or `${...}`"
    return PastLimit(place, excess, MOST_VALUES, "Remove the repeats, or keep long lists in data files.")


@dataclass
class Tally:
    """Adds up the size of the settings from one `place`, and raises `PastLimit` as soon as it is too much."""

    place: object
    values: int = 0
    characters: int = 0
    interpolations: int = 0

    def add(self, value: Any, level: int = 0) -> None:
        """Counts a value that lies `level` keys deep, with all that is in it. A shared part counts each time."""
        self.values += 1
        if self.values > MOST_VALUES:
            raise too_many_values(self.place)
        if level > MOST_LEVELS:
            raise too_deep(self.place)
        if isinstance(value, str):
            self._add_characters(len(value))
            self._add_interpolations_in(value)
        elif isinstance(value, Mapping):
            for key, inner in value.items():
                self._add_characters(len(str(key)))
                self.add(inner, level + 1 + str(key).count("."))
        elif isinstance(value, list | tuple):
            for inner in value:
                self.add(inner, level + 1)

    def add_interpolations(self, count: int = 1) -> None:
        self.interpolations += count
        if self.interpolations > MOST_INTERPOLATIONS:
            excess = "too many uses of `${...}`, counting each time that one leads to another"
            raise PastLimit(self.place, excess, MOST_INTERPOLATIONS, "Write some of the values out.")

    def _add_characters(self, count: int) -> None:
        self.characters += count
        if self.characters > MOST_BYTES:
            excess = "too many characters, counting each repeat by an alias, `extends` or `${...}`"
            raise PastLimit(self.place, excess, MOST_BYTES, "Remove the repeats, or keep long texts in files.")

    def _add_interpolations_in(self, text: str) -> None:
        if "${" not in text:
            return
        level = 0
        for sign in re.findall(r"\\.|\$\{|[][{}]", text):
            if sign == "${":
                self.add_interpolations()
            if sign == "${" or (level and sign in "[{"):
                level += 1
            elif level and sign in "]}":
                level -= 1
            if level > MOST_LEVELS:
                raise too_deep(self.place)
