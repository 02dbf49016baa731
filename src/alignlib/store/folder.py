"""The run folder. Only the main rank writes to it, apart from each rank's log."""

import fcntl
import importlib.metadata
import itertools
import json
import math
import platform
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.signals import not_inherited
from alignlib.core.trees import Tree, escaped
from alignlib.store.checkpoint import Checkpoints

FORMAT_VERSION = 1
PACKAGES = ("alignlib", "torch", "deepspeed", "transformers", "tokenizers", "peft", "datasets", "hydra-core")
LINE_FILES = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")
RESULTS = [name + end for name in ("model", "adapter", "critic", "critic-adapter") for end in ("", "-ema")]
LOCK_WAIT_SECONDS = 2  # the workers of a launcher that was just killed need a moment to go
VISIBLE_WITHIN_SECONDS = 60
RESERVE_BYTES = 2**18  # given up on a failure, so that a full disk can still be reported


def default_path(name: str, tree: Mapping[str, Any]) -> Path:
    """Makes a new folder under `runs/`, for a run with no `output_dir`."""
    model = re.sub(r"[^\w.-]", "_", Path(tree["model"]["path"]).name)
    stem = f"runs/{name}-{model}-{datetime.now():%Y%m%d-%H%M%S}"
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
    """The files of one run: `run.json`, `config.yaml`, lines of metrics and samples, logs and results."""

    path: Path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def failure_file(self) -> Path:
        return self.path / "logs" / "failure.json"

    @property
    def reserve_file(self) -> Path:
        return self.path / "logs" / ".reserve"

    @contextmanager
    def claimed(self) -> Iterator[int]:
        """Locks the folder against every other job. Yields the lock's descriptor, which any exit frees."""
        if not (self.path / "run.json").exists():
            for name in ("config.yaml", "checkpoints", *LINE_FILES, *RESULTS):
                if (self.path / name).exists():
                    raise UserError(
                        f"output_dir: {self.path} holds a {name} that is not a run's. Choose another folder."
                    )
        try:
            (self.path / "logs").mkdir(parents=True, exist_ok=True)
            lock = (self.path / "logs" / ".lock").open("a")
        except OSError as error:
            raise UserError(f"output_dir: {self.path} cannot be written to ({error.strerror}).") from error
        with lock, not_inherited(lock.fileno()):
            self._lock(lock.fileno())
            storage.check_version(self.path, self.facts().get("format_version", FORMAT_VERSION), FORMAT_VERSION)
            self.failure_file.unlink(missing_ok=True)
            try:
                self.reserve_file.write_bytes(bytes(RESERVE_BYTES))
            except OSError as error:
                raise UserError(f"output_dir: {self.path} cannot be written to ({error.strerror}).") from error
            try:
                yield lock.fileno()
            finally:
                self.reserve_file.unlink(missing_ok=True)

    def _lock(self, descriptor: int) -> None:
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while True:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Another process is writing to {self.path}. Stop it, or choose another output_dir."
                    ) from None
                time.sleep(0.1)
            except OSError as error:
                raise UserError(
                    f"output_dir: {self.path} cannot be locked ({error.strerror}). Choose another disk."
                ) from error

    def is_visible(self) -> bool:
        """Whether this node sees the folder that the main rank made. A network file system may need a moment."""
        deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
        while not (visible := (self.path / "logs").is_dir()) and time.monotonic() < deadline:
            time.sleep(0.5)
        return visible

    def has_trained(self) -> bool:
        """Whether a step has been taken here. Until then any config may take the folder over, as after a typo."""
        return bool(self.checkpoints.by_step()) or any("loss" in line for line in self.lines("metrics.jsonl"))

    def begin(self, tree: Tree, step: int) -> None:
        """Starts an attempt after `step`. An earlier one's settings, and its later lines, move to `earlier/`."""
        earlier = None
        if self.has_trained():
            earlier = storage.unused(self.path / "earlier" / "attempt")
            earlier.mkdir(parents=True)
            for name in ("config.yaml", "run.json"):
                shutil.copy(self.path / name, earlier)
        for name in LINE_FILES:
            self._cut_after(name, step or -1, earlier)
        self.checkpoints.forget_after(step)
        # What a resume compares stays, in case this attempt is killed before it has noted its own.
        kept = {
            key: value
            for key, value in self.facts().items()
            if earlier and key in ("total_steps", "fingerprints", "builder_version", "best", "wandb_id", "warnings")
        }
        facts = {
            "format_version": FORMAT_VERSION,
            "status": "running",
            "started": now(),
            "versions": versions(),
            "git": _git(),
        }
        storage.replace_text(self.path / "run.json", json.dumps(facts | kept | {"config": tree}, indent=2) + "\n")
        # `checkpoint.allow_changes` applies to one resume only, so it is not saved.
        saved = tree | {
            "output_dir": str(self.path.absolute()),
            "checkpoint": tree["checkpoint"] | {"allow_changes": False},
        }
        storage.replace_text(self.path / "config.yaml", OmegaConf.to_yaml(escaped(saved)))

    def _cut_after(self, name: str, step: int, earlier: Path | None) -> None:
        if not (self.path / name).exists():
            return
        with (self.path / name).open("r+b") as file:
            end = sum(
                len(line) for line, _ in itertools.takewhile(lambda pair: pair[1]["step"] <= step, _whole_lines(file))
            )
            file.seek(end)
            if earlier and (rest := file.read()):
                (earlier / name).write_bytes(rest)
            file.truncate(end)

    def set_results_aside(self) -> None:
        """Moves the exported models to `earlier/`, so that a run which was extended keeps its first results."""
        if results := [self.path / name for name in RESULTS if (self.path / name).exists()]:
            earlier = storage.unused(self.path / "earlier" / "results")
            earlier.mkdir(parents=True)
            for result in results:
                result.rename(earlier / result.name)

    def end(self, status: str, **facts: Any) -> None:
        """Records how an attempt ended. If none began, as when a resume is refused, the earlier status stays."""
        with suppress(OSError):
            if self.facts().get("status") in ("running", status):
                self.note(status=status, ended=now(), **facts)

    def way_back(self) -> str:
        """A line that says how to resume, if there is a checkpoint to resume from."""
        step = next(iter(self.checkpoints.by_step()), None)
        if step is None or self.facts().get("status") == "finished":
            return ""
        return f"\nTo go on from the checkpoint of step {step}: alignlib resume {shlex.quote(str(self.path))}"

    def tree(self) -> Tree:
        """The settings that the run was trained with. config.yaml would not do, as users edit it."""
        return self.facts()["config"]

    def facts(self) -> dict[str, Any]:
        """The content of `run.json`."""
        file = self.path / "run.json"
        try:
            return json.loads(file.read_bytes()) if file.exists() else {}
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON. Restore it, or choose another output_dir.") from error

    def note(self, **facts: Any) -> None:
        """Adds facts to `run.json`."""
        storage.replace_text(self.path / "run.json", json.dumps(self.facts() | facts, indent=2) + "\n")

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        if not (lines := list(lines)):
            return
        with (self.path / name).open("a", encoding="utf-8") as file:
            for line in lines:
                # JSON has no NaN or infinity.
                finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
                file.write(json.dumps(finite, ensure_ascii=False) + "\n")

    def lines(self, name: str) -> Iterator[dict[str, Any]]:
        if (self.path / name).exists():
            with (self.path / name).open("rb") as file:
                yield from (values for _, values in _whole_lines(file))

    def evaluations(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl` that hold results on the held-out rows."""
        return [line for line in self.lines("metrics.jsonl") if "loss" not in line]

    def sync_lines(self) -> None:
        for name in LINE_FILES:
            if (self.path / name).exists():
                storage.sync(self.path / name)

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"


def _whole_lines(file: Iterable[bytes]) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each line of a JSONL file with its values, up to the first that a crash has torn."""
    with suppress(ValueError):
        yield from ((line, json.loads(line)) for line in file if line.endswith(b"\n"))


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
