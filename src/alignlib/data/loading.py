"""Loading a run's data: its training rows and its held-out rows, with a report on both."""

import hashlib
import itertools
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy

from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.core.streams import stream
from alignlib.data.cache import CHUNK, Table, content_of, load_table, released_table
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.examples import Example, as_batch
from alignlib.data.files import Malformed
from alignlib.data.schemas import Item
from alignlib.data.settings import Columns, DataSettings, Kind
from alignlib.data.sources import Reader
from alignlib.data.stored import StoredRows
from alignlib.data.streamed import Cursor, StreamedRows
from alignlib.data.views import Views

logger = logging.getLogger(__name__)

HeldOut = list[tuple[Example, Columns]]  # each example with the column names of its source


class Split(NamedTuple):
    """Cached examples, divided by `data.eval_fraction`."""

    train: StoredRows
    held_out: HeldOut


@dataclass
class Data:
    """The training and held-out examples of a run. `load_data` makes it, and every rank has all of it."""

    train: StoredRows | StreamedRows
    views: Views  # the held-out rows
    tables: list[Table]  # the cached tables of training and held-out rows; a stream has none
    columns: set[str]  # the names of all columns that any row has
    seed: int

    @property
    def held_out(self) -> list[Example]:
        """The held-out examples, in the form that the algorithm trains on."""
        return self.views.of_kind(self.views.builder.kind)

    @property
    def has_images(self) -> bool:
        """Whether any row is known to have an image. Of a stream, only the start has been read."""
        streamed = (example.rows[0].images for cursor in self._cursors for example in cursor.window)
        return any(table.has_images for table in self.tables) or any(streamed)

    def steps_per_epoch(self, batch_size: int) -> int:
        """The number of steps that take every training example once. The last may be short."""
        assert self.train.size, "a stream has no epochs"
        return math.ceil(self.train.size / batch_size)

    def batch(self, step: int, batch_size: int) -> Batch:
        """The batch of a training step, counting from 1. Its random key is `(seed, "train", step)`."""
        return as_batch(self.train.take(step, batch_size), key=(self.seed, "train", step))

    def held_out_batch(self) -> Batch:
        """All held-out examples. The random key has no step in it, so evaluations differ by the model, not by luck."""
        return as_batch(self.held_out, key=(self.seed, "eval"))

    @property
    def held_out_fingerprint(self) -> str:
        """A hash of the held-out examples' content."""
        return hashlib.sha256("".join(map(content_of, self.held_out)).encode()).hexdigest()

    def report_streams(self) -> None:
        """Logs the stats of all that each streamed source has given so far."""
        for cursor in self._cursors:
            cursor.stats.report(f"So far from {cursor.reader.name}")

    @property
    def _cursors(self) -> Sequence[Cursor]:
        return self.train.cursors if isinstance(self.train, StreamedRows) else ()


def train_readers(settings: DataSettings, kind: Kind) -> list[Reader]:
    """A reader for each training source."""
    readers = []
    for at, source in enumerate(settings.train_sources):
        key = f"data.sources.{at}.path" if settings.sources else "data.path"
        readers.append(Reader(source, key, as_document=kind == "text", streaming=settings.streaming))
    return readers


def first_schema(reader: Reader, settings: DataSettings) -> str:
    """The schema of a source's first well-formed row, from which `data.template=auto` picks a template."""
    for origin, row in itertools.islice(reader.rows(), CHUNK):
        with suppress(Malformed):  # reported later, when the source is tokenised
            return Item(origin, row, reader.columns, settings.reads_as_written).schema
    return "plain text"


def load_data(readers: Sequence[Reader], builder: ExampleBuilder, seed: int, all_by_default: bool = False) -> Data:
    """Tokenises the sources or opens their streams, sets the held-out rows aside, and logs what was read.

    `all_by_default` is for jobs that only evaluate: unless the settings name held-out rows, every row counts as one.
    """
    settings = builder.settings
    for reader in readers:
        reader.report()
    held_tables, held_out = _read_held_out(readers, builder)
    builders = [replace(builder, columns=reader.columns) for reader in readers]
    train: StoredRows | StreamedRows
    if settings.streaming:
        cursors = [Cursor(*pair, (seed, "order", at)) for at, pair in enumerate(zip(readers, builders, strict=True))]
        train, tables = StreamedRows(cursors, _weights(readers) or [1.0], seed), []
        all_stats = [cursor.stats for cursor in cursors]
        keys = numpy.array([example.key for cursor in cursors for example in cursor.window], numpy.uint64)
    else:
        tables = list(map(load_table, readers, builders))
        train, set_aside = _split(tables, readers, settings, seed)
        held_out += set_aside
        all_stats = [table.stats for table in tables]
        keys = numpy.concatenate(
            [table.entries["key"][indices] for table, indices in zip(tables, train.kept, strict=True)]
        )
    for reader, stats in zip(readers, all_stats, strict=True):
        stats.report(f"The start of {reader.name}" if settings.streaming else reader.name)
    for name, table in held_tables:
        table.stats.report(f"Held out, {name}")
    if builder.kind == "labelled replies" and keys.min() == keys.max():
        raise UserError("KTO compares each prompt with another's response, so the data needs at least two prompts.")
    if not all_by_default:
        _report_totals(train.size, keys, [example for example, _ in held_out])
    elif not held_out:
        for table, reader in zip(tables, readers, strict=False):  # a stream has no table
            held_out += [(table[at], reader.columns) for at in range(len(table))]
        held_out = held_out[: settings.eval_limit]
    tables = [*tables, *(table for _, table in held_tables)]
    columns = {name for stats in (*all_stats, *(table.stats for table in tables)) for name in stats.columns}
    return Data(train, Views(builder, held_out), tables, columns, seed)


def released_split(readers: Sequence[Reader], builder: ExampleBuilder, seed: int) -> Split | None:
    """The examples as the first release made them, if the token cache still has its tables of these very files."""
    if builder.settings.streaming:
        return None
    found = (released_table(reader, replace(builder, columns=reader.columns)) for reader in readers)
    tables = [table for table in found if table]
    return _split(tables, readers, builder.settings, seed) if len(tables) == len(readers) else None


def _split(tables: list[Table], readers: Sequence[Reader], settings: DataSettings, seed: int) -> Split:
    kept, held_out = [numpy.arange(len(table)) for table in tables], HeldOut()
    if settings.eval_fraction:
        kept, held_out = _hold_out(tables, readers, settings, seed)
    return Split(StoredRows(tables, kept, _weights(readers) or None, seed, settings.shuffle), held_out)


def _weights(readers: Sequence[Reader]) -> list[float]:
    return [reader.source.weight for reader in readers if reader.source.weight]


def _read_held_out(train: Sequence[Reader], builder: ExampleBuilder) -> tuple[list[tuple[str, Table]], HeldOut]:
    """The named tables of `data.eval_path` or `data.eval_split`, and their examples up to `data.eval_limit`."""
    settings = builder.settings
    key = "data.eval_path" if settings.eval_path else "data.eval_split"
    readers = [Reader(source, key, builder.kind == "text", for_training=False) for source in settings.held_out_sources]
    for reader, other in zip(readers, train, strict=False):
        if not settings.eval_path and reader.reads_as(other):
            raise UserError(
                f"data.eval_split: {other.name} has no other split. Use data.eval_path or data.eval_fraction."
            )
    for reader in readers:
        reader.report()
    tables = [(each.name, load_table(each, replace(builder, columns=each.columns, stage=None))) for each in readers]
    # The sources take turns, so that `data.eval_limit` leaves rows of each.
    places = sorted((at, number) for number, (_, table) in enumerate(tables) for at in range(len(table)))
    return tables, [(tables[number][1][at], readers[number].columns) for at, number in places[: settings.eval_limit]]


def _hold_out(
    tables: list[Table], readers: Sequence[Reader], settings: DataSettings, seed: int
) -> tuple[list[numpy.ndarray], HeldOut]:
    """Applies `data.eval_fraction`. Returns each table's remaining indices, and the held-out examples.

    It splits by distinct prompt, so that a repeated prompt is never both trained on and held out.
    """
    fraction = settings.eval_fraction
    distinct = numpy.unique(numpy.concatenate([table.entries["key"] for table in tables]))
    keys = stream(seed, "hold-out").permutation(distinct)[: max(1, round(fraction * len(distinct)))]
    held = [numpy.isin(table.entries["key"], keys[: settings.eval_limit]) for table in tables]
    if any(mask.all() for mask in held):
        raise UserError(f"data.eval_fraction={fraction} leaves a source with no prompt to train on. Lower it.")
    examples = [
        (table[int(at)], reader.columns)
        for table, reader, mask in zip(tables, readers, held, strict=True)
        for at in mask.nonzero()[0]
    ]
    return [(~mask).nonzero()[0] for mask in held], examples


def _report_totals(size: int | None, keys: numpy.ndarray, held_out: list[Example]) -> None:
    """Logs both sizes, and warns if any of the training examples' `keys` is held out too."""
    shared = numpy.isin(keys, numpy.array([example.key for example in held_out], numpy.uint64)).sum()
    training = f"{size:,} examples" if size else "a stream"
    apart = ", none shared" if held_out and not shared else ""
    logger.info(f"Data: {training} to train on, {len(held_out):,} held out{apart}")
    if shared:
        logger.warning(
            f"{shared:,} training examples share their prompt with held-out ones, which flatters the evaluation."
        )
