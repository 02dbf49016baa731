"""DistiLLM's replay buffer."""

from collections import deque
from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch, Row
from alignlib.core.bounds import Count
from alignlib.core.registry import register
from alignlib.core.streams import Key, stream

# A checkpoint lists these fields of each row by position under "rows", and the rest by name under "other_fields".
# Older checkpoints have "rows" alone.
_POSITIONAL = ("prompt_ids", "response_ids", "stopped")


@register("buffer", "replay")
@dataclass
class ReplayBuffer:
    """Keeps the most recently sampled rows, so that a step can train on them again instead of sampling.

    It keeps their tokens only, with no records and no tensors, and is saved with every checkpoint.
    """

    family: ClassVar = "replay"

    capacity: Count = 1000  # rows; the oldest go first

    def __post_init__(self) -> None:
        self._rows: deque[Row] = deque(maxlen=self.capacity)

    @property
    def full(self) -> bool:
        """Whether the buffer has reached its capacity."""
        return len(self._rows) == self.capacity

    def add(self, rollout: Batch) -> None:
        """Keeps each row just as a checkpoint would restore it, so that a resume changes nothing."""
        self._rows.extend(Row.from_dict(row.to_dict(as_array=True)) for row in rollout.rows)

    def draw(self, count: int, key: Key) -> Batch:
        """A batch of up to `count` rows, drawn uniformly without replacement from the random stream of `key`."""
        order = stream(*key, "replay").permutation(len(self._rows))
        return Batch([self._rows[index] for index in order[:count]], key)

    def updates(self, rows: int) -> int:
        """A step makes one optimizer update, whether it samples or replays."""
        return 1

    def state_dict(self) -> dict[str, Any]:
        rows = [row.to_dict() for row in self._rows]
        return {
            "rows": [[row[name] for name in _POSITIONAL] for row in rows],
            "other_fields": [{name: row[name] for name in row if name not in _POSITIONAL} for row in rows],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows.clear()
        other_fields = state.get("other_fields") or [{} for _ in state["rows"]]
        for positional, named in zip(state["rows"], other_fields, strict=True):
            self._rows.append(Row.from_dict(dict(zip(_POSITIONAL, positional, strict=True)) | named))
