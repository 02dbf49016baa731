"""The buffer that keeps the latest samples, as tokens alone, and gives them out again."""

from collections import deque
from dataclasses import dataclass
from typing import Any, ClassVar

from alignlib.core.batch import Batch, Row
from alignlib.core.bounds import Count
from alignlib.core.registry import register
from alignlib.core.streams import Key, stream


@register("buffer", "replay")
@dataclass
class ReplayBuffer:
    family: ClassVar = "replay"

    capacity: Count = 1000  # rows; the oldest go first

    def __post_init__(self) -> None:
        self._rows: deque[Row] = deque(maxlen=self.capacity)

    @property
    def full(self) -> bool:
        return len(self._rows) == self.capacity

    def add(self, rollout: Batch) -> None:
        self._rows.extend(Row(row.prompt, row.response, row.stopped) for row in rollout.rows)

    def draw(self, count: int, key: Key) -> Batch:
        """Uniformly, without replacement."""
        order = stream(*key, "replay").permutation(len(self._rows))
        return Batch([self._rows[index] for index in order[:count]], key)

    def updates(self, rows: int) -> int:
        return 1

    def state_dict(self) -> dict[str, Any]:
        return {"rows": [[row.prompt, row.response, row.stopped] for row in self._rows]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows = deque((Row(*row) for row in state["rows"]), maxlen=self.capacity)
