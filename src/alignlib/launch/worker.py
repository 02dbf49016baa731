"""One rank's part in a run. As a module, it is the process that our launcher starts."""

import gc
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from alignlib.config.build import build_config
from alignlib.config.config import Config
from alignlib.core import in_memory, urls
from alignlib.core.errors import Interrupted
from alignlib.core.signals import STOP_SIGNALS, StopRequest, die_with_parent, handling, not_inherited
from alignlib.core.watched_calls import is_watched, watched_through
from alignlib.distributed.ranks import Ranks, is_launched
from alignlib.launch import failure, watchdog
from alignlib.launch.workers import FINISHED, URLS_VARIABLE
from alignlib.reporting.pipes import outlive_readers
from alignlib.reporting.redirect import keep_private, redirect_output
from alignlib.reporting.terminal import Terminal
from alignlib.store.folder import RunFolder
from alignlib.training.job import Job

GRACE_SECONDS = 3  # for the rank that failed to say why, before another's exit makes a launcher kill it
GC_THRESHOLD = 100_000  # at Python's 700, collecting garbage takes a fifth of the time of the imports


class LaterFailure(Exception):
    """This rank failed after another, which reports the cause."""


def work(config: Config, folder: RunFolder, ranks: Ranks, own_process: bool, job: Job) -> None:
    """Does the job. In a process of our own, all that other libraries print goes to this rank's log."""
    keep_private()
    stop = StopRequest()
    quiet = job.name == "generate"  # whose standard output is for the responses
    with ExitStack() as stack:
        if is_launched() and not is_watched() and ("reward" in config.component_types or config.environment):
            stack.enter_context(watchdog.watching_this_rank(folder, ranks.rank))
        stream = None
        if own_process:
            stream = stack.enter_context(redirect_output(folder.log_file(ranks.rank), kept=2 if quiet else 1))
        terminal = Terminal(stream, silent=not ranks.is_main)
        terminal.setLevel(logging.WARNING if quiet else logging.INFO)
        stack.enter_context(terminal.listening())
        stack.enter_context(handling(STOP_SIGNALS, stop))
        if own_process and ranks.size > 1:
            stack.enter_context(_leaving_when_another_fails(folder))
        try:
            if not quiet:
                terminal.say(f"Run folder: {folder.path}")
            if own_process and ranks.device.type == "cpu":
                from alignlib.engines.memory import reuse_freed_memory

                reuse_freed_memory()
            from alignlib.training.jobs import do_job  # slow to import, so after the first line is shown

            do_job(job, config, folder, ranks, terminal, stop)
        except (Exception, SystemExit) as error:  # a plugin that calls exit() has not done the job
            if not (explained := failure.record(error, folder, ranks.rank)):
                if own_process:
                    threading.Event().wait(GRACE_SECONDS)
                raise LaterFailure from error
            raise explained from error


@contextmanager
def _leaving_when_another_fails(folder: RunFolder) -> Iterator[None]:
    """Ends this process once a rank has recorded a failure. On another node it would wait in a collective for it."""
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


def leave(status: int) -> NoReturn:
    """Ends a rank with no clean-up. A process group's tear-down may wait for ranks that are gone, or abort."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _main(scratch: str, path: str, launcher: str, lock: str, job: str) -> int:
    die_with_parent()
    gc.set_threshold(GC_THRESHOLD)
    os.set_inheritable(int(lock), False)
    if os.getppid() != int(launcher):  # it died while we were starting
        return 1
    folder = RunFolder(Path(path))
    try:
        with not_inherited(int(lock)), watched_through(Path(scratch)):
            in_memory.receive(Path(scratch, "config.pickle"))
            tree = json.loads(Path(scratch, "config.json").read_text())
            config = build_config(urls.restored(tree, json.loads(os.environ.pop(URLS_VARIABLE))))
            work(config, folder, Ranks.join(), own_process=True, job=Job(**json.loads(job)))
    except Interrupted as interruption:
        return interruption.status
    except Exception as error:
        if not folder.failure_file.exists():
            failure.record(error, folder, int(os.environ["RANK"]))
        return 1  # the launcher reports it
    return FINISHED


if __name__ == "__main__":
    outlive_readers()
    leave(_main(*sys.argv[1:]))
