"""Starting one worker process for each device of this node, and explaining how they ended."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from alignlib.core import in_memory
from alignlib.core.errors import Interrupted, Problem, RunError
from alignlib.core.lazy import torch
from alignlib.core.signals import STOP_SIGNALS
from alignlib.core.trees import Tree, escaped
from alignlib.distributed.ranks import LOOPBACK_ONLY, STORE_VARIABLE
from alignlib.engines.settings import ParallelSettings
from alignlib.launch import failure
from alignlib.launch.supervisor import supervising
from alignlib.store.folder import RunFolder
from alignlib.training.job import Job

GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


def count_gpus() -> int:
    """The number of GPUs that torch can use. Without a driver it is 0, and the slow import of torch is skipped."""
    return torch.cuda.device_count() if any(map(os.path.exists, GPU_DRIVER_FILES)) else 0


def count_devices(settings: ParallelSettings) -> int:
    """The number of workers that a run with this layout starts on this node."""
    if settings.zero_stage is None or settings.devices == 1:
        return 1
    gpus = count_gpus()
    if gpus and (settings.devices or 0) > gpus:
        message = f"parallel.devices={settings.devices}, but this node has {gpus} GPUs. Lower it."
        raise Problem("parallel.devices", message)
    return settings.devices or gpus or settings.tensor_parallel


def launch(tree: Tree, folder: RunFolder, devices: int, lock: int, job: Job) -> int:
    """Has `devices` workers do the job, and raises the first cause if it fails.

    `lock` is the descriptor of the run folder's lock. The workers inherit it, so it is held while any of them lives.
    Returns the signal of a stop request that came too late to stop the job, or 0.
    """
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch, supervising(_announce_stop) as supervisor:
        config = Path(scratch) / "config.json"
        config.write_text(json.dumps(escaped(tree)))
        in_memory.send(tree, config.with_suffix(".pickle"))
        arguments = [str(config), str(folder.path), str(os.getpid()), str(lock), json.dumps(vars(job))]
        command = [sys.executable, "-m", "alignlib.launch.worker", *arguments]
        workers = [
            supervisor.start(command, env=_environment(rank, devices, Path(scratch)), pass_fds=[lock])
            for rank in range(devices)
        ]
        # Once one has failed, the others would only wait for it in a collective.
        while supervisor.running and not any(worker.status for worker in workers):
            supervisor.wait()
    statuses = [worker.status for worker in workers]
    if not any(statuses):
        return supervisor.stop_signal
    # A worker that handles a signal exits with 128 plus its number. One that dies of it has a negative status.
    signals = [status - 128 if status > 0 else -status for status in statuses if status]
    if set(signals) <= set(STOP_SIGNALS):
        raise Interrupted(supervisor.stop_signal or signals[0])
    cause = (
        _death_by_signal(statuses, folder)
        or failure.recorded(folder)
        or RunError(f"A worker failed. See {folder.path / 'logs'}")
    )
    folder.end("failed", error=str(cause))
    raise cause


def _announce_stop() -> None:
    print("\nFinishing the step and saving. Ctrl-C stops at once.", file=sys.stderr, flush=True)


def _death_by_signal(statuses: list[int | None], folder: RunFolder) -> RunError | None:
    """The error for the first rank that a signal killed, which had no chance to record a cause itself."""
    for rank, status in enumerate(statuses):
        if status and status < 0:
            if -status == signal.SIGKILL:
                hint = f"Often the machine ran out of memory. {failure.LESS_MEMORY}"
            else:
                hint = f"See {folder.log_file(rank)}"
            return RunError(f"Rank {rank} was killed by {signal.Signals(-status).name}. {hint}{folder.way_back()}")
    return None


def _environment(rank: int, devices: int, scratch: Path) -> dict[str, str]:
    """A worker's environment variables. The ranks share the cores, unless the user has set OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": max(1, cores // devices)} if devices > 1 else {}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": devices, "LOCAL_WORLD_SIZE": devices}
    variables = {**threads, **os.environ, **LOOPBACK_ONLY, **place, STORE_VARIABLE: scratch / "store"}
    return {name: str(value) for name, value in variables.items()}
