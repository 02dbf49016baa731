"""`run.json`: what a run is, how it stands, and what a resume must compare."""

import importlib.metadata
import json
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree

FORMAT_VERSION = 1  # of the whole run folder
PACKAGES = ("alignlib", "torch", "deepspeed", "transformers", "tokenizers", "peft", "datasets", "hydra-core")
UNKNOWN = "unknown"  # the status of a run whose run.json had to be rebuilt

Facts = dict[str, Any]


class DamagedFacts(UserError):
    """A run.json that is not as alignlib writes it."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # the file, and what is wrong with it


class _Shape(BaseModel):
    """Only what readers rely on is checked. There may be other keys."""

    model_config = ConfigDict(strict=True)


class _Algorithm(_Shape):
    name: str


class _Model(_Shape):
    path: str


class _Settings(_Shape):
    algorithm: _Algorithm
    model: _Model
    data: Tree
    train: Tree
    checkpoint: Tree


class _Facts(_Shape):
    format_version: int
    status: str
    started: str
    versions: dict[str, str]
    config: _Settings
    total_steps: int = 0
    last_step: int = 0
    fingerprints: dict[str, str] = {}
    revisions: dict[str, str] = {}
    pushed: dict[str, str] = {}
    results: dict[str, str] = {}
    warnings: list[str] = []


def read(file: Path) -> Facts:
    """The content of a run.json, or nothing if there is no such file."""
    if not file.exists():
        return {}
    try:
        facts = json.loads(file.read_bytes())
        if isinstance(facts, dict) and type(facts.get("format_version")) is int:
            storage.check_version(file, facts["format_version"], FORMAT_VERSION)
        _Facts.model_validate(facts)
        return facts
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        cause = f"{file} has no valid {place or 'content'}"
    except (ValueError, RecursionError, IsADirectoryError):
        cause = f"{file} is not valid JSON"
    raise DamagedFacts(f"{cause}, so it is damaged or is not a run's. Restore it, or resume the run.", cause)


def write(file: Path, facts: Facts) -> None:
    storage.replace_text(file, json.dumps(facts, indent=2) + "\n")


def are_settings(tree: Any) -> bool:
    """Whether a value has the shape of a run's complete config."""
    try:
        _Settings.model_validate(tree)
    except ValidationError:
        return False
    return True


def of_new_attempt(tree: Tree) -> Facts:
    head = {"format_version": FORMAT_VERSION, "status": "running", "started": now()}
    return head | {"versions": versions(), "git": _git(), "config": tree}


def rebuilt(tree: Tree, state: dict[str, Any] | None) -> Facts:
    """What can be known without run.json: from a checkpoint's `state`, or else from the settings alone."""
    facts: Facts = {"format_version": FORMAT_VERSION, "status": UNKNOWN, "started": UNKNOWN, "versions": {}}
    if state:
        facts["fingerprints"] = {"data": state["data"], "model": state["learners"]["policy"]["fingerprint"]}
        facts["best"] = state["best"]
    return facts | {"config": tree}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in PACKAGES}


def _git() -> dict[str, Any] | None:
    """The state of the repository that the run was started in."""
    try:
        commit, changes = (
            subprocess.run(["git", *command], capture_output=True, text=True, check=True).stdout.strip()
            for command in (["rev-parse", "HEAD"], ["status", "--porcelain", "--untracked-files=no"])
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return {"commit": commit, "dirty": bool(changes)}
