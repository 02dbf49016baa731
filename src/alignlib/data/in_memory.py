"""Data sets that are passed from Python. Each is saved as a file, so that workers and a later resume can read it."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import datasets

from alignlib.core.errors import UserError, first_line
from alignlib.core.storage import atomic_file
from alignlib.data.settings import DataSettings, cache_folder


def stored(rows: Any, argument: str, cache_dir: str | None) -> Path:
    """Saves a `datasets.Dataset` as Parquet in the cache, under the hash of its content, and returns the path.

    `argument` is the name that the user passed it by, for the error message.
    """
    if not isinstance(rows, datasets.Dataset):
        raise UserError(
            f"{argument} must be a datasets.Dataset, not a {type(rows).__name__}. Pick one split, or make one with "
            "Dataset.from_list."
        )
    folder = cache_folder(DataSettings(cache_dir=cache_dir)) / "given"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The file's name is known only after it is written, so it starts in a scratch folder.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            written = Path(scratch, "rows.parquet")
            rows.to_parquet(written)
            with written.open("rb") as file:
                path = folder / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.parquet"
            with atomic_file(path) as unfinished:
                written.replace(unfinished)
        return path.absolute()
    except OSError as error:
        raise UserError(f"{folder} cannot be written to ({first_line(error)}). Set data.cache_dir.") from error
