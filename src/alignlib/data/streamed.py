"""Training rows that are read and tokenised as they are needed, a window at a time."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy

from alignlib.core.errors import UserError
from alignlib.core.streams import Key, stream
from alignlib.data.cache import chunks, content_of
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.examples import Example
from alignlib.data.sources import Reader
from alignlib.data.stats import DataStats


@dataclass
class Cursor:
    """A place in one source, which starts again at its end."""

    reader: Reader
    builder: ExampleBuilder
    key: Key
    account: DataStats = field(default_factory=DataStats)  # of the first pass, so far

    def __post_init__(self) -> None:
        self._seek(passes=0, windows=0)
        self._fill()
        self.opening = self._window_hash()

    def _window_hash(self) -> str:
        return hashlib.sha256("".join(map(content_of, self.window)).encode()).hexdigest()

    def next(self) -> Example:
        self._fill()
        self.taken += 1
        return self.window[self.taken - 1]

    def state_dict(self) -> dict[str, Any]:
        place = {"passes": self.passes, "windows": self.windows, "taken": self.taken}
        return place | {"window": self._window_hash(), "account": asdict(self.account)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seek(state["passes"], state["windows"] - 1)
        self._read_window()
        if self._window_hash() != state["window"]:
            raise UserError(
                f"{self.reader.name} has changed where the run stopped. Restore it, or choose a new output_dir."
            )
        self.taken, self.account = state["taken"], DataStats(**state["account"])

    def _seek(self, passes: int, windows: int) -> None:
        """Earlier rows are read again, but not tokenised."""
        self.passes, self.windows, self.taken = passes, windows, 0
        self.window: list[Example] = []
        self._chunks = itertools.islice(chunks(self.reader.rows(), self.builder.settings.window), windows, None)

    def _fill(self) -> None:
        while self.taken == len(self.window):
            if not self._read_window():
                if not self.account.examples:
                    raise UserError(f"{self.reader.key} has no usable row: {self.account.losses()}.")
                self._seek(self.passes + 1, 0)

    def _read_window(self) -> bool:
        if not (chunk := next(self._chunks, None)):
            return False
        self.window, account = self.builder(chunk)
        if self.builder.settings.shuffle:
            order = stream(*self.key, self.passes, self.windows).permutation(len(self.window))
            self.window = [self.window[index] for index in order]
        if not self.passes:
            self.account.add(account)
        self.windows, self.taken = self.windows + 1, 0
        return True


@dataclass
class StreamedRows:
    cursors: Sequence[Cursor]
    weights: Sequence[float]
    seed: int

    size = None

    @property
    def fingerprint(self) -> str:
        """Of the first windows alone: the rest may be too large to read twice."""
        return hashlib.sha256(ascii([[each.opening for each in self.cursors], self.weights]).encode()).hexdigest()

    def examples(self) -> Iterator[Example]:
        raise UserError("A stream's rows are not known beforehand, as this needs. Remove data.streaming.")

    def lengths(self) -> numpy.ndarray:
        """Of the windows in hand."""
        return numpy.array([max(map(len, example.rows)) for cursor in self.cursors for example in cursor.window])

    def take(self, step: int, batch_size: int) -> list[Example]:
        chances = [weight / sum(self.weights) for weight in self.weights]
        chosen = stream(self.seed, "mix", step).choice(len(chances), batch_size, p=chances)
        return [self.cursors[index].next() for index in chosen]

    def spare(self, count: int, key: Key) -> list[Example]:
        """From the windows in hand."""
        draws = stream(*key)
        chosen = draws.choice(len(self.weights), count, p=numpy.divide(self.weights, sum(self.weights)))
        return [window[draws.integers(len(window))] for window in (self.cursors[index].window for index in chosen)]

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": [cursor.state_dict() for cursor in self.cursors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for cursor, saved in zip(self.cursors, state["cursors"], strict=False):
            cursor.load_state_dict(saved)
