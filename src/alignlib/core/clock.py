"""Timing of the phases of a training step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from alignlib.core.lazy import torch

PHASES = ("sampling", "scoring", "updating", "waiting")


class Clock:
    """Adds up the wall-clock `seconds` that a rank spends in each of `PHASES`. Every `Ranks` object has one.

    Phases may nest. Time in an inner phase counts for that phase alone, so no second is counted twice.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._phase: str | None = None
        self._since = 0.0

    def reset(self) -> None:
        """Sets every phase's time back to zero."""
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Counts the block's time towards the phase `name`, and labels it in torch's profiler."""
        outer = self._switch(name)
        try:
            with torch.profiler.record_function(name):
                yield
        finally:
            self._switch(outer)

    def _switch(self, name: str | None) -> str | None:
        """Charges the time since the last switch to the current phase, starts `name`, and returns the old phase."""
        before, now = self._phase, time.perf_counter()
        if before:
            self.seconds[before] += now - self._since
        self._phase, self._since = name, now
        return before
