"""The run folder. Only the main rank writes to it, apart from each rank's log and checkpoint pieces."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from alignlib.core import storage, urls
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree
from alignlib.store import facts as run_json
from alignlib.store import ownership
from alignlib.store.checkpoint import Checkpoints
from alignlib.store.exports import Exports
from alignlib.store.facts import DamagedFacts, Facts, now
from alignlib.store.lines import LINE_FILES, Line, LineFile
from alignlib.store.saved_config import SavedConfig

logger = logging.getLogger(__name__)

ROLLOUT_JOB = "rollout-job"  # the folder, inside a run's, of the job that only samples
CARRIED_OVER = ("best", "wandb_id", "warnings")  # the facts that an attempt takes from the one before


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
    def exports(self) -> Exports:
        return Exports(self.path)

    @property
    def saved_config(self) -> SavedConfig:
        return SavedConfig(self.path / "config.yaml")

    @property
    def facts_file(self) -> Path:
        return self.path / "run.json"

    @property
    def failure_file(self) -> Path:
        return self.path / ownership.FAILURE

    @property
    def reserve_file(self) -> Path:
        return self.path / ownership.RESERVE

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def log_files(self) -> list[Path]:
        """The ranks' logs, and any of vLLM. Other files in `logs/`, such as a scheduler's, are not ours."""
        return [*self.path.glob(ownership.RANK_LOGS), *self.path.glob(ownership.SERVER_LOGS)]

    def lock_mark(self) -> str | None:
        """A text that is new each time the folder is locked. Nodes that read the same one share the folder."""
        with suppress(OSError):
            return storage.sha256(self.reserve_file)
        return None

    def has_trained(self) -> bool:
        """Whether a step has been taken here. Until then any config may take the folder over, as after a typo."""
        if self.checkpoints.by_step() or any("loss" in line for line in self.lines("metrics.jsonl")):
            return True
        return bool(self.exports.present())  # its metrics may be lost

    def begin(self, given: Tree, step: int, **facts: Any) -> None:
        """Starts an attempt after `step`. An earlier one's settings, and its later lines, move to `earlier/`.

        The URLs of `given` are saved without their queries.
        """
        tree = urls.without_queries(given)
        before, has_trained = self.facts(), self.has_trained()
        last = step or -1  # step 0 is the first evaluation, which is made again
        overrun = [file for name in LINE_FILES if not (file := LineFile(self.path / name)).ends_by(last)]
        scores = ownership.evaluation_files(self.path) if before and not has_trained else []
        is_edited = self.saved_config.path.exists() and not self.saved_config.is_as_written(before.get("config", tree))
        if has_trained or overrun or scores or is_edited:
            earlier = self._keep_copies("attempt", [self.saved_config.path, self.facts_file, self.path / "report.html"])
            for file in overrun:
                file.cut_after(last, earlier)
            for name in reversed(scores):  # results.json goes last, since it shows that results.txt is ours
                with suppress(FileNotFoundError):
                    (self.path / name).rename(earlier / name)
        self.checkpoints.forget_after(step)
        carried = {key: before[key] for key in CARRIED_OVER if has_trained and key in before}
        if "revisions" in before:  # also with no step taken, as a rollout job takes none
            carried["revisions"] = before["revisions"]
        run_json.write(self.facts_file, run_json.of_new_attempt(tree) | carried | facts)
        self.saved_config.write(given)

    def repair(self) -> None:
        """Writes a lost or damaged run.json or config.yaml again. What was there is kept under `earlier/`."""
        if not ownership.is_run(self.path):
            return
        facts = self.recovered_facts()
        if not self._has_facts():
            if self.exports.present() and not self.checkpoints.by_step():
                raise UserError(
                    f"{self.facts_file} is lost, and no checkpoint shows how far the run came. Restore the file, use "
                    f"{self.path / 'model'} as it is, or choose another output_dir."
                )
            self._keep_copies("damaged", [self.facts_file])
            run_json.write(self.facts_file, facts)
        if self.has_trained() and (damage := self.saved_config.damage(facts["config"])):
            earlier = self._keep_copies("damaged", [self.saved_config.path])
            self.saved_config.write(facts["config"])
            kept = f" The damaged file is in {earlier}" if earlier.exists() else ""
            logger.warning(f"{damage}, so it is written again from run.json.{kept}")

    def _keep_copies(self, name: str, files: list[Path]) -> Path:
        """Copies those of the files that exist into a new folder under `earlier/`, and returns that folder."""
        earlier = storage.unused(self.path / "earlier" / name)
        for file in filter(os.path.isfile, files):
            earlier.mkdir(parents=True, exist_ok=True)
            storage.sync(Path(shutil.copy(file, earlier)))
        return earlier

    def end(self, status: str, **facts: Any) -> None:
        """Records how an attempt ended. If none began, as when a resume is refused, the earlier status stays."""
        with suppress(OSError, DamagedFacts):
            if self.facts().get("status") in ("running", status):
                self.note(status=status, ended=now(), **facts)

    def way_back(self) -> str:
        """A line that says how to resume, if there is a checkpoint to resume from."""
        step = next(iter(self.checkpoints.by_step()), None)
        if step is None or (self._has_facts() and self.facts()["status"] == "finished"):
            return ""
        return f"\nTo go on from the checkpoint of step {step}: alignlib resume {shlex.quote(str(self.path))}"

    def tree(self) -> Tree:
        """The settings that the run was trained with. config.yaml would not do, as users edit it."""
        return self.facts()["config"]

    def facts(self) -> Facts:
        """The content of `run.json`, or nothing if there is none. A damaged one raises `DamagedFacts`."""
        return run_json.read(self.facts_file)

    def recovered_facts(self, warn: bool = True) -> Facts:
        """The content of `run.json`, or if that is lost, what the other files say. The status is then `unknown`."""
        try:
            if facts := self.facts():
                return facts
            cause = f"there is no {self.facts_file}"
        except DamagedFacts as error:
            cause = error.cause
        state = self.checkpoints.newest_state()
        tree = state["config"] if state else self.saved_config.settings()
        if not (tree and ownership.is_run(self.path)):
            raise UserError(f"{self.path} is not a run folder: {cause}. Name a run's folder, or restore that file.")
        if warn:
            source = f"the checkpoint of step {state['step']}" if state else "config.yaml"
            logger.warning(f"The run's settings are taken from {source}, since {cause}.")
        return run_json.rebuilt(tree, state)

    def _has_facts(self) -> bool:
        with suppress(DamagedFacts):
            return bool(self.facts())
        return False

    def note(self, **facts: Any) -> None:
        """Adds facts to `run.json`."""
        if not (before := self.facts()):
            raise DamagedFacts(f"{self.facts_file} was removed while the run was going on.")
        run_json.write(self.facts_file, before | facts)

    def append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        LineFile(self.path / name).append(lines)

    def lines(self, name: str, warn: bool = False) -> Iterator[Line]:
        """The lines of a JSONL file that can be read. With `warn`, a warning names the others."""
        return LineFile(self.path / name).read(warn)

    def evaluations(self) -> list[Line]:
        """The lines of `metrics.jsonl` that hold results on the held-out rows."""
        return [line for line in self.lines("metrics.jsonl") if "loss" not in line]

    def sync_lines(self) -> None:
        for name in LINE_FILES:
            if (self.path / name).exists():
                storage.sync(self.path / name)
