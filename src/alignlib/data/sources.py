"""From a file, a folder or a hub name to raw rows."""

import hashlib
import itertools
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from alignlib.core.errors import Problem, UserError, first_line, suggest
from alignlib.data.files import LARGEST_ROW, READERS, TOO_LARGE, Rows, read_text_file, suffix_of
from alignlib.data.schemas import header_names
from alignlib.data.settings import DEMO, Columns, Source

logger = logging.getLogger(__name__)

SUFFIXES = (*READERS, ".parquet")
SPLIT_NAMES = {"train", "test", "valid", "validation", "dev", "eval"}


def check_exists(path: str, key: str) -> None:
    """Refuses a `path`, given under `key`, that is neither on disk nor shaped like a hub name."""
    local = Path(path)
    hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and suffix_of(local) not in SUFFIXES
    if path != DEMO and not local.exists() and not hub_name:
        neighbours = [str(other) for other in local.parent.glob("*") if suffix_of(other) in SUFFIXES]
        hint = suggest(path, neighbours[:20]) if neighbours else ""
        raise Problem(key, f"{key}: there is no file or folder {path}. {hint}")


@dataclass
class Reader:
    """Reads the raw rows of one source, wherever it is. `data.loading` makes one for each source."""

    source: Source
    key: str  # the setting that named it, for error messages
    as_document: bool = False  # read a `.txt` file as one document, not as a row per line
    streaming: bool = False

    @property
    def columns(self) -> Columns:
        """The column names that the user gave for this source."""
        return self.source.columns or Columns()

    @cached_property
    def files(self) -> list[Path]:
        """The local files of the chosen subset and split, in reading order. A hub data set has none."""
        path = Path(__file__).with_name("demo") if self.source.path == DEMO else Path(self.source.path)
        if path.is_file() and suffix_of(path) not in SUFFIXES:
            raise UserError(f"{self.key}: {path} is of no known kind. Save it as one of {', '.join(SUFFIXES)}.")
        is_saved_dataset = (path / "dataset_info.json").exists() and any(path.glob("*.arrow"))
        if is_saved_dataset or (path / "dataset_dict.json").exists():
            raise UserError(f"{self.key}: {path} was written by save_to_disk. Write it with to_parquet instead.")
        if self.source.subset and (path / self.source.subset).is_dir():
            path /= self.source.subset
        elif path.exists() and (self.source.subset or (path.is_file() and self.source.split not in (None, "train"))):
            logger.warning(f"{path} has no part that data.subset or data.split could name, and is read whole.")
        if path.is_dir():
            return _files_of_split(path, self.source.split, self.key)
        return [path] if path.exists() else []

    @property
    def name(self) -> str:
        """The source's name in messages: its path, and its split where that matters."""
        whole = not self.source.split or Path(self.source.path).is_file()
        return self.source.path if whole else f"{self.source.path} ({self.source.split})"

    def rows(self) -> Rows:
        """The `(origin, raw row)` pairs from the start of the source, up to its limit."""
        rows: Rows
        if self.files:
            rows = itertools.chain.from_iterable(map(self._read, self.files))
        else:
            rows = _numbered(self.name, self._hub)
        return itertools.islice(rows, self.source.limit)

    def content(self) -> list[str]:
        """Strings that identify the source in the token cache. They change whenever its rows or their origins do."""
        if not self.files:
            return [self.name, self._hub._fingerprint]
        return [f"{file}:{self._sha256(file)}" for file in self.files]

    def _sha256(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error}") from error

    def _read(self, file: Path) -> Rows:
        if suffix_of(file) == ".parquet":
            return _parquet_rows(file)
        return read_text_file(file, header_names(self.columns), self.as_document)

    @cached_property
    def _hub(self) -> Any:
        """The chosen split of a hub data set, loaded by `datasets`."""
        import datasets

        name, key = self.source.path, self.key
        try:
            splits = datasets.load_dataset(name, self.source.subset, streaming=self.streaming)
        except Exception as error:
            raise UserError(
                f"{key}: {name} is not on disk and could not be loaded from the hub ({first_line(error)}). Check the "
                f"name and data.subset, run `hf auth login` if it is gated, or download it and set {key} to the file."
            ) from error
        split = self.source.split or (next(iter(splits)) if len(splits) == 1 else None)
        if split not in splits:
            raise UserError(
                f"{key}: {name} has the splits {', '.join(splits)}. Choose with data.split and data.eval_split."
            )
        return splits[split]


def _files_of_split(folder: Path, split: str | None, key: str) -> list[Path]:
    """The data files in a folder. If words in their paths name splits, only the files of `split`."""
    words = {
        file: set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))
        for file in sorted(folder.rglob("*"))
        if suffix_of(file) in SUFFIXES and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    }
    if not words:
        raise UserError(f"{key}: {folder} holds no file of a known kind ({', '.join(SUFFIXES)}).")
    splits = SPLIT_NAMES & set().union(*words.values())
    if (split is None and len(splits) <= 1) or (split == "train" and not splits):
        return list(words)
    wanted = set(re.split(r"[^a-z]+", (split or "").lower()))
    if chosen := [file for file in words if split and wanted <= words[file]]:
        if unnamed := [file.name for file in words if not words[file] & (SPLIT_NAMES | wanted)]:
            logger.warning(f"{len(unnamed)} files of {folder} name no split, and are not read. First: {unnamed[0]}")
        return chosen
    raise UserError(
        f"{key}: {folder} holds the splits {', '.join(sorted(splits)) or 'train'}. "
        "Name one file, or choose with data.split and data.eval_split."
    )


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from error


def _numbered(name: str, rows: Iterable[Any]) -> Rows:
    """Gives each row from Arrow its origin, and refuses one that is too large."""
    for number, row in enumerate(rows, 1):
        if _characters(row) > LARGEST_ROW:
            raise UserError(f"{name}, row {number}: {TOO_LARGE}")
        yield f"{name}, row {number}", {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Removes the nulls in nested objects. Arrow gives each object the keys of all the others, filled with null."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _characters(value: Any) -> int:
    """The size of a value: the characters of its texts, plus one for each other scalar."""
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
