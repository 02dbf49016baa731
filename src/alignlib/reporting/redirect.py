"""Keeping other libraries quiet, on the terminal and on the network."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from alignlib.reporting.terminal import Terminal

# Nothing leaves the machine unasked.
PRIVATE = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"}


def keep_private() -> None:
    for name, value in PRIVATE.items():
        os.environ.setdefault(name, value)


@contextmanager
def redirect_output(log: Path, kept: int = 1) -> Iterator[TextIO]:
    """Redirects the descriptors, since compiled libraries write to them directly. Yields the real `kept` one."""
    sys.stdout.flush()
    saved = os.dup(1), os.dup(2)
    with (
        log.open("a") as file,
        open(os.dup(kept), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as real,
    ):
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        try:
            yield real
        finally:
            with suppress(OSError):  # the log's disk may be full
                sys.stdout.flush()
                sys.stderr.flush()
            for number, descriptor in enumerate(saved, 1):
                os.dup2(descriptor, number)
                os.close(descriptor)


@contextmanager
def own_terminal(level: int = logging.INFO) -> Iterator[Terminal]:
    """For a command with no run folder. Only what alignlib says is shown."""
    keep_private()
    with redirect_output(Path(os.devnull)) as stream:
        terminal = Terminal(stream, silent=False)
        terminal.setLevel(level)
        with terminal.listening():
            yield terminal
