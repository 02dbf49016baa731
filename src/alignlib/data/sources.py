"""From a file, a folder or a hub name to raw rows."""

import hashlib
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from alignlib.core.errors import Problem, UserError, first_line, suggest
from alignlib.core.hub import commit_of
from alignlib.data.cells import tidied
from alignlib.data.columns import USUAL_NAMES, header_names
from alignlib.data.files import COMPRESSIONS, Reading, Rows, folded, numbered, suffix_of
from alignlib.data.folders import Choice, choose_files, choose_table, partition_of, twins
from alignlib.data.formats.by_suffix import READERS, blamed, parts_of, read_file
from alignlib.data.hub_splits import HubSplit, load_splits, with_images_undecoded
from alignlib.data.settings import DEMO, Columns, Source
from alignlib.data.splits import TRAIN, Splits

logger = logging.getLogger(__name__)

MOST_NAMED = 20  # the files that one line of the account names


def check_exists(path: str, key: str) -> None:
    """Refuses a `path`, given under `key`, that is neither on disk nor shaped like a hub name."""
    local = Path(path)
    hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and suffix_of(local) not in READERS
    if path != DEMO and not local.exists() and not hub_name:
        neighbours = [str(other) for other in local.parent.glob("*") if suffix_of(other) in READERS]
        hint = suggest(path, neighbours[:20]) if neighbours else ""
        raise Problem(key, f"{key}: there is no file or folder {path}. {hint}")


@dataclass
class Reader:
    """Reads the raw rows of one source, wherever it is. `data.loading` makes one for each source."""

    source: Source
    key: str  # the setting that named it, for error messages
    as_document: bool = False  # read a `.txt` file as one document, not as a row per line
    streaming: bool = False
    for_training: bool = True  # then a file that looks like test data is read only if it is asked for

    @property
    def columns(self) -> Columns:
        """The column names that the user gave for this source."""
        return self.source.columns or Columns()

    @cached_property
    def files(self) -> list[Path]:
        """The local files of the chosen subset and split, in reading order. A hub data set has none."""
        if self._folder:
            return [self._path / name for name in self._folder.read]
        if self._path.is_file() and suffix_of(self._path) not in READERS:
            raise UserError(
                f"{self.key}: {self._path} is of no known kind. Save it as one of {', '.join(READERS)}, which may be "
                f"compressed as {', '.join(COMPRESSIONS)}."
            )
        return [self._path] if self._path.exists() else []

    @property
    def name(self) -> str:
        """The source's name in messages: its path, and its split where that matters."""
        whole = not self.source.split or Path(self.source.path).is_file()
        return self.source.path if whole else f"{self.source.path} ({self.source.split})"

    def rows(self) -> Rows:
        """The `(origin, raw row)` pairs from the start of the source, up to its limit."""
        rows = itertools.chain.from_iterable(map(self._read, self.files)) if self.files else self._hub_rows()
        return itertools.islice(rows, self.source.limit)

    def content(self) -> list[str]:
        """Strings that identify the source in the token cache. They change whenever its rows or their origins do."""
        if not self.files:
            return [self.name, self._hub.fingerprint]
        return [f"{file}:{self._sha256(file)}{self._selection(file)}" for file in self.files]

    @cached_property
    def commit(self) -> str | None:
        """The commit of a hub data set. It is unknown if the hub is out of reach and only `datasets` has a cache."""
        with self._explaining_hub_failure():
            try:
                return commit_of(self.source.path, self.source.revision, "dataset")
            except ConnectionError:
                if self.source.revision:
                    raise
                return None

    @cached_property
    def hub_splits(self) -> dict[str, HubSplit]:
        """Every split of a hub data set. Unless it is streamed, this downloads them."""
        commit = self.commit
        with self._explaining_hub_failure():
            splits = load_splits(self.source.path, self.source.subset, commit, self.streaming)
        if not commit:
            logger.warning(f"The hub is out of reach, so {self.source.path} is read from the cache and not pinned.")
        return splits

    def reads_as(self, other: "Reader") -> bool:
        """Whether both read the same local files, and the same tables in them."""
        return bool(self.files) and (self.files, self._table) == (other.files, other._table)

    def report(self) -> None:
        """Logs which files of a folder, or which tables of a file, are read and which are passed over."""
        if self._has_unmatched_setting():
            logger.warning(f"{self._path} has no part that data.subset or data.split could name, and is read whole.")
        if self.source.path == DEMO or not (choice := self._folder or self._file):
            return
        logger.info(f"Reading in {self._path}: {_listed(choice.read)}")
        for reason, names in choice.passed_over.items():
            logger.info(f"Passed over {reason}: {_listed(names)}")
        for reason, names in choice.doubted.items():
            logger.warning(f"Passed over in {self._path}, {reason}: {_listed(names)}")
        if self._folder and (alike := twins(choice.read)):
            logger.warning(f"These may repeat the rows of a file of the same name in {self._path}: {_listed(alike)}")

    def _has_unmatched_setting(self) -> bool:
        """Whether a local source has a subset or a split that chooses nothing."""
        subset, split = self.source.subset, self.source.split
        if not self.files:
            return False
        if subset and self._path == self._root and folded(self._table or "") != folded(subset):
            return True
        has_parts = self._folder or (self._file and (self._file.passed_over or self._file.doubted))
        return split not in (None, TRAIN) and not has_parts

    @property
    def _root(self) -> Path:
        return Path(__file__).with_name("demo") if self.source.path == DEMO else Path(self.source.path)

    @cached_property
    def _path(self) -> Path:
        """The source's file or folder, or the subfolder of its subset."""
        subfolder = self._root / (self.source.subset or "")
        return subfolder if subfolder.is_dir() else self._root

    @cached_property
    def _folder(self) -> Choice | None:
        """The choice among a folder's files, if the source is a folder."""
        if not self._path.is_dir():
            return None
        return choose_files(self._path, self.source.split, self.key, self.for_training, self._reading)

    @cached_property
    def _file(self) -> Choice | None:
        """The choice among a file's sheets or keys, if the source is one file that has them."""
        if not self._path.is_file() or not (tables := parts_of(self._path, self._reading)):
            return None
        return choose_table(self._path, tables, self.source.subset, self.source.split, self.for_training)

    @property
    def _table(self) -> str | None:
        """The name of the sheet or key that `_file` has chosen."""
        return self._file.read[0] if self._file else None

    @cached_property
    def _reading(self) -> Reading:
        names = [folded(name) for name in vars(self.columns).values() if name and isinstance(name, str)]
        named = frozenset(names) | {name.partition(".")[0] for name in names}  # a dot leads into a column
        anchors = named | header_names(self.columns)
        return Reading(anchors, anchors.union(*USUAL_NAMES.values()), named, self.as_document)

    def _read(self, file: Path) -> Rows:
        table = self._table
        if self._folder and (tables := parts_of(file, self._reading)):
            (table,) = choose_table(file, tables, None, None, self.for_training).read
            if self.for_training and Splits([table]).is_held_out(table) and self.source.split == TRAIN:
                raise UserError(
                    f"{self.key}: {file} holds only the table {table}, which looks like test data. Move the file out "
                    "of the folder, or name it directly to train on it."
                )
        rows = read_file(file, replace(self._reading, part=table))
        if partition := self._partition(file):
            return ((origin, partition | row if isinstance(row, dict) else row) for origin, row in rows)
        return rows

    def _partition(self, file: Path) -> dict[str, str | None]:
        """The columns that a file's `key=value` folders give, of those that have a role."""
        columns = partition_of(file.relative_to(self._path))
        return {name: value for name, value in columns.items() if folded(name) in self._reading.known}

    def _selection(self, file: Path) -> str:
        """What a file's rows depend on besides its path and its bytes, which is usually nothing."""
        selection = self._table or self._partition(file)
        return ascii(selection) if selection else ""

    def _sha256(self, path: Path) -> str:
        with blamed(str(path)), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _hub_rows(self) -> Rows:
        name, rows = self.name, with_images_undecoded(self._hub.rows)
        with blamed(name):
            for place, row in numbered(rows):
                yield f"{name}, {place}", {column: tidied(value) for column, value in row.items()}

    @contextmanager
    def _explaining_hub_failure(self) -> Iterator[None]:
        name, key = self.source.path, self.key
        try:
            yield
        except Exception as error:
            raise UserError(
                f"{key}: {name} is not on disk and could not be loaded from the hub ({first_line(error)}). Check the "
                f"name, its revision and data.subset, run `hf auth login` if it is gated, or download it and set {key} "
                "to the file."
            ) from error

    @cached_property
    def _hub(self) -> HubSplit:
        """The chosen split of a hub data set."""
        name, key, splits = self.source.path, self.key, self.hub_splits
        split = self.source.split or (next(iter(splits)) if len(splits) == 1 else None)
        if split is None or split not in splits:
            raise UserError(
                f"{key}: {name} has the splits {', '.join(splits)}. Choose with data.split and data.eval_split."
            )
        return splits[split]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more
