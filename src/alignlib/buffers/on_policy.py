"""The buffer that trains on the latest rollout and then forgets it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from alignlib.core.batch import Batch
from alignlib.core.bounds import Count
from alignlib.core.registry import register
from alignlib.core.streams import stream


@register("buffer", "on-policy")
@dataclass
class OnPolicyBuffer:
    """The default `Buffer`: some epochs over the step's rollout, whole or in shuffled mini-batches."""

    family: ClassVar = "on-policy"

    epochs: Count = 1  # shuffled passes over a rollout
    mini_batch_size: Count | None = None  # rows per update; by default the whole rollout

    def add(self, rollout: Batch) -> None:
        self._rollout = rollout

    def release(self) -> None:
        """Lets go of the last rollout, so that it is not held while the next one is made."""
        if type(self).add is OnPolicyBuffer.add:  # a subclass's own `add` may read the last one
            self._rollout = Batch([])

    def batches(self) -> Iterator[Batch]:
        rollout = self._rollout
        size = self.mini_batch_size or len(rollout)
        for epoch in range(self.epochs):
            if size >= len(rollout):
                yield rollout
                continue
            # The responses to a prompt stay side by side, so that they can share a forward pass over it.
            shuffled = stream(*rollout.key, "mini-batches", epoch).permutation(len(rollout.runs))
            order = [index for run in shuffled for index in rollout.runs[run]]
            for start in range(0, len(order), size):
                yield rollout.select(order[start : start + size])

    def updates(self, rows: int) -> int:
        return self.epochs * math.ceil(rows / (self.mini_batch_size or rows))
