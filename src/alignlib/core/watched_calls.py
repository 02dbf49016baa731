"""Notes of the calls of a user's code that a process is in, for another process that watches it.

A note is a file, which exists for as long as its call runs. The watcher reads from it when to end a process that is
stuck, and what a process was doing when it died.
"""

import faulthandler
import json
import os
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

GRACE_SECONDS = 5  # after its time limit, in which a call may still end by itself
SHOW_STACK = signal.SIGURG  # nothing else sends it, and a process that has no handler ignores it

_notes: Path | None = None  # the folder for this process's notes, if it is watched


@dataclass(frozen=True)
class Call:
    """One call of a user's code."""

    title: str  # what is called, as a message would start
    limit_key: str  # the setting that holds the time limit
    seconds: float | None
    started: float  # by `time.monotonic`, which all processes of a machine share
    pid: int
    runs_beside: bool = False  # the process does other work meanwhile, so its death says nothing of the call

    @property
    def is_stuck(self) -> bool:
        return self.seconds is not None and time.monotonic() > self.started + self.seconds + GRACE_SECONDS

    def too_slow(self, detail: str = "") -> str:
        """The message for a call that has passed its limit."""
        return f"{self.title} gave no answer in {self.seconds:g} seconds{detail}. Fix it, or raise {self.limit_key}."


def is_watched() -> bool:
    return _notes is not None


@contextmanager
def watched_through(notes: Path) -> Iterator[None]:
    """Has this process leave its notes in a folder during the block, and print its stack when the watcher asks."""
    global _notes
    _notes = notes
    faulthandler.register(SHOW_STACK, file=2)
    try:
        yield
    finally:
        faulthandler.unregister(SHOW_STACK)
        _notes = None


class Note:
    """Tells any watcher of a call, from when it is made until `close`. A full disk only leaves the call unwatched."""

    def __init__(self, title: str, limit_key: str, seconds: float | None, runs_beside: bool = False) -> None:
        self.call = Call(title, limit_key, seconds, time.monotonic(), os.getpid(), runs_beside)
        self._file = _notes / f"{uuid.uuid4()}.call" if _notes else None
        if self._file:
            with suppress(OSError):
                self._file.write_text(json.dumps(asdict(self.call)))

    def close(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)


def running_calls(notes: Path) -> list[Call]:
    """The calls that have begun and not ended, the latest first."""
    calls = []
    for file in notes.glob("*.call"):
        with suppress(OSError, ValueError):  # it is just being written or removed
            calls.append(Call(**json.loads(file.read_text())))
    return sorted(calls, key=lambda call: call.started, reverse=True)
