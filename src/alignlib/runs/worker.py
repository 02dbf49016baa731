"""One rank's part in a run. As a module, it is the process that our launcher starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn, TextIO

from omegaconf import OmegaConf

from alignlib.core.ranks import Ranks
from alignlib.runs import failure
from alignlib.runs.config import Config, build_config
from alignlib.runs.folder import RunFolder
from alignlib.runs.terminal import Terminal

# Nothing leaves the machine unasked.
PRIVATE = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"}


class LaterFailure(Exception):
    """This rank failed after another, which reports the cause."""


def work(config: Config, folder: RunFolder, ranks: Ranks, own_process: bool) -> None:
    """Trains. In a process of our own, all that other libraries print goes to this rank's log."""
    for name, value in PRIVATE.items():
        os.environ.setdefault(name, value)
    with _chatter_to(folder.log_file(ranks.rank)) if own_process else nullcontext() as stream:
        terminal = Terminal(stream, silent=not ranks.is_main)
        try:
            with terminal.listening():
                terminal.say(f"Run folder: {folder.path}")
                from alignlib.runs.loop import Loop
                from alignlib.runs.session import Session

                Loop(Session(config, ranks), folder, terminal).train()
        except Exception as error:
            if not failure.record(error, folder, ranks.rank):
                raise LaterFailure from error
            if own_process:
                raise failure.explain(error, folder, ranks.rank) from None
            raise


@contextmanager
def _chatter_to(log: Path) -> Iterator[TextIO]:
    """Redirects the descriptors, since compiled libraries write to them directly. Yields the real standard output."""
    sys.stdout.flush()
    saved = os.dup(1), os.dup(2)
    with log.open("a") as file, open(saved[0], "w", encoding=sys.stdout.encoding, errors="backslashreplace") as real:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        try:
            yield real
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(saved[0], 1)
            os.dup2(saved[1], 2)
            os.close(saved[1])


def leave(status: int) -> NoReturn:
    """Ends a rank with no clean-up. A process group's tear-down may wait for ranks that are gone, or abort."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _main(folder: RunFolder) -> int:
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.load(folder.path / "config.yaml"))
        work(build_config(tree), folder, Ranks.join(), own_process=True)
    except BaseException as error:
        if isinstance(error, Exception):
            failure.record(error, folder, int(os.environ["RANK"]))
        return 1  # the launcher reports it
    return 0


if __name__ == "__main__":
    leave(_main(RunFolder(Path(sys.argv[1]))))
