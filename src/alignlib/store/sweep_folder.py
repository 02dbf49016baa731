"""A sweep's folder, whose `sweep.json` says which numbered folder holds which job, and how each job ended."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignlib.core import storage
from alignlib.core.errors import UserError

FORMAT_VERSION = 1

# One job in sweep.json. It has only `settings`, which identify it, until a command takes it up. Then it also has:
#   label    what messages call it
#   attempt  the id of that command
#   status   unfinished, finished or failed
#   error    the cause of a failure
#   result   the folder of its last run, relative to the job's own
#   stamp    a hash by which a repeat knows that it is still finished: see sweeps/finished.py
Entry = dict[str, Any]


@dataclass(frozen=True)
class SweepFolder:
    """Reads and edits a sweep's `sweep.json`. Every edit holds a lock, since jobs on many nodes write to it."""

    path: Path

    @property
    def file(self) -> Path:
        return self.path / "sweep.json"

    def jobs(self) -> list[Entry]:
        """Every job that the sweep has ever had. A job's index is its number, and the name of its folder."""
        try:
            saved = json.loads(self.file.read_bytes()) if self.file.exists() else {}
        except ValueError as error:
            raise UserError(f"{self.file} is not valid JSON. Restore it, or choose another output_dir.") from error
        storage.check_version(self.file, saved.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
        return saved.get("jobs", [])

    def numbers(self, wanted: list[list[str]]) -> list[int]:
        """The number of the job with each of these settings. New jobs take the next numbers, in the order given."""
        with self._edited() as jobs:
            known = {tuple(job["settings"]): number for number, job in enumerate(jobs)}
            for settings in wanted:
                if tuple(settings) not in known:
                    known[tuple(settings)] = len(jobs)
                    jobs.append({"settings": settings})
            return [known[tuple(settings)] for settings in wanted]

    def note(self, number: int, **facts: Any) -> None:
        """Updates one job's entry."""
        with self._edited() as jobs:
            jobs[number] |= facts

    @contextmanager
    def _edited(self) -> Iterator[list[Entry]]:
        with storage.one_at_a_time(self.file, "output_dir"):
            jobs = self.jobs()
            yield jobs
            storage.replace_text(self.file, json.dumps({"format_version": FORMAT_VERSION, "jobs": jobs}, indent=1))
