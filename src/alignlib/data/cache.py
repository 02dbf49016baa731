"""Tokenised sources on disk, mapped into memory. docs/data.md describes the format."""

import collections
import hashlib
import itertools
import json
import logging
import mmap
import multiprocessing
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy

from alignlib.core import storage
from alignlib.core.batch import Record, Row
from alignlib.core.errors import UserError
from alignlib.core.signals import die_with_parent
from alignlib.core.storage import one_at_a_time
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.examples import Example
from alignlib.data.files import Rows
from alignlib.data.schemas import References
from alignlib.data.settings import Columns, DataSettings
from alignlib.data.sources import Reader
from alignlib.data.stats import DataStats

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
BUILDER_VERSION = 3  # raise it when the same rows and settings come to give other tokens
CHUNK = 1000  # rows
MOST_WORKERS = 16
INDEX = numpy.dtype([("bytes", "<u4"), ("length", "<u4"), ("key", "<u8")])

Chunk = Sequence[tuple[str, Any]]
Packed = tuple[bytes, bytes, bytes, DataStats]  # a chunk's lines, its part of the index, and a hash of its content


class Table:
    def __init__(self, folder: Path, columns: Columns, as_written: bool) -> None:
        self._columns, self._as_written = columns, as_written
        facts = json.loads((folder / "table.json").read_bytes())
        self.account, self.fingerprint = DataStats(**facts["account"]), facts["fingerprint"]
        self.entries = numpy.fromfile(folder / "index.bin", INDEX)
        self._ends = self.entries["bytes"].cumsum(dtype=numpy.int64)
        with (folder / "examples.jsonl").open("rb") as file:
            self._lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if (len(self), len(self._lines)) != (self.account.examples, self._ends[-1]):
            raise ValueError("its files disagree")

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, at: int) -> Example:
        end, entry = int(self._ends[at]), self.entries[at]
        origin, (rows, values, prompt, columns, messages, tools) = json.loads(
            self._lines[end - int(entry["bytes"]) : end]
        )
        record = Record(prompt, columns, origin, messages, tools, References(columns, self._columns, self._as_written))
        return Example(
            [Row(ids, response, stopped, record, ignored) for ids, response, stopped, ignored in rows],
            int(entry["key"]),
            values,
        )


def content_of(example: Example) -> str:
    """All of an example but its place, so that a file may move."""
    record = example.rows[0].record
    rows = [[row.prompt, row.response, row.stopped, row.ignored] for row in example.rows]
    parts = [rows, example.values, record.prompt, record.columns, record.messages, record.tools]
    return json.dumps(parts, separators=(",", ":"), default=str)


def cache_folder(settings: DataSettings) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "alignlib"
    return Path(settings.cache_dir or os.environ.get("ALIGNLIB_CACHE") or usual).expanduser()


def load_table(reader: Reader, builder: ExampleBuilder) -> Table:
    folder = cache_folder(builder.settings) / f"tokens-v{FORMAT_VERSION}" / _name(reader, builder)
    if table := _open(folder, builder):
        return table
    with one_at_a_time(folder, "data.cache_dir"):
        if table := _open(folder, builder):
            return table
        unfinished = folder.with_name(f".{folder.name}")
        for left_over in (folder, unfinished):
            shutil.rmtree(left_over, ignore_errors=True)
        try:
            _write(unfinished, reader, builder)
            storage.publish(unfinished, folder)
        except OSError as error:
            raise UserError(f"{folder.parent} cannot be written to ({error.strerror}). Set data.cache_dir.") from error
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return Table(folder, builder.columns, builder.settings.reads_as_written)


def _open(folder: Path, builder: ExampleBuilder) -> Table | None:
    try:
        return Table(folder, builder.columns, builder.settings.reads_as_written)
    except (OSError, ValueError, LookupError, TypeError):  # absent or damaged, and made again either way
        return None


def _name(reader: Reader, builder: ExampleBuilder) -> str:
    settings, template = builder.settings, builder.template
    parts = [
        *(BUILDER_VERSION, reader.content(), reader.source.limit, builder.columns, builder.kind, builder.limits),
        *(template.encoder.fingerprint, template.source, template.encoder_decoder, settings.reads_as_written),
        *(
            settings.formatted,
            settings.too_long,
            settings.skip_malformed,
            builder.stage and (builder.stage, settings.shares),
        ),
    ]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _write(folder: Path, reader: Reader, builder: ExampleBuilder) -> None:
    folder.mkdir()
    account, digest = DataStats(), hashlib.sha256()
    with (folder / "examples.jsonl").open("wb") as lines, (folder / "index.bin").open("wb") as index:
        for text, entries, content, part in _in_parallel(builder, chunks(reader.rows(), CHUNK)):
            lines.write(text)
            index.write(entries)
            digest.update(content)
            account.add(part)
            if account.read % (100 * CHUNK) == 0:
                logger.info(f"Tokenised {account.read:,} rows of {reader.name}")
    if not account.examples:
        raise UserError(f"{reader.key} has no usable row: {account.losses()}.")
    facts = {"format_version": FORMAT_VERSION, "fingerprint": digest.hexdigest(), "account": asdict(account)}
    (folder / "table.json").write_text(json.dumps(facts, indent=1))


def chunks(rows: Rows, size: int) -> Iterator[Chunk]:
    """A short tail joins the chunk before it, so that no row is left without a neighbour."""
    chunk = list(itertools.islice(rows, size))
    while chunk:
        following = list(itertools.islice(rows, size))
        if len(following) <= size // 2:
            chunk, following = chunk + following, []
        yield chunk
        chunk = following


def _pack(builder: ExampleBuilder, chunk: Chunk) -> Packed:
    examples, account = builder(chunk)
    contents = [content_of(example) for example in examples]
    lines = [
        f"[{json.dumps(each.rows[0].record.origin)},{text}]\n" for each, text in zip(examples, contents, strict=True)
    ]
    counted = slice(1 if builder.kind == "labelled replies" else None)  # not the mismatched row
    index = [
        (len(line), max(map(len, each.rows[counted])), each.key) for line, each in zip(lines, examples, strict=True)
    ]
    digest = hashlib.sha256("".join(contents).encode()).digest()
    return "".join(lines).encode(), numpy.array(index, INDEX).tobytes(), digest, account


def _in_parallel(builder: ExampleBuilder, work: Iterator[Chunk]) -> Iterator[Packed]:
    """In order, with only a few chunks in memory. The first needs no pool, and shows most mistakes."""
    workers = builder.settings.workers or min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    yield from (_pack(builder, chunk) for chunk in itertools.islice(work, 1 if workers > 1 else None))
    # Forked, since a new interpreter would take seconds to import transformers. None starts before the first task.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (builder,)) as pool:
        waiting: collections.deque[Future[Packed]] = collections.deque()
        for chunk in work:
            waiting.append(pool.submit(_pack_in_worker, chunk))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


_worker_builder: list[ExampleBuilder] = []


def _start_worker(builder: ExampleBuilder) -> None:
    die_with_parent()
    _worker_builder.append(builder)


def _pack_in_worker(chunk: Chunk) -> Packed:
    return _pack(_worker_builder[0], chunk)
