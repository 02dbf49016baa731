"""The run folder. Only the main rank writes to it, apart from each rank's log."""

import importlib.metadata
import json
import math
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from alignlib.core.errors import UserError
from alignlib.runs.config import escaped

FORMAT_VERSION = 1
PACKAGES = ("alignlib", "torch", "deepspeed", "transformers", "tokenizers", "peft", "datasets", "hydra-core")


def default_path(tree: Mapping[str, Any]) -> Path:
    model = re.sub(r"[^\w.-]", "_", Path(tree["model"]["path"]).name)
    stem = f"runs/{tree['algorithm']['name']}-{model}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in range(1, 10_000):
        path = Path(stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"{path} cannot be made ({error.strerror}). Set output_dir.") from error
        return path
    raise UserError(f"Too many runs are called {stem}. Set output_dir.")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def create(self, tree: Mapping[str, Any]) -> None:
        """Takes a new or empty folder, or that of a run which failed before its first step."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"output_dir: {self.path} cannot be made a folder ({error.strerror}).") from error
        if any("loss" in line for line in self.lines("metrics.jsonl")) or (self.path / "model").exists():
            raise UserError(f"output_dir: {self.path} already holds a run. Choose another folder.")
        if not (self.path / "run.json").exists() and (self.path / "config.yaml").exists():
            raise UserError(f"output_dir: {self.path} holds a config.yaml that is not a run's. Choose another folder.")
        for name in ("run.json", "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "logs/failure.json"):
            (self.path / name).unlink(missing_ok=True)
        (self.path / "logs").mkdir(exist_ok=True)
        self.note(format_version=FORMAT_VERSION, status="running", started=now(), versions=_versions(), git=_git())
        self.write("config.yaml", OmegaConf.to_yaml(escaped({**tree, "output_dir": str(self.path.absolute())})))

    def facts(self) -> dict[str, Any]:
        file = self.path / "run.json"
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}

    def note(self, **facts: Any) -> None:
        self.write("run.json", json.dumps(self.facts() | facts, indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        """A reader sees the old file or the new one, never a part."""
        unfinished = self.path / f".{name}.{os.getpid()}"
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(self.path / name)

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            for line in lines:
                # JSON has no NaN or infinity.
                finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
                file.write(json.dumps(finite, ensure_ascii=False) + "\n")

    def lines(self, name: str) -> list[dict[str, Any]]:
        if not (self.path / name).exists():
            return []
        with (self.path / name).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file if line.endswith("\n")]

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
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
