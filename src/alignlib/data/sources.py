"""From a file, a folder or a hub name to records."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from alignlib.core.batch import Record
from alignlib.core.errors import UserError, first_line, suggest
from alignlib.data.files import READERS, Rows, read_text_file, suffix_of
from alignlib.data.settings import DEMO, DataSettings

PROMPT_COLUMNS = ("prompt", "question", "text")
SUFFIXES = (*READERS, ".parquet")
SPLIT_NAMES = {"train", "test", "valid", "validation", "dev", "eval"}


def check_exists(path: str, key: str) -> None:
    """Refuses what is neither on disk nor a possible hub name."""
    local = Path(path)
    hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and suffix_of(local) not in SUFFIXES
    if path != DEMO and not local.exists() and not hub_name:
        neighbours = [str(other) for other in local.parent.glob("*") if suffix_of(other) in SUFFIXES]
        raise UserError(
            f"{key}: there is no file or folder {path}. {suggest(path, neighbours[:20]) if neighbours else ''}"
        )


def read_records(settings: DataSettings, path: str, split: str | None, key: str) -> Iterator[Record]:
    """The records of one split of a source. `key` is the setting that named it."""
    names = (settings.columns.prompt.lower(),) if settings.columns.prompt else PROMPT_COLUMNS
    local = Path(__file__).with_name("demo") if path == DEMO else Path(path)
    rows = _local_rows(local, split, names, key) if local.exists() else _hub_rows(path, settings.subset, split, key)
    column = None
    for origin, row in rows:
        if not isinstance(row, Mapping):
            raise UserError(f'{origin}: a row must be an object such as {{"prompt": "..."}}, not {row!r:.60}.')
        by_name = {name.strip().lower(): value for name, value in row.items()}
        column = column or next((name for name in names if name in by_name), None)
        if column is None or column not in by_name:
            raise UserError(
                f"{origin}: there is no column {column or ' or '.join(names)}, only {', '.join(row)}. "
                "Mend the row, or set data.columns.prompt to the column that holds the prompts."
            )
        yield Record(_prompt_text(by_name[column], column, origin), row, origin)


def _prompt_text(value: Any, column: str, origin: str) -> str:
    if not isinstance(value, str | None):
        raise UserError(
            f"{origin}: {column} must be text, not {value!r:.60}. Mend the row, or set data.columns.prompt."
        )
    if value and re.search("[\ud800-\udfff]", value):
        raise UserError(f"{origin}: {column} holds half of a surrogate pair, which is no character. Remove it.")
    return value or ""


def _local_rows(path: Path, split: str | None, prompt_columns: tuple[str, ...], key: str) -> Rows:
    for file in _files_of_split(path, split, key) if path.is_dir() else [path]:
        if suffix_of(file) == ".parquet":
            yield from _parquet_rows(file)
        elif suffix_of(file) in READERS:
            yield from read_text_file(file, prompt_columns)
        else:
            raise UserError(f"{key}: {file} is of no known kind. Save it as one of {', '.join(SUFFIXES)}.")


def _files_of_split(folder: Path, split: str | None, key: str) -> list[Path]:
    """A folder's data files; where their names tell splits apart, those of one split alone."""
    words = {
        file: set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))
        for file in sorted(folder.rglob("*"))
        if suffix_of(file) in SUFFIXES and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    }
    if not words:
        raise UserError(f"{key}: {folder} holds no file of a known kind ({', '.join(SUFFIXES)}).")
    splits = SPLIT_NAMES & set().union(*words.values())
    if split in (None, "train") and len(splits) <= (split is None):
        return list(words)
    if chosen := [file for file in words if split in words[file]]:
        return chosen
    raise UserError(
        f"{key}: {folder} holds the splits {', '.join(sorted(splits)) or 'train'}. "
        "Name one file, or choose with data.split and data.eval_split."
    )


def _parquet_rows(path: Path) -> Rows:
    import datasets

    try:
        for number, row in enumerate(datasets.Dataset.from_parquet(str(path)), 1):
            yield f"{path}, row {number}", row
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error.__cause__ or error)}") from error


def _hub_rows(name: str, subset: str | None, split: str | None, key: str) -> Rows:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:
        raise UserError(
            f"{key}: {name} is not on disk and could not be loaded from the hub ({first_line(error)}). Check the "
            f"name and data.subset, run `hf auth login` if it is gated, or download it and set {key} to the file."
        ) from error
    split = split or (next(iter(splits)) if len(splits) == 1 else None)
    if split not in splits:
        raise UserError(
            f"{key}: {name} has the splits {', '.join(splits)}. Choose with data.split and data.eval_split."
        )
    for number, row in enumerate(splits[split], 1):
        yield f"{name} ({split}), row {number}", row
