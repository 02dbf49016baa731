"""Output whose reader may leave early, as `head` does. The work goes on, and what it prints is dropped."""

import errno
import io
import os
import sys
from typing import Any, TextIO

from rich.console import Console

READER_IS_GONE = (errno.EPIPE, errno.EIO)  # a pipe that was closed, and a terminal


class _Outlet(io.FileIO):
    has_failed = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Any other error, such as a full disk, is raised once: Python's last flush would add a traceback.
            if error.errno not in READER_IS_GONE and not self.has_failed:
                self.has_failed = True
                raise
            return len(data)


def outlet(descriptor: int, encoding: str, errors: str, owned: bool = True) -> TextIO:
    """A text stream to a file descriptor, on which a write succeeds even if no one reads any more."""
    raw = _Outlet(descriptor, "w", closefd=owned)
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding=encoding, errors=errors, line_buffering=True)


def outlive_readers() -> None:
    """Makes outlets of stdout and stderr. Only a process of our own may call it, before it opens any file."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if stream := getattr(sys, name):
            setattr(sys, name, outlet(descriptor, stream.encoding, stream.errors, owned=False))
        else:  # closed from the start: the next file to be opened would get its number, and all that is printed
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, outlet(descriptor, "utf-8", "replace", owned=False))


class LastingConsole(Console):
    """A console that outlives a closed pipe, on which rich would exit. A script's streams are not ours to replace."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), self.file.fileno())  # or Python's last flush would fail
