"""The interface of an on-policy buffer."""

from collections.abc import Iterator
from typing import Protocol

from alignlib.core.batch import Batch


class Buffer(Protocol):
    """Turns a step's experience into the batches of its optimizer updates.

    A buffer is a dataclass registered with `@register("buffer", NAME)`. It is built from the `buffer` section of the
    config, and trainers reach it as `run.buffer`. Every rank has its own copy and must yield the same batches, so draw
    random numbers from `stream(*rollout.key, ...)`. A buffer that keeps rows between steps also needs `state_dict`
    and `load_state_dict`, for which `Row.to_dict` and `Row.from_dict` convert rows to JSON values and back.
    """

    def add(self, rollout: Batch) -> None:
        """Takes the experience of one step: the sampled rows, with their per-token and per-row tensors."""

    def batches(self) -> Iterator[Batch]:
        """Yields one batch for each optimizer update of this step."""

    def updates(self, rows: int) -> int:
        """The number of batches for a step of `rows` rows. It sets the length of the learning-rate schedule."""
