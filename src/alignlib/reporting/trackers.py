"""Sends metrics and samples to wandb and TensorBoard. The run folder has them too, so a failure is only a warning."""

import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from alignlib.config.config import Config
from alignlib.core.errors import first_line
from alignlib.core.secrets import redacted
from alignlib.evaluation.samples import shown_response
from alignlib.store.folder import RunFolder

logger = logging.getLogger(__name__)

Samples = Sequence[Mapping[str, Any]]
COLUMNS = ["prompt", "response", "reward"]


class Tracker(Protocol):
    """An experiment tracker. `Trackers` builds it from the config, the run folder and the step that the run is at."""

    def log(self, step: int, metrics: dict[str, float], samples: Samples) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    """Writes event files to `tensorboard/` in the run folder."""

    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The steps that a resume takes again replace those of the earlier attempt.
        self.writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1 if step else 0)

    def log(self, step: int, metrics: dict[str, float], samples: Samples) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        if samples:  # TensorBoard renders Markdown, so the text is indented to be shown as it is
            text = "\n\n".join("\n".join(f"{key}: {sample[key]}" for key in COLUMNS) for sample in samples)
            self.writer.add_text("samples", "".join(f"    {line}\n" for line in text.splitlines()), step)

    def close(self, failed: bool) -> None:
        self.writer.close()


class Wandb:
    """Logs to a wandb run. Its id is kept in the run folder, so that a resume goes on in the same one."""

    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        import wandb

        run_id = folder.facts().get("wandb_id") or uuid.uuid4().hex[:16]
        folder.note(wandb_id=run_id)
        self.table = wandb.Table
        self.run = wandb.init(
            project=config.log.project,
            id=run_id,
            resume="allow",
            name=_display_name(folder, config.log.group),
            group=config.log.group,
            dir=folder.path.absolute(),  # wandb's service may have started in another working directory
            config=config.tree,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        # The step is logged as a metric and used as the axis. wandb would drop a step that a resume takes again.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float], samples: Samples) -> None:
        line: dict[str, Any] = {"step": step, **metrics}
        if samples:
            line["samples"] = self.table(COLUMNS, [[sample[key] for key in COLUMNS] for sample in samples])
        self.run.log(line)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


def _display_name(folder: RunFolder, group: str | None) -> str:
    """The run folder's name. In a sweep or a file of stages, its path from the folder that the group is named after."""
    parts = folder.path.absolute().parts
    if group in parts:
        return "/".join(parts[parts.index(group) :])
    return parts[-1]


class Trackers:
    """The trackers that the `log` section turns on. The training loop makes one, and opens it on the main rank only."""

    def __init__(self) -> None:
        self._open: dict[str, Tracker] = {}

    @contextmanager
    def opened(self, config: Config, folder: RunFolder, step: int) -> Iterator[None]:
        """Starts the trackers at `step`. At the end of the block it closes them, as failed if the block raised."""
        kinds: dict[str, Callable[..., Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}
        for name, kind in kinds.items():
            if getattr(config.log, name):
                with self._guarded(name):
                    self._open[name] = kind(config, folder, step)
        failed = True
        try:
            yield
            failed = False
        finally:
            for name, tracker in list(self._open.items()):
                with self._guarded(name):
                    tracker.close(failed)

    def log(self, line: Mapping[str, Any], samples: Samples = ()) -> None:
        """Sends the numbers of a line of `metrics.jsonl`, and any samples, to the trackers that are open."""
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"}
        samples = [{**sample, "response": shown_response(sample)} for sample in samples]
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.log(line["step"], numbers, samples)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Turns an error of a tracker into a warning, and stops using that tracker."""
        try:
            yield
        except Exception as error:
            logger.warning(f"log.{name} failed, and the run goes on without it: {redacted(first_line(error))}")
            self._open.pop(name, None)
