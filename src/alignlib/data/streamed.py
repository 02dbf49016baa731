"""Streamed training examples, which are read and tokenised as they are needed, one window at a time."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from alignlib.core.errors import UserError
from alignlib.core.streams import Key, stream
from alignlib.data.cache import BUILDER_VERSION, chunks, content_of
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.examples import Example
from alignlib.data.sources import Reader
from alignlib.data.stats import DataStats

logger = logging.getLogger(__name__)


@dataclass
class Cursor:
    """A position in one streamed source, which starts again when it ends. `load_data` makes one for each source.

    The position is three counts: the finished `passes` over the source, the `windows` read in this pass, and the
    examples `taken` from the current `window`. `opening` is a hash of the very first window.
    """

    reader: Reader
    builder: ExampleBuilder
    key: Key  # names the random streams that shuffle its windows
    stats: DataStats = field(default_factory=DataStats)  # of the rows read so far, in the first pass only

    def __post_init__(self) -> None:
        self._seek(passes=0, windows=0)
        self._fill()
        self.opening = self._window_hash()

    def _window_hash(self) -> str:
        return hashlib.sha256("".join(map(content_of, self.window)).encode()).hexdigest()

    def next(self) -> Example:
        """The next example."""
        self._fill()
        self.taken += 1
        return self.window[self.taken - 1]

    def one_pass(self) -> Iterator[Example]:
        """Every example of the source once, in its order. The position does not move."""
        for chunk in chunks(self.reader.rows(), self.builder.settings.window):
            yield from self.builder(chunk)[0]

    def state_dict(self) -> dict[str, Any]:
        place = {"passes": self.passes, "windows": self.windows, "taken": self.taken, "builder": BUILDER_VERSION}
        return place | {"window": self._window_hash(), "account": self.stats.to_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes back to a saved position, and refuses if the window there has changed."""
        self._seek(state["passes"], state["windows"] - 1)
        self._read_window()
        is_same = self._window_hash() == state["window"]
        if state.get("builder") != BUILDER_VERSION:  # its rows cannot all be compared, so a change may be ours
            finding = "may give other tokens further on" if is_same else "gives other tokens where the run stopped"
            logger.warning(f"This version corrects how some rows become tokens. {self.reader.name} {finding}.")
        elif not is_same:
            raise UserError(
                f"{self.reader.name} has changed where the run stopped. Restore it, or choose a new output_dir."
            )
        self.taken, self.stats = min(state["taken"], len(self.window)), DataStats.from_dict(state["account"])

    def _seek(self, passes: int, windows: int) -> None:
        """Moves to just before a window. The rows before it are read again, but not tokenised."""
        self.passes, self.windows, self.taken = passes, windows, 0
        self.window: list[Example] = []
        self._chunks = itertools.islice(chunks(self.reader.rows(), self.builder.settings.window), windows, None)

    def _fill(self) -> None:
        """Reads windows until one has an example left to take."""
        while self.taken == len(self.window):
            if not self._read_window():
                if not self.stats.examples:
                    raise self.stats.refusal(self.reader.key, self.reader.name)
                self._seek(self.passes + 1, 0)

    def _read_window(self) -> bool:
        """Tokenises and shuffles the next window. Returns False at the end of the source."""
        if not (chunk := next(self._chunks, None)):
            return False
        self.window, stats = self.builder(chunk)
        if self.builder.settings.shuffle:
            order = stream(*self.key, self.passes, self.windows).permutation(len(self.window))
            self.window = [self.window[index] for index in order]
        if not self.passes:
            self.stats.add(stats)
        self.windows, self.taken = self.windows + 1, 0
        return True


@dataclass
class StreamedRows:
    """Training examples from streams, mixed at random by weight. `load_data` makes it.

    It offers the methods of `StoredRows`, but has a position, which checkpoints save.
    """

    cursors: Sequence[Cursor]
    weights: Sequence[float]
    seed: int

    size = None  # a stream has no known length

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and of each source's first window. The rest may be too large to read twice."""
        return hashlib.sha256(ascii([[each.opening for each in self.cursors], self.weights]).encode()).hexdigest()

    def examples(self) -> Iterator[Example]:
        """Always refuses, since a stream cannot be listed beforehand."""
        raise UserError("This needs all rows beforehand, and a stream's rows are not known. Remove data.streaming.")

    def lengths(self) -> numpy.ndarray:
        """The number of tokens in each example's longest row, for the current windows: `[examples]`."""
        return numpy.array([max(map(len, example.rows)) for cursor in self.cursors for example in cursor.window])

    def take(self, step: int, batch_size: int) -> list[Example]:
        """The next examples. `step` only picks their sources, so steps must be taken in order, once each."""
        chances = [weight / sum(self.weights) for weight in self.weights]
        chosen = stream(self.seed, "mix", step).choice(len(chances), batch_size, p=chances)
        return [self.cursors[index].next() for index in chosen]

    def spare(self, count: int, key: Key) -> list[Example]:
        """`count` examples drawn with replacement from the current windows. No cursor moves."""
        draws = stream(*key)
        chosen = draws.choice(len(self.weights), count, p=numpy.divide(self.weights, sum(self.weights)))
        return [window[draws.integers(len(window))] for window in (self.cursors[index].window for index in chosen)]

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": [cursor.state_dict() for cursor in self.cursors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for cursor, saved in zip(self.cursors, state["cursors"], strict=False):
            cursor.load_state_dict(saved)
