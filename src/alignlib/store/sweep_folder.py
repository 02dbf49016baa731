"""A sweep's folder, whose `sweep.json` says which numbered folder holds which job, and how each job ended."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignlib.core import storage, urls
from alignlib.core.errors import UserError
from alignlib.store.ownership import refuse_any

FORMAT_VERSION = 1
# What a sweep replaces, beside its jobs' folders and their logs.
WRITTEN = ("comparison.csv", "comparison.html", "optimization_results.yaml")
HYDRA_FILE = "multirun.yaml"

# One job in sweep.json. It has only `settings`, which identify it, until a command takes it up. Then it also has:
#   label    what messages call it
#   attempt  the id of that command
#   status   unfinished, finished or failed
#   error    the cause of a failure
#   result   the folder of its last run, relative to the job's own
#   stamp    a hash by which a repeat knows that it is still finished: see sweeps/finished.py
#   hub      the repositories that it pushes to, if any
Entry = dict[str, Any]


@dataclass(frozen=True)
class SweepFolder:
    """Reads and edits a sweep's `sweep.json`. Every edit holds a lock, since jobs on many nodes write to it.

    Making one refuses a folder in which the sweep would replace another's file. Nothing is written before an edit.
    """

    path: Path

    def __post_init__(self) -> None:
        if self.jobs() or self.file.with_name(f".{self.file.name}.lock").exists():
            return
        logs = [file.name for file in self.path.glob("*.log") if file.stem.isdigit()]
        refuse_any(self.path, [*WRITTEN, *logs], "a sweep's")
        # Hydra writes its file before any job has a number, so a sweep that was killed may have left only that.
        if not _is_our_hydra_file(self.path / HYDRA_FILE):
            refuse_any(self.path, [HYDRA_FILE], "a sweep's")

    @property
    def file(self) -> Path:
        return self.path / "sweep.json"

    def jobs(self) -> list[Entry]:
        """Every job that the sweep has ever had. A job's index is its number, and the name of its folder."""
        if not os.path.lexists(self.file):
            return []
        with suppress(ValueError, KeyError, TypeError, FileNotFoundError, IsADirectoryError):
            saved = json.loads(self.file.read_bytes())
            storage.check_version(self.file, saved["format_version"], FORMAT_VERSION)
            if isinstance(jobs := saved["jobs"], list) and all(isinstance(job["settings"], list) for job in jobs):
                return jobs
        raise UserError(f"{self.file} is damaged, or is not a sweep's. Restore it, or choose another output_dir.")

    def numbers(self, wanted: list[list[str]]) -> list[int]:
        """The number of the job with each of these settings. New jobs take the next numbers, in the order given."""
        wanted = list(map(_as_saved, wanted))
        with self._edited() as jobs:
            known = {tuple(_as_saved(job["settings"])): number for number, job in enumerate(jobs)}
            for settings in wanted:
                if tuple(settings) not in known:
                    known[tuple(settings)] = len(jobs)
                    jobs.append({"settings": settings})
            return [known[tuple(settings)] for settings in wanted]

    def hide_queries(self) -> None:
        """Takes the queries of swept URLs out of the files in which Hydra and its sweepers list the overrides."""
        for file in (self.path / HYDRA_FILE, self.path / "optimization_results.yaml"):
            with suppress(FileNotFoundError):
                text = file.read_text(encoding="utf-8")
                if (hidden := urls.hidden_in(text)) != text:
                    storage.replace_text(file, hidden)

    def note(self, number: int, **facts: Any) -> None:
        """Updates one job's entry."""
        with self._edited() as jobs:
            jobs[number] |= facts

    def claim(self, number: int, repositories: list[str]) -> str | None:
        """Notes the hub repositories that a job pushes to, unless another job has one of them, which it returns."""
        if not repositories:
            return None
        with self._edited() as jobs:
            others = {name.lower() for at, job in enumerate(jobs) if at != number for name in job.get("hub", ())}
            taken = next((name for name in repositories if name.lower() in others), None)
            if not taken:
                jobs[number]["hub"] = repositories
        return taken

    @contextmanager
    def _edited(self) -> Iterator[list[Entry]]:
        with storage.one_at_a_time(self.file, "output_dir"):
            jobs = self.jobs()
            yield jobs
            storage.replace_text(self.file, json.dumps({"format_version": FORMAT_VERSION, "jobs": jobs}, indent=1))


def _as_saved(settings: list[str]) -> list[str]:
    """A job's settings without the queries of URLs, which the first release did save."""
    return [urls.hidden_in(word, told_apart=True) for word in settings]


def _is_our_hydra_file(file: Path) -> bool:
    """Hydra saves the name of the config that it was started with. It opens the file before it has the text."""
    return file.is_file() and (not (text := file.read_bytes()) or b"config_name: alignlib" in text)
