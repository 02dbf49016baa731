"""A run's data: its training rows, its held-out ones, and the account of both."""

import hashlib
import itertools
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy

from alignlib.core.batch import Batch
from alignlib.core.errors import UserError
from alignlib.core.streams import stream
from alignlib.data.cache import CHUNK, Table, content_of, load_table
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

HeldOut = list[tuple[Example, Columns]]


@dataclass
class Data:
    train: StoredRows | StreamedRows
    views: Views  # of the held-out rows
    tables: list[Table]  # all that both come from, but for streams
    columns: set[str]
    seed: int

    @property
    def held_out(self) -> list[Example]:
        return self.views.of_kind(self.views.builder.kind)

    def steps_per_epoch(self, batch_size: int) -> int:
        assert self.train.size, "a stream has no epochs"
        return math.ceil(self.train.size / batch_size)

    def batch(self, step: int, batch_size: int) -> Batch:
        return as_batch(self.train.take(step, batch_size), key=(self.seed, "train", step))

    def held_out_batch(self) -> Batch:
        """Its key has no step in it, so evaluations differ by the model and not by luck."""
        return as_batch(self.held_out, key=(self.seed, "eval"))

    @property
    def held_out_fingerprint(self) -> str:
        return hashlib.sha256("".join(map(content_of, self.held_out)).encode()).hexdigest()

    def report_streams(self) -> None:
        for cursor in self.train.cursors if isinstance(self.train, StreamedRows) else ():
            cursor.account.report(f"So far from {cursor.reader.name}")


def train_readers(settings: DataSettings, kind: Kind) -> list[Reader]:
    return [
        Reader(
            source, f"data.sources.{at}.path" if settings.sources else "data.path", kind == "text", settings.streaming
        )
        for at, source in enumerate(settings.train_sources)
    ]


def first_layout(reader: Reader, settings: DataSettings) -> str:
    for origin, row in itertools.islice(reader.rows(), CHUNK):
        with suppress(Malformed):  # it is reported when the rows are read in earnest
            return Item(origin, row, reader.columns, settings.reads_as_written).layout
    return "plain text"


def load_data(readers: Sequence[Reader], builder: ExampleBuilder, seed: int, all_by_default: bool = False) -> Data:
    """With `all_by_default`, every row is held out too unless the settings name some."""
    settings = builder.settings
    held_tables, held_out = _read_held_out(readers, builder)
    builders = [replace(builder, columns=reader.columns) for reader in readers]
    weights = [reader.source.weight for reader in readers if reader.source.weight]
    train: StoredRows | StreamedRows
    if settings.streaming:
        cursors = [Cursor(*pair, (seed, "order", at)) for at, pair in enumerate(zip(readers, builders, strict=True))]
        train, tables = StreamedRows(cursors, weights or [1.0], seed), []
        accounts = [cursor.account for cursor in cursors]
        keys = numpy.array([example.key for cursor in cursors for example in cursor.window], numpy.uint64)
    else:
        tables = list(map(load_table, readers, builders))
        kept = [numpy.arange(len(table)) for table in tables]
        if settings.eval_fraction:
            kept, held_out = _hold_out(tables, readers, settings, seed)
        train = StoredRows(tables, kept, weights or None, seed, settings.shuffle)
        accounts = [table.account for table in tables]
        keys = numpy.concatenate([table.entries["key"][indices] for table, indices in zip(tables, kept, strict=True)])
    for reader, account in zip(readers, accounts, strict=True):
        account.report(f"The start of {reader.name}" if settings.streaming else reader.name)
    for name, table in held_tables:
        table.account.report(f"Held out, {name}")
    if builder.kind == "labelled replies" and keys.min() == keys.max():
        raise UserError("KTO compares each prompt with another's response, so the data needs at least two prompts.")
    if not all_by_default:
        _report_totals(train.size, keys, [example for example, _ in held_out])
    elif not held_out:
        held_out = [
            (table[at], each.columns) for table, each in zip(tables, readers, strict=False) for at in range(len(table))
        ][: settings.eval_limit]
    tables = [*tables, *(table for _, table in held_tables)]
    columns = {name for account in (*accounts, *(table.account for table in tables)) for name in account.columns}
    return Data(train, Views(builder, held_out), tables, columns, seed)


def _read_held_out(train: Sequence[Reader], builder: ExampleBuilder) -> tuple[list[tuple[str, Table]], HeldOut]:
    settings = builder.settings
    key = "data.eval_path" if settings.eval_path else "data.eval_split"
    readers = [Reader(source, key, builder.kind == "text") for source in settings.held_out_sources]
    for reader, other in zip(readers, train, strict=False):
        if not settings.eval_path and reader.files and reader.files == other.files:
            raise UserError(
                f"data.eval_split: {other.name} has no other split. Use data.eval_path or data.eval_fraction."
            )
    tables = [(each.name, load_table(each, replace(builder, columns=each.columns, stage=None))) for each in readers]
    # Taken in turn from each source, so that a limit leaves some of all.
    places = sorted((at, number) for number, (_, table) in enumerate(tables) for at in range(len(table)))
    return tables, [(tables[number][1][at], readers[number].columns) for at, number in places[: settings.eval_limit]]


def _hold_out(
    tables: list[Table], readers: Sequence[Reader], settings: DataSettings, seed: int
) -> tuple[list[numpy.ndarray], HeldOut]:
    """Splits by distinct prompt, so that a repeated one never stands on both sides."""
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
    shared = numpy.isin(keys, numpy.array([example.key for example in held_out], numpy.uint64)).sum()
    apart = ", none shared" * bool(held_out and not shared)
    logger.info(f"Data: {f'{size:,} examples' if size else 'a stream'} to train on, {len(held_out):,} held out{apart}")
    if shared:
        logger.warning(
            f"{shared:,} training examples share their prompt with held-out ones, which flatters the evaluation."
        )
