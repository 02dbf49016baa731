"""Starting one worker process for each device of this node, and explaining how they ended."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from alignlib.core import in_memory, urls
from alignlib.core.errors import Interrupted, Problem, RunError, UserError
from alignlib.core.lazy import torch
from alignlib.core.signals import STOP_SIGNALS
from alignlib.core.trees import Tree, escaped
from alignlib.core.watched_calls import Call
from alignlib.distributed.ranks import LOOPBACK_ONLY, STORE_VARIABLE
from alignlib.engines.settings import ParallelSettings
from alignlib.generation.settings import GeneratorSettings
from alignlib.launch import failure, watchdog
from alignlib.launch.supervisor import Child, supervising
from alignlib.store.folder import RunFolder
from alignlib.training.job import Job

GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's
FINISHED = 80  # the status of a worker that has done its job. Any code that exits early is likely to give 0.
URLS_VARIABLE = "ALIGNLIB_URLS"  # a worker gets URLs with a query through this variable, so that no file holds them


def count_gpus() -> int:
    """The number of GPUs that torch can use. Without a driver it is 0, and the slow import of torch is skipped."""
    return torch.cuda.device_count() if any(map(os.path.exists, GPU_DRIVER_FILES)) else 0


def count_devices(settings: ParallelSettings, generator: GeneratorSettings | None = None) -> int:
    """The number of workers that a job starts on this node. `generator` is given if the job samples on vLLM."""
    if settings.zero_stage is None or settings.devices == 1:
        return 1
    gpus = count_gpus()
    if gpus and (settings.devices or 0) > gpus:
        message = f"parallel.devices={settings.devices}, but this node has {gpus} GPUs. Lower it."
        raise Problem("parallel.devices", message)
    return settings.devices or (generator.gpus_for_trainer(gpus) if generator else gpus) or settings.ways


def launch(tree: Tree, folder: RunFolder, devices: int, lock: int, job: Job) -> int:
    """Has `devices` workers do the job, and raises the first cause if it fails.

    `lock` is the descriptor of the run folder's lock. The workers inherit it, so it is held while any of them lives.
    Returns the signal of a stop request that came too late to stop the job, or 0.
    """
    with tempfile.TemporaryDirectory(prefix="alignlib-") as name:
        scratch = Path(name)
        (scratch / "config.json").write_text(json.dumps(escaped(urls.without_queries(tree))))
        in_memory.send(tree, scratch / "config.pickle")
        arguments = [name, str(folder.path), str(os.getpid()), str(lock), json.dumps(vars(job))]
        command = [sys.executable, "-m", "alignlib.launch.worker", *arguments]
        unsaved = {URLS_VARIABLE: json.dumps(escaped(urls.with_queries(tree)))}
        try:
            with supervising(_announce_stop) as supervisor:
                workers = [
                    supervisor.start(command, env=_environment(rank, devices, scratch) | unsaved, pass_fds=[lock])
                    for rank in range(devices)
                ]
                # Once one has failed, the others would only wait for it in a collective.
                while supervisor.running and all(worker.status in (None, FINISHED) for worker in workers):
                    supervisor.wait(lambda: watchdog.refuse_stuck_calls(scratch, folder.path / "logs"))
        except watchdog.Stuck as stuck:
            cause: Exception = RunError(f"{stuck}{folder.way_back()}")
        else:
            if all(worker.status == FINISHED for worker in workers):
                return supervisor.stop_signal
            cause = _first_cause(workers, folder, scratch, supervisor.stop_signal)
    folder.end("failed", error=str(cause))
    raise cause


def _announce_stop() -> None:
    print("\nFinishing the step and saving. Ctrl-C stops at once.", file=sys.stderr, flush=True)


def _first_cause(workers: Sequence[Child], folder: RunFolder, notes: Path, stop_signal: int) -> UserError | RunError:
    """Why the workers did not finish their job. Raises `Interrupted` if they were only asked to stop."""
    statuses = {
        rank: worker.status
        for rank, worker in enumerate(workers)
        if worker.status is not None and worker.status != FINISHED
    }
    # A worker that handles a signal exits with 128 plus its number. One that dies of it has a negative status.
    signals = [status - 128 if status > 0 else -status for status in statuses.values()]
    if set(signals) <= set(STOP_SIGNALS):
        raise Interrupted(stop_signal or signals[0])
    calls = {rank: watchdog.last_call(notes, workers[rank].pid) for rank in statuses}
    for rank, status in statuses.items():  # these had no chance to record a cause, and others only lost touch
        if status < 0:
            return RunError(f"{_death_by_signal(rank, -status, calls[rank], folder)}{folder.way_back()}")
        if call := calls[rank]:
            return RunError(f"{watchdog.ended_by(call, status)}{folder.way_back()}")
    if recorded := failure.recorded(folder):
        return recorded
    rank, status = next(iter(statuses.items()))
    return RunError(
        f"Rank {rank} exited with status {status} before its job was done, and gave no cause. Check whether your own "
        f"code calls exit, and see {folder.log_file(rank)}{folder.way_back()}"
    )


def _death_by_signal(rank: int, number: int, call: Call | None, folder: RunFolder) -> str:
    sentences = [f"Rank {rank} was killed by {signal.Signals(number).name}."]
    if call:
        sentences.append(f"{call.title} was running.")
    if number == signal.SIGKILL:
        sentences.append(f"Often the machine ran out of memory. {failure.LESS_MEMORY}")
    else:
        sentences.append(f"See {folder.log_file(rank)}")
    return " ".join(sentences)


def _environment(rank: int, devices: int, scratch: Path) -> dict[str, str]:
    """A worker's environment variables. The ranks share the cores, unless the user has set OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": max(1, cores // devices)} if devices > 1 else {}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": devices, "LOCAL_WORLD_SIZE": devices}
    variables = {**threads, **os.environ, **LOOPBACK_ONLY, **place, STORE_VARIABLE: scratch / "store"}
    return {name: str(value) for name, value in variables.items()}
