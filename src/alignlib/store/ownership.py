"""Telling alignlib's files from other people's, so that it overwrites and removes only its own."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from alignlib.core.errors import Problem
from alignlib.store import facts
from alignlib.store.checkpoint import Checkpoints
from alignlib.store.exports import RESULTS, UNFINISHED
from alignlib.store.lines import LINE_FILES
from alignlib.store.saved_config import SavedConfig

LOCK, RESERVE, FAILURE, RANK_LOGS = "logs/.lock", "logs/.reserve", "logs/failure.json", "logs/rank-[0-9]*.log"
SERVER_LOGS, SERVED_WEIGHTS = "logs/vllm-[0-9]*.log", ".vllm-weights"
SCORES = ("results.json", "results.txt")  # of `alignlib eval`
COMPARISON = "comparison.json"  # of `alignlib eval A B`, beside B's scores

# All that a job may replace, rename or remove. To `earlier/` and the trackers' folders it only adds.
WRITTEN = (
    "run.json",
    "config.yaml",
    *LINE_FILES,
    "report.html",
    "checkpoints",
    *RESULTS,
    UNFINISHED,
    FAILURE,
    RANK_LOGS,
    SERVER_LOGS,
    SERVED_WEIGHTS,
    "profile/*-step-*-rank-*.json",
)


def is_run(folder: Path) -> bool:
    """Whether a folder is a job's. If run.json does not say so, any two other signs do, since one may be a copy."""
    with suppress(facts.DamagedFacts):
        if facts.read(folder / "run.json"):
            return True
    has_lock = (folder / LOCK).is_file()
    has_settings = SavedConfig(folder / "config.yaml").settings() is not None
    if has_lock == has_settings:
        return has_lock
    return Checkpoints(folder / "checkpoints").newest_state() is not None


def check_may_write(folder: Path, scores: bool = False) -> None:
    """Refuses a folder in which a job would replace another's file. `scores` says that the job is `alignlib eval`."""
    is_ours = is_run(folder)
    if not is_ours:
        # A job that was killed before it wrote run.json has left the lock, and perhaps the reserve.
        refuse_any(folder, WRITTEN if (folder / LOCK).exists() else (*WRITTEN, RESERVE), "a run's")
    elif _has_not_begun(folder):
        refuse_any(folder, (*RESULTS, UNFINISHED), "a run's")
    if scores and not (is_ours and has_scores(folder)):
        refuse_any(folder, SCORES, "an evaluation's")
    files = (name for name in ("logs", "earlier") if os.path.lexists(folder / name) and not (folder / name).is_dir())
    refuse_any(folder, files, "a run's")


def _has_not_begun(folder: Path) -> bool:
    """Whether no attempt has come as far as training, which notes its fingerprints before it writes anything else."""
    with suppress(facts.DamagedFacts):
        known = facts.read(folder / "run.json")
        return bool(known) and known["status"] != facts.UNKNOWN and "fingerprints" not in known
    return False


def has_scores(folder: Path) -> bool:
    """Whether the folder's results.json is one that `alignlib eval` wrote."""
    return _has_keys(folder / SCORES[0], {"format_version", "model", "examples", "metrics"})


def evaluation_files(folder: Path) -> list[str]:
    """The names of the files in a folder that `alignlib eval` wrote, in the order in which it writes them."""
    names = list(SCORES) if has_scores(folder) else []
    if _has_keys(folder / COMPARISON, {"format_version", "models", "differences"}):
        names.append(COMPARISON)
    return names


def _has_keys(file: Path, keys: set[str]) -> bool:
    """Whether a file holds a JSON object with at least these keys."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and keys <= content.keys()


def refuse_any(folder: Path, patterns: Iterable[str], whose: str) -> None:
    """Refuses `folder` as an `output_dir` if it holds any of these names or globs, even as a link that is broken."""
    for pattern in patterns:
        for path in (folder / pattern, *folder.glob(pattern)):
            if os.path.lexists(path):
                raise Problem(
                    "output_dir",
                    f"output_dir: {folder} holds a {path.relative_to(folder)} that is not {whose}. "
                    "Choose another folder, or move that away.",
                )
