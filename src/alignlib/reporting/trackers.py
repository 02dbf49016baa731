"""wandb and TensorBoard. The run folder has all that they do, so their failure never ends a run."""

import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from alignlib.config.config import Config
from alignlib.core.errors import first_line
from alignlib.core.secrets import redacted
from alignlib.store.folder import RunFolder

logger = logging.getLogger(__name__)

Samples = Sequence[Mapping[str, Any]]
COLUMNS = ["prompt", "response", "reward"]


class Tracker(Protocol):
    def log(self, step: int, metrics: dict[str, float], samples: Samples) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Steps that are run again hide those of the attempt before.
        self.writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=step and step + 1)

    def log(self, step: int, metrics: dict[str, float], samples: Samples) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        if samples:  # indented, so that Markdown shows it as it is
            text = "\n\n".join("\n".join(f"{key}: {sample[key]}" for key in COLUMNS) for sample in samples)
            self.writer.add_text("samples", "".join(f"    {line}\n" for line in text.splitlines()), step)

    def close(self, failed: bool) -> None:
        self.writer.close()


class Wandb:
    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        import wandb

        name = folder.facts().get("wandb_id") or uuid.uuid4().hex[:16]
        folder.note(wandb_id=name)
        self.table, parts = wandb.Table, folder.path.absolute().parts
        self.run = wandb.init(
            project=config.log.project,
            id=name,
            resume="allow",
            name="/".join(parts[parts.index(config.log.group) :] if config.log.group in parts else parts[-1:]),
            group=config.log.group,
            dir=folder.path.absolute(),  # its service may have started in another working folder
            config=config.tree,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        # Our own axis, as wandb drops a step of its own that comes again after a resume.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float], samples: Samples) -> None:
        rows = [[sample[key] for key in COLUMNS] for sample in samples]
        self.run.log({"step": step, **metrics} | ({"samples": self.table(COLUMNS, rows)} if rows else {}))

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Trackers:
    def __init__(self) -> None:
        self._open: dict[str, Tracker] = {}

    @contextmanager
    def opened(self, config: Config, folder: RunFolder, step: int) -> Iterator[None]:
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
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"}
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.log(line["step"], numbers, samples)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning(f"log.{name} failed, and the run goes on without it: {redacted(first_line(error))}")
            self._open.pop(name, None)
