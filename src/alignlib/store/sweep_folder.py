"""`sweep.json`: which numbered folder holds which job, and how each ended. Jobs on many nodes write to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignlib.core import storage
from alignlib.core.errors import UserError

FORMAT_VERSION = 1

Entry = dict[str, Any]  # `settings`, `label`, `attempt`, `status` and any `error`


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def file(self) -> Path:
        return self.path / "sweep.json"

    def jobs(self) -> list[Entry]:
        """A job's place in the list is the name of its folder."""
        try:
            saved = json.loads(self.file.read_bytes()) if self.file.exists() else {}
        except ValueError as error:
            raise UserError(f"{self.file} is not valid JSON. Restore it, or choose another output_dir.") from error
        if saved.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{self.file} has format version {saved['format_version']}. Upgrade alignlib to read it.")
        return saved.get("jobs", [])

    def numbers(self, wanted: list[list[str]]) -> list[int]:
        """Those of the jobs with these settings, which are added if they are new."""
        with self._edited() as jobs:
            known = {tuple(job["settings"]): number for number, job in enumerate(jobs)}
            for settings in wanted:
                if known.setdefault(tuple(settings), len(jobs)) == len(jobs):
                    jobs.append({"settings": settings})
            return [known[tuple(settings)] for settings in wanted]

    def note(self, number: int, **facts: Any) -> None:
        with self._edited() as jobs:
            jobs[number] |= facts

    @contextmanager
    def _edited(self) -> Iterator[list[Entry]]:
        with storage.one_at_a_time(self.file, "output_dir"):
            yield (jobs := self.jobs())
            storage.replace_text(self.file, json.dumps({"format_version": FORMAT_VERSION, "jobs": jobs}, indent=1))
