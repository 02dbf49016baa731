"""What an on-policy buffer is."""

from collections.abc import Iterator
from typing import Protocol

from alignlib.core.batch import Batch


class Buffer(Protocol):
    def add(self, rollout: Batch) -> None: ...

    def batches(self) -> Iterator[Batch]:
        """One batch for each optimizer update of this step."""

    def updates(self, rows: int) -> int:
        """How many batches a step of so many rows gives, which sets the length of the schedule."""
