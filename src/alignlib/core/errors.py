"""Failures that are reported as a message, with no traceback."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class UserError(Exception):
    """A mistake in the settings or the input. The message names the place and the fix."""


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


@contextmanager
def under_key(usual: str, actual: str) -> Iterator[None]:
    """A component's messages name its usual section. This makes them name the one where it stands."""
    try:
        yield
    except (UserError, RunError) as error:
        error.args = (re.sub(rf"(?<![\w./-]){usual}\.(?!parts\.)(?=[a-z]{{3}})", lambda _: f"{actual}.", str(error)),)
        raise


Tolerance = Callable[[], AbstractContextManager[Any]]  # around work that later checks can do without


class Problems:
    """Mistakes that are reported together."""

    def __init__(self) -> None:
        self.found: list[str] = []
        self.broken: set[str] = set()  # the config sections that cannot be used as they stand

    def add(self, message: str, *broken: str) -> None:
        self.found += [message] * (message not in self.found)
        self.broken.update(broken)

    @contextmanager
    def noted(self, *broken: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.add(str(error), *broken)

    def refuse(self) -> None:
        if self.found:
            raise UserError("\n".join(self.found))
