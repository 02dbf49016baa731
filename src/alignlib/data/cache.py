"""The token cache: tokenised sources on disk, mapped into memory. docs/data.md describes the format."""

import collections
import hashlib
import itertools
import json
import logging
import mmap
import multiprocessing
import os
import shutil
import sys
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from alignlib.core.batch import Image, Record, Row
from alignlib.core.errors import UserError
from alignlib.core.signals import die_with_parent
from alignlib.core.storage import atomic_folder, check_version, one_at_a_time
from alignlib.data import released
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.examples import Example
from alignlib.data.files import Rows
from alignlib.data.schemas import References
from alignlib.data.settings import Columns, cache_folder
from alignlib.data.sources import Reader
from alignlib.data.stats import DataStats

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
BUILDER_VERSION = 4  # raise it whenever the same rows and settings would give different tokens
CHUNK = 1000  # the rows that are tokenised in one task
MOST_WORKERS = 16
# Opening a table checks this many evenly spread blocks of its examples, which is all of them up to 32 MiB.
CHECKED_BLOCKS, BLOCK = 256, 2**17
# An entry of index.bin: the size of the example's line, its longest row in tokens, and `Example.key`.
INDEX = numpy.dtype([("bytes", "<u4"), ("length", "<u4"), ("key", "<u8")])

_COMPACT_JSON = json.JSONEncoder(separators=(",", ":"), default=str)

Chunk = Sequence[tuple[str, Any]]  # consecutive raw rows, each after its origin


class Packed(NamedTuple):
    """One chunk, tokenised and serialised for a table's files."""

    lines: bytes  # of examples.jsonl
    entries: bytes  # of index.bin
    digest: bytes  # a hash of the examples' content
    stats: DataStats
    image_stamps: dict[str, list[int]]  # for each image file, its size and the time of its last change


class Table:
    """The examples of one source, read from the token cache by index. `load_table` makes it.

    Attributes:
        stats: What happened to the source's rows when they were tokenised.
        fingerprint: A hash of the examples' content, by which a resume recognises its data.
        entries: An `INDEX` entry for each example.
    """

    def __init__(self, folder: Path, columns: Columns, as_written: bool) -> None:
        """`columns` and `as_written` are those that the rows were read with. Records need them for their references."""
        self.folder, self._columns, self._as_written = folder, columns, as_written
        facts = json.loads((folder / "table.json").read_bytes())
        check_version(folder, facts["format_version"], FORMAT_VERSION)
        self.stats, self.fingerprint = DataStats.from_dict(facts["account"]), facts["fingerprint"]
        self.entries = numpy.fromfile(folder / "index.bin", INDEX)
        self._ends = self.entries["bytes"].cumsum(dtype=numpy.int64)
        self._lines = _mapped(folder / "examples.jsonl")
        if (len(self), len(self._lines)) != (self.stats.examples, self._ends[-1]):
            raise ValueError("its files disagree")
        if "checksum" in facts:
            is_intact = facts["checksum"] == _checksum(self.entries, self._lines)
        else:  # the first release stored none
            blocks = _checked_blocks(self._lines)
            is_intact = self.entries["length"].all() and all(each.isascii() and b"\0" not in each for each in blocks)
        if not is_intact:
            raise ValueError("its files are damaged")
        self.has_images = "images" in facts
        stamps = facts.get("images", {}) | facts.get("unusable_images", {})
        if any(_stamp(path) != stamp for path, stamp in stamps.items()):
            raise ValueError("an image has changed")

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, at: int) -> Example:
        end, entry = int(self._ends[at]), self.entries[at]
        try:
            origin, content, *images = json.loads(self._lines[end - int(entry["bytes"]) : end])
            rows, values, prompt, columns, messages, tools, *_image_digests = content
        except (ValueError, TypeError) as error:  # between the blocks that were checked
            with suppress(OSError):
                (self.folder / "table.json").unlink()
            raise UserError(
                f"The token cache {self.folder} is damaged. Run the command again, which rebuilds it and goes on "
                "from the last checkpoint."
            ) from error
        references = References(columns, self._columns, self._as_written)
        record = Record(prompt, columns, origin, messages, tools, references, tuple(Image(*each) for each in images))
        return Example(
            [Row(ids, response, stopped, record, ignored) for ids, response, stopped, ignored in rows],
            int(entry["key"]),
            values,
        )


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _checked_blocks(lines: mmap.mmap) -> Iterator[bytes]:
    """Evenly spread blocks of a table's lines, from the very first to the very last."""
    last = max(len(lines) - BLOCK, 0)
    starts = numpy.linspace(0, last, min(CHECKED_BLOCKS, last // BLOCK + 2), dtype=numpy.int64)
    return (lines[start : start + BLOCK] for start in starts)


def _checksum(entries: numpy.ndarray, lines: mmap.mmap) -> int:
    """A checksum of a table's whole index, and of the checked blocks of its lines."""
    checksum = zlib.crc32(entries.data)
    for block in _checked_blocks(lines):
        checksum = zlib.crc32(block, checksum)
    return checksum


def content_of(example: Example) -> str:
    """An example as JSON, without its origin, so that its hash stays the same when the file moves.

    Checkpoints and reference files store hashes of this text, so it must not change for rows that exist already.
    """
    record = example.rows[0].record
    rows = [[row.prompt, row.response, row.stopped, row.ignored] for row in example.rows]
    parts = [rows, example.values, record.prompt, record.columns, record.messages, record.tools]
    return _COMPACT_JSON.encode([*parts, *(image.digest for image in record.images)])


def load_table(reader: Reader, builder: ExampleBuilder) -> Table:
    """Opens a source's table, after tokenising it if the cache lacks it. Of several jobs, only one does that work."""
    content = reader.content()
    folder = _folder(BUILDER_VERSION, content, reader, builder)
    if table := _open(folder, builder):
        return table
    table = _open(_folder(released.BUILDER_VERSION, content, reader, builder), builder)
    if table and _is_still_right(table, reader, builder):
        return table
    with one_at_a_time(folder, "data.cache_dir"):
        if table := _open(folder, builder):  # another job made it while we waited
            return table
        # We hold the lock, so these can only be a damaged table and the half-written one of a killed job.
        for left_over in (folder, folder.with_name(f".{folder.name}")):
            shutil.rmtree(left_over, ignore_errors=True)
        try:
            with atomic_folder(folder) as unfinished:
                _write(unfinished, reader, builder)
        except OSError as error:
            raise UserError(f"{folder.parent} cannot be written to ({error.strerror}). Set data.cache_dir.") from error
    return Table(folder, builder.columns, builder.settings.reads_as_written)


def released_table(reader: Reader, builder: ExampleBuilder) -> Table | None:
    """The first release's table of these very files and settings, if the cache has it. Its tokens may be wrong."""
    return _open(_folder(released.BUILDER_VERSION, reader.content(), reader, builder), builder)


def _is_still_right(table: Table, reader: Reader, builder: ExampleBuilder) -> bool:
    """Whether a table of the first release has today's tokens. A mark in its folder saves checking its rows again."""
    if not released.has_same_settings(reader, builder):
        return False
    mark = table.folder / f"checked-{BUILDER_VERSION}"
    if mark.exists():
        return True
    records = (table[at].rows[0].record for at in range(len(table)))
    if not released.has_same_rows(reader, builder, records, table.stats):
        return False
    with suppress(OSError):  # a shared cache may be read-only
        mark.touch()
    return True


def _open(folder: Path, builder: ExampleBuilder) -> Table | None:
    try:
        return Table(folder, builder.columns, builder.settings.reads_as_written)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # a missing table and a damaged one are both rebuilt


def _folder(version: int, content: list[str], reader: Reader, builder: ExampleBuilder) -> Path:
    """A table's folder under a `BUILDER_VERSION`. Its name is a hash of everything that its tokens depend on.

    It hashes the `repr` of each part. Changing one, or their order, orphans every table that users have.
    """
    settings, template = builder.settings, builder.template
    parts = [
        version,
        content,
        reader.source.limit,
        builder.columns,
        builder.kind,
        builder.limits,
        template.encoder.fingerprint,
        template.source,
        template.encoder_decoder,
        settings.reads_as_written,
        settings.formatted,
        settings.too_long,
        settings.skip_malformed,
        (builder.stage, settings.shares) if builder.stage else None,
    ]
    if version > released.BUILDER_VERSION:
        parts += [settings.system, template.identity, template.traits.render.source_for_tools, template.stops]
        parts += [builder.columns.images, builder.model_takes_images]
    if builder.model_takes_images:
        parts.append(builder.image_settings)
    name = hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
    return cache_folder(settings) / f"tokens-v{FORMAT_VERSION}" / name


def _write(folder: Path, reader: Reader, builder: ExampleBuilder) -> None:
    """Tokenises a source into the three files of a table."""
    stats, digest = DataStats(), hashlib.sha256()
    images: dict[str, Any] = {}
    with (folder / "examples.jsonl").open("wb") as lines, (folder / "index.bin").open("wb") as index:
        for packed in _in_parallel(builder, chunks(reader.rows(), CHUNK)):
            lines.write(packed.lines)
            index.write(packed.entries)
            digest.update(packed.digest)
            stats.add(packed.stats)
            images |= packed.image_stamps
            if stats.read % (100 * CHUNK) == 0:
                logger.info(f"Tokenised {stats.read:,} rows of {reader.name}")
    if not stats.examples:
        raise stats.refusal(reader.key, reader.name)
    facts = {"format_version": FORMAT_VERSION, "fingerprint": digest.hexdigest(), "account": stats.to_dict()}
    if images:
        facts["images"] = images
    if stats.unusable_images:
        facts["unusable_images"] = {path: _stamp(path) for path in stats.unusable_images}
    with _mapped(folder / "examples.jsonl") as written:
        facts["checksum"] = _checksum(numpy.fromfile(folder / "index.bin", INDEX), written)
    (folder / "table.json").write_text(json.dumps(facts, indent=1))


def chunks(rows: Rows, size: int) -> Iterator[Chunk]:
    """Splits rows into chunks of `size`.

    A short last chunk joins the one before it, since KTO pairs each row with a neighbour from its own chunk.
    """
    chunk = list(itertools.islice(rows, size))
    while chunk:
        following = list(itertools.islice(rows, size))
        if len(following) <= size // 2:
            chunk, following = chunk + following, []
        yield chunk
        chunk = following


def _pack(builder: ExampleBuilder, chunk: Chunk) -> Packed:
    """Tokenises one chunk, and serialises it for the table's files."""
    examples, stats = builder(chunk)
    contents = [content_of(example) for example in examples]
    lines = [_line(each.rows[0].record, text) for each, text in zip(examples, contents, strict=True)]
    stamps = {image.path: _stamp(image.path) for each in examples for image in each.rows[0].images}
    counted = slice(1 if builder.kind == "labelled replies" else None)  # KTO's mismatched row is left out
    index = [
        (len(line), max(map(len, each.rows[counted])), each.key) for line, each in zip(lines, examples, strict=True)
    ]
    digest = hashlib.sha256("".join(contents).encode()).digest()
    return Packed("".join(lines).encode(), numpy.array(index, INDEX).tobytes(), digest, stats, stamps)


def _line(record: Record, content: str) -> str:
    parts = [json.dumps(record.origin), content, *(json.dumps(image.to_list()) for image in record.images)]
    return f"[{','.join(parts)}]\n"


def _stamp(path: str) -> list[int]:
    """A file's size and the time of its last change, by which a table notices that an image has changed."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # it is missing, or the text is no path
        return []
    return [status.st_size, status.st_mtime_ns]


def _in_parallel(builder: ExampleBuilder, work: Iterator[Chunk]) -> Iterator[Packed]:
    """Packs the chunks in worker processes and yields them in order, with only a few in memory at a time.

    This process packs the first chunk itself. A small source then needs no workers, and most mistakes show at once.
    """
    workers = builder.settings.workers or min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    in_this_process = itertools.islice(work, 1) if workers > 1 else work
    yield from (_pack(builder, chunk) for chunk in in_this_process)
    # Workers are forked, as a new interpreter would take seconds to import transformers. They start on the first task.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (builder,)) as pool:
        waiting: collections.deque[Future[Packed]] = collections.deque()
        for chunk in work:
            waiting.append(pool.submit(_pack_in_worker, chunk))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


_worker_builder: list[ExampleBuilder] = []  # in a worker, the one builder that it inherited


def _start_worker(builder: ExampleBuilder) -> None:
    die_with_parent()
    if "torch" in sys.modules:  # an image processor may use it, and its threads do not survive a fork
        sys.modules["torch"].set_num_threads(1)
    _worker_builder.append(builder)


def _pack_in_worker(chunk: Chunk) -> Packed:
    return _pack(_worker_builder[0], chunk)
