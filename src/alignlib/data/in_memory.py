"""Rows that are given from Python. They become a file, so that workers and a later resume can read them."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import datasets

from alignlib.core.errors import UserError, first_line
from alignlib.data.cache import cache_folder
from alignlib.data.settings import DataSettings


def stored(rows: Any, argument: str, cache_dir: str | None) -> Path:
    if not isinstance(rows, datasets.Dataset):
        raise UserError(
            f"{argument} must be a datasets.Dataset, not a {type(rows).__name__}. Pick one split, or make one with "
            "Dataset.from_list."
        )
    folder = cache_folder(DataSettings(cache_dir=cache_dir)) / "given"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            rows.to_parquet(unfinished := Path(scratch, "rows.parquet"))
            with unfinished.open("rb") as file:
                name = hashlib.file_digest(file, "sha256").hexdigest()[:32]
            return unfinished.replace(folder / f"{name}.parquet").absolute()
    except OSError as error:
        raise UserError(f"{folder} cannot be written to ({first_line(error)}). Set data.cache_dir.") from error
