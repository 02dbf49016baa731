"""Which files of a folder, and which table of a file, hold a source's rows. docs/files.md states the rule."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from urllib.parse import unquote

from alignlib.core.errors import UserError
from alignlib.data.files import Reading, suffix_of, uncompressed
from alignlib.data.formats.by_suffix import READERS, blamed, parts_of
from alignlib.data.splits import TRAIN, Splits

# Files of a known kind that describe data, and hold none.
_DOCUMENT = r"readme|licen[cs]e|copying|notice|changelog|authors|citation|requirements|checksums?|(md5|sha\d+)sums?"
_METADATA = r"dataset_(infos?|dict)|state|meta(data)?|info|config|manifest|schema|stats|statistics|croissant"
NOT_DATA = re.compile(rf"(?i:({_DOCUMENT})\.txt|({_METADATA})\.json)|(README|LICEN[CS]E)\b.*")
# Files with one of these among their suffixes are probably data, so passing one over deserves a warning.
DATA_SUFFIXES = {*READERS, ".zip", ".tar", ".orc", ".avro", ".feather", ".xls", ".ods"}
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass
class Choice:
    """The files of a folder, or the tables of a file, that are read and passed over. Names are relative."""

    read: list[str]
    passed_over: dict[str, list[str]] = field(default_factory=dict)  # by the reason
    doubted: dict[str, list[str]] = field(default_factory=dict)  # likewise, but the user may have meant them

    def pass_over(self, name: str, reason: str, doubted: bool = False) -> None:
        """Notes a name. `reason` completes "Passed over ...:"."""
        (self.doubted if doubted else self.passed_over).setdefault(reason, []).append(name)

    def drop_beside_others(self, names: set[str], reason: str) -> None:
        """Passes over `names` with a warning, unless they are all that would be read."""
        if names and len(names) < len(self.read):
            self.doubted[reason] = sorted(names)
            self.read = [name for name in self.read if name not in names]

    def keep_split(self, splits: Splits, split: str | None, for_training: bool) -> None:
        """Passes over all that is not of `split`."""
        self.read = splits.chosen(split, for_training)
        kept = set(self.read)
        is_divided = any(map(splits.names_any, self.read))
        for name in splits.names:
            if name in kept:
                continue
            if splits.names_both(name) and split == TRAIN:
                self.pass_over(name, "as named both train and like held-out data", doubted=True)
            elif splits.names_any(name) and is_divided:
                self.pass_over(name, "as of another split")
            elif splits.is_held_out(name):
                self.pass_over(name, "as named like held-out data", doubted=True)
            else:
                self.pass_over(name, f"as not named {split}", doubted=True)


def choose_files(folder: Path, split: str | None, key: str, for_training: bool, reading: Reading) -> Choice:
    """The data files of a folder's split, in reading order. `key` is the setting that named the folder."""
    choice = Choice([])
    with blamed(str(folder)):
        found = list(map(str, sorted(_data_files(folder, PurePath(), choice, {folder.resolve()}))))
    if not found:
        others = [name for names in (*choice.doubted.values(), *choice.passed_over.values()) for name in names]
        only = f", only {', '.join(others[:5])}" if others else ""
        raise UserError(f"{key}: {folder} holds no data file of a known kind ({', '.join(READERS)}){only}.")
    saved = _saved_splits(folder)
    if split in saved:
        for name in found:
            if name.startswith(f"{split}/"):
                choice.read.append(name)
            else:
                choice.pass_over(name, "as of another split")
        return choice
    splits = Splits(found)
    choice.keep_split(splits, split, for_training)
    # The splits of a saved DatasetDict are never joined, whatever they are called.
    if not choice.read or (saved and len({name.partition("/")[0] for name in choice.read}) > 1):
        raise UserError(
            f"{key}: {folder} holds the splits {', '.join(saved or splits.named()) or TRAIN}, in "
            f"{', '.join(found[:5])}{' and more' if len(found) > 5 else ''}. "
            "Name one file, or choose with data.split and data.eval_split."
        )
    books = [name for name in choice.read if suffix_of(Path(name)) == ".xlsx"]
    unusable = {name for name in books if not any(parts_of(folder / name, reading).values())}
    choice.drop_beside_others(unusable, "as having no known column")
    texts = {name for name in choice.read if suffix_of(Path(name)) == ".txt"}
    if not reading.as_document:
        choice.drop_beside_others(texts, "as plain text beside other data")
    return choice


def choose_table(
    path: Path, tables: dict[str, bool], subset: str | None, split: str | None, for_training: bool
) -> Choice:
    """The one sheet or key of a file that is read. `tables` says of each whether it has a known column."""
    choice = Choice([])
    usable = [name for name in tables if tables[name]] or list(tables)
    if named := [name for name in tables if name.lower() == (subset or "").lower()]:
        others = [name for name in tables if name != named[0]]
        return Choice(named[:1], {"as not of data.subset": others} if others else {})
    if len(usable) == 1 and (len(tables) == 1 or not Splits(usable).is_held_out(usable[0])):
        choice.read = usable
    else:
        choice.keep_split(Splits(usable), split, for_training)
    if len(choice.read) != 1:
        raise UserError(
            f"{path} holds the tables {', '.join(tables)}. Set the path to this file, and choose one with data.subset."
        )
    for name in tables:
        if name not in usable:
            choice.pass_over(name, "as having no known column")
    return choice


def partition_of(name: PurePath) -> dict[str, str | None]:
    """The columns that the `key=value` folders in a relative path give to all its rows."""
    pairs = (part.partition("=") for part in name.parts[:-1])
    return {unquote(key): None if value == NULL_PARTITION else unquote(value) for key, sign, value in pairs if sign}


def twins(names: list[str]) -> list[str]:
    """The files that differ from an earlier one only in their suffixes, and so may hold the same rows."""
    first: dict[Path, str] = {}
    return [name for name in names if first.setdefault(uncompressed(Path(name)).with_suffix(""), name) != name]


def _data_files(root: Path, inner: PurePath, choice: Choice, seen: set[Path]) -> Iterator[PurePath]:
    """Yields the data files in `root / inner`, and notes the others in `choice`. `seen` has the linked folders."""
    with os.scandir(root / inner) as listing:
        entries = {entry.name: entry for entry in sorted(listing, key=lambda entry: entry.name)}
    if "_delta_log" in entries:
        raise UserError(f"{root / inner} is a Delta table, whose files include deleted rows. Export it as Parquet.")
    shards = _saved_shards(root / inner)
    yield from (inner / shard for shard in shards)
    for entry in entries.values():
        name = inner / entry.name
        if entry.name in shards:
            continue
        if shards or entry.name.startswith((".", "_", "~$")):
            choice.pass_over(str(name), "as not data")
        elif entry.is_dir() and entry.is_symlink() and not _is_new(Path(entry.path).resolve(), seen):
            choice.pass_over(str(name), "as linked to a folder that is already read")
        elif entry.is_dir():
            yield from _data_files(root, name, choice, seen)
        elif NOT_DATA.fullmatch(uncompressed(Path(entry.name)).name):
            choice.pass_over(str(name), "as not data")
        elif suffix_of(Path(entry.name)) in READERS:
            yield name
        elif DATA_SUFFIXES.isdisjoint(map(str.lower, name.suffixes)) and os.path.exists(entry.path):
            choice.pass_over(str(name), "as not data")
        else:
            choice.pass_over(str(name), "as of no kind that can be read", doubted=True)


def _is_new(target: Path, seen: set[Path]) -> bool:
    """Whether a linked folder lies apart from all those in `seen`, to which it is then added."""
    if any(target.is_relative_to(other) or other.is_relative_to(target) for other in seen):
        return False
    seen.add(target)
    return True


def _saved_shards(folder: Path) -> list[str]:
    """The files of a `Dataset.save_to_disk` folder. Others there, such as the caches of `map`, are not its rows."""
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return []
    try:
        return [Path(each["filename"]).name for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{folder / 'state.json'} is damaged. Save the data set again.") from error


def _saved_splits(folder: Path) -> list[str]:
    """The splits of a `DatasetDict.save_to_disk` folder."""
    if not (folder / "dataset_dict.json").is_file():
        return []
    return sorted(state.parent.name for state in folder.glob("*/state.json"))
