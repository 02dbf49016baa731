"""The order of cached training examples. Which ones a step takes depends only on the seed and the step."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy

from alignlib.core.streams import Key, stream
from alignlib.data.cache import Table
from alignlib.data.examples import Example


@dataclass
class StoredRows:
    """Training examples from the token cache, shuffled and mixed by weight. `load_data` makes it.

    It has no state to save, since any step's examples can be computed directly. `size` is the length of an epoch.
    `StreamedRows` offers the same methods for streams.
    """

    tables: Sequence[Table]
    kept: Sequence[numpy.ndarray]  # for each table, the indices of the examples that are not held out
    weights: Sequence[float] | None  # each table's share of an epoch; by default its size
    seed: int
    shuffle: bool
    _epoch: tuple[int, numpy.ndarray, numpy.ndarray] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        sizes = [len(each) for each in self.kept]
        self.size = sum(sizes)
        shares = numpy.cumsum(self.weights or sizes)
        # A quota is the number of examples that a table gives to each epoch. Even the lightest source gives one.
        self._quotas = numpy.diff(numpy.rint([0, *(shares / shares[-1] * self.size)])).astype(int).clip(min=1)
        self.size = int(self._quotas.sum())

    @property
    def fingerprint(self) -> str:
        """A hash of the examples and the weights, by which a resume recognises its data."""
        digest = hashlib.sha256(ascii([[table.fingerprint for table in self.tables], self.weights]).encode())
        for indices in self.kept:
            digest.update(indices.astype("<i8").tobytes())
        return digest.hexdigest()

    def examples(self) -> Iterator[Example]:
        """Every training example once, in the order of the sources."""
        return (table[int(at)] for table, kept in zip(self.tables, self.kept, strict=True) for at in kept)

    def lengths(self) -> numpy.ndarray:
        """The number of tokens in each example's longest row: `[examples]`."""
        return numpy.concatenate(
            [table.entries["length"][kept] for table, kept in zip(self.tables, self.kept, strict=True)]
        )

    def take(self, step: int, batch_size: int) -> list[Example]:
        """The examples of a step, counting from 1. An epoch's last step takes those that remain."""
        epoch, position = divmod(step - 1, math.ceil(self.size / batch_size))
        if not self._epoch or self._epoch[0] != epoch:
            self._epoch = epoch, *self._order(epoch)
        tables, indices = (each[position * batch_size : (position + 1) * batch_size] for each in self._epoch[1:])
        return [self.tables[table][index] for table, index in zip(tables, indices, strict=True)]

    def spare(self, count: int, key: Key) -> list[Example]:
        """`count` examples drawn with replacement from the random stream of `key`. Training's order is unaffected."""
        draws = stream(*key)
        tables = draws.choice(len(self.tables), count, p=self._quotas / self.size)
        return [self.tables[table][int(draws.choice(self.kept[table]))] for table in tables]

    def _order(self, epoch: int) -> tuple[numpy.ndarray, numpy.ndarray]:
        """For each position in an epoch, the number of its table and its index in that table."""
        quotas = self._quotas
        indices = [self._drawn(table, epoch * quota, quota) for table, quota in enumerate(quotas)]
        tables = numpy.repeat(numpy.arange(len(quotas), dtype=numpy.int16), quotas)
        if len(quotas) == 1 or not (self.shuffle or self.weights):
            return tables, numpy.concatenate(indices)
        # Each table's examples are spread evenly over the epoch, so that every step has about the requested mix.
        order = numpy.concatenate([(numpy.arange(quota) + 0.5) / quota for quota in quotas]).argsort(kind="stable")
        return tables[order], numpy.concatenate(indices)[order]

    def _drawn(self, table: int, start: int, count: int) -> numpy.ndarray:
        """`count` indices from position `start` of an endless sequence of passes over a table.

        An example thus comes again only after all the others of its table.
        """
        kept = self.kept[table]
        passes = range(start // len(kept), (start + count - 1) // len(kept) + 1)
        orders = [
            stream(self.seed, "order", table, each).permutation(kept) if self.shuffle else kept for each in passes
        ]
        return numpy.concatenate(orders)[start % len(kept) :][:count]
