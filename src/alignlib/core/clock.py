"""Where a step's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from alignlib.core.lazy import torch

PHASES = ("sampling", "scoring", "updating", "waiting")


class Clock:
    """A phase inside another takes its time away from that one."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._phase: str | None = None
        self._since = 0.0

    def reset(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch(name)
        try:
            with torch.profiler.record_function(name):
                yield
        finally:
            self._switch(outer)

    def _switch(self, name: str | None) -> str | None:
        before, now = self._phase, time.perf_counter()
        if before:
            self.seconds[before] += now - self._since
        self._phase, self._since = name, now
        return before
