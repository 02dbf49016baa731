"""Training rows in tables. Which of them a step takes is a function of the seed and the step."""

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
    tables: Sequence[Table]
    kept: Sequence[numpy.ndarray]  # of each table, the examples that are not held out
    weights: Sequence[float] | None  # each table's share of an epoch; by default its size
    seed: int
    shuffle: bool
    _epoch: tuple[int, numpy.ndarray, numpy.ndarray] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        sizes = [len(each) for each in self.kept]
        self.size = sum(sizes)
        shares = numpy.cumsum(self.weights or sizes)
        # Even the lightest source is drawn from in every epoch.
        self._quotas = numpy.diff(numpy.rint([0, *(shares / shares[-1] * self.size)])).astype(int).clip(min=1)
        self.size = int(self._quotas.sum())

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii([[table.fingerprint for table in self.tables], self.weights]).encode())
        for indices in self.kept:
            digest.update(indices.astype("<i8").tobytes())
        return digest.hexdigest()

    def examples(self) -> Iterator[Example]:
        """In the order of the sources."""
        return (table[int(at)] for table, kept in zip(self.tables, self.kept, strict=True) for at in kept)

    def lengths(self) -> numpy.ndarray:
        return numpy.concatenate(
            [table.entries["length"][kept] for table, kept in zip(self.tables, self.kept, strict=True)]
        )

    def take(self, step: int, batch_size: int) -> list[Example]:
        """Steps count from 1. An epoch's last step takes the rows that remain."""
        epoch, position = divmod(step - 1, math.ceil(self.size / batch_size))
        if not self._epoch or self._epoch[0] != epoch:
            self._epoch = epoch, *self._order(epoch)
        tables, indices = (each[position * batch_size : (position + 1) * batch_size] for each in self._epoch[1:])
        return [self.tables[table][index] for table, index in zip(tables, indices, strict=True)]

    def spare(self, count: int, key: Key) -> list[Example]:
        draws = stream(*key)
        tables = draws.choice(len(self.tables), count, p=self._quotas / self.size)
        return [self.tables[table][int(draws.choice(self.kept[table]))] for table in tables]

    def _order(self, epoch: int) -> tuple[numpy.ndarray, numpy.ndarray]:
        """The table and the index of each example of an epoch."""
        quotas = self._quotas
        indices = [self._drawn(table, epoch * quota, quota) for table, quota in enumerate(quotas)]
        tables = numpy.repeat(numpy.arange(len(quotas), dtype=numpy.int16), quotas)
        if len(quotas) == 1 or not (self.shuffle or self.weights):
            return tables, numpy.concatenate(indices)
        # Spread evenly, so that every step has about the asked mix.
        order = numpy.concatenate([(numpy.arange(quota) + 0.5) / quota for quota in quotas]).argsort(kind="stable")
        return tables[order], numpy.concatenate(indices)[order]

    def _drawn(self, table: int, start: int, count: int) -> numpy.ndarray:
        """A stretch of a table's endless passes, so that a row comes again only after all the others."""
        kept = self.kept[table]
        passes = range(start // len(kept), (start + count - 1) // len(kept) + 1)
        orders = [
            stream(self.seed, "order", table, each).permutation(kept) if self.shuffle else kept for each in passes
        ]
        return numpy.concatenate(orders)[start % len(kept) :][:count]
