"""Failures that are reported as a message, with no traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """A mistake in the settings or the input. The message names the place and the fix."""


class Problem(UserError):
    """A mistake in one setting. It carries its dotted `key`, so that no code has to read the message.

    `also` lists any other keys that take part in it. The message stands alone: it names the key and the fix.
    """

    def __init__(self, key: str, message: str, also: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.key = key
        self.also = tuple(also)

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, *self.also)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.key, str(self), self.also)  # errors travel between ranks


class SeveralErrors(UserError):
    """Mistakes that are raised together, one to a line."""

    def __init__(self, errors: Iterable[UserError]) -> None:
        self.errors = list(errors)
        super().__init__("\n".join(map(str, self.errors)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors,)


class RunError(Exception):
    """A correctly described run that could not go on."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.status = 128 + signal  # the exit status, by the shell's convention


def suggest(wrong: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest choice, or all of them."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    if nearest := difflib.get_close_matches(str(wrong).lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]}?"
    return f"Choose from: {', '.join(sorted(names.values()))}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def separate(error: UserError) -> list[UserError]:
    """The single mistakes that an error stands for."""
    return error.errors if isinstance(error, SeveralErrors) else [error]


class Problems:
    """Collects mistakes, so that the user hears of them all at once."""

    def __init__(self) -> None:
        self.found: list[UserError] = []
        self.broken: set[str] = set()  # the config sections and keys that cannot be used as they stand

    @property
    def keys(self) -> set[str]:
        """The keys that have a mistake of their own."""
        return {error.key for error in self.found if isinstance(error, Problem)}

    def add(self, error: UserError, *broken: str) -> None:
        """Adds each mistake of `error`, unless another check has already said the same."""
        for mistake in separate(error):
            if str(mistake) not in map(str, self.found):
                self.found.append(mistake)
        self.broken.update(broken)

    @contextmanager
    def noted(self, *broken: str) -> Iterator[None]:
        """Collects a `UserError` of the block, and goes on after it."""
        try:
            yield
        except UserError as error:
            self.add(error, *broken)

    def refuse(self) -> None:
        """Raises all that was collected, if anything was."""
        if len(self.found) == 1:
            raise self.found[0]
        if self.found:
            raise SeveralErrors(self.found)
