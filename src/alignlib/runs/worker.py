"""One rank's part in a run. As a module, it is the process that our launcher starts."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TextIO

from alignlib.core.errors import Interrupted
from alignlib.core.ranks import Ranks
from alignlib.core.signals import STOP_SIGNALS, StopRequest, die_with_parent, handling, not_inherited
from alignlib.runs import failure
from alignlib.runs.config import Config, build_config
from alignlib.runs.folder import RunFolder
from alignlib.runs.terminal import Terminal

# Nothing leaves the machine unasked.
PRIVATE = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"}
GRACE_SECONDS = 3  # for the rank that failed to say why, before another's exit makes a launcher kill it


class LaterFailure(Exception):
    """This rank failed after another, which reports the cause."""


def keep_private() -> None:
    for name, value in PRIVATE.items():
        os.environ.setdefault(name, value)


def work(config: Config, folder: RunFolder, ranks: Ranks, own_process: bool, job: str = "train") -> None:
    """Trains or precomputes. In a process of our own, all that other libraries print goes to this rank's log."""
    keep_private()
    stop = StopRequest()
    with ExitStack() as stack:
        stream = stack.enter_context(chatter_to(folder.log_file(ranks.rank))) if own_process else None
        terminal = Terminal(stream, silent=not ranks.is_main)
        stack.enter_context(terminal.listening())
        stack.enter_context(handling(STOP_SIGNALS, stop))
        if own_process and ranks.size > 1:
            stack.enter_context(_leaving_when_another_fails(folder))
        try:
            terminal.say(f"Run folder: {folder.path}")
            _do(job, config, folder, ranks, terminal, stop)
        except Exception as error:
            if not (explained := failure.record(error, folder, ranks.rank)):
                if own_process:
                    threading.Event().wait(GRACE_SECONDS)
                raise LaterFailure from error
            raise explained from error


def _do(job: str, config: Config, folder: RunFolder, ranks: Ranks, terminal: Terminal, stop: StopRequest) -> None:
    from alignlib.engines.memory import capped
    from alignlib.runs.loop import Loop
    from alignlib.runs.session import Session

    session = Session(config, ranks)
    try:
        with capped(ranks.device, config.parallel.max_memory_gb):
            if job == "train":
                Loop(session, folder, terminal, stop).train()
            else:
                session.store_reference()
                ranks.on_main(lambda: folder.end("finished"))
    finally:
        session.layout.close()


@contextmanager
def _leaving_when_another_fails(folder: RunFolder) -> Iterator[None]:
    """On other nodes nothing else would tell this rank, which may be waiting in a collective."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if folder.failure_file.exists() and not done.wait(GRACE_SECONDS):
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def chatter_to(log: Path) -> Iterator[TextIO]:
    """Redirects the descriptors, since compiled libraries write to them directly. Yields the real standard output."""
    sys.stdout.flush()
    saved = os.dup(1), os.dup(2)
    with log.open("a") as file, open(saved[0], "w", encoding=sys.stdout.encoding, errors="backslashreplace") as real:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        try:
            yield real
        finally:
            with suppress(OSError):  # the log's disk may be full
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


def _main(config: str, path: str, launcher: str, lock: str, job: str) -> int:
    die_with_parent()
    os.set_inheritable(int(lock), False)
    if os.getppid() != int(launcher):  # it died while we were starting
        return 1
    folder = RunFolder(Path(path))
    try:
        with not_inherited(int(lock)):
            work(build_config(json.loads(Path(config).read_text())), folder, Ranks.join(), own_process=True, job=job)
    except Interrupted as interruption:
        return interruption.status
    except Exception as error:
        if not folder.failure_file.exists():
            failure.record(error, folder, int(os.environ["RANK"]))
        return 1  # the launcher reports it
    return 0


if __name__ == "__main__":
    leave(_main(*sys.argv[1:]))
