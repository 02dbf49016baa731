"""Starting one worker process per device on this node, and watching over them.

torch's elastic launcher would listen on every network interface, and allows a signalled worker only 30 seconds,
too few to finish a step and save.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from alignlib.core import in_memory
from alignlib.core.errors import Interrupted, RunError, UserError
from alignlib.core.lazy import torch
from alignlib.core.signals import STOP_SIGNALS, StopRequest, handling
from alignlib.core.trees import Tree, escaped
from alignlib.distributed.ranks import LOOPBACK_ONLY, STORE_VARIABLE
from alignlib.engines.settings import ParallelSettings
from alignlib.launch import failure
from alignlib.store.folder import RunFolder
from alignlib.training.job import Job

Worker = subprocess.Popen[bytes]


def count_gpus() -> int:
    """With no driver's device file there is none, and importing torch here would only delay the workers."""
    return torch.cuda.device_count() if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))) else 0


def count_devices(settings: ParallelSettings) -> int:
    if settings.zero_stage is None or settings.devices == 1:
        return 1
    gpus = count_gpus()
    if gpus and (settings.devices or 0) > gpus:
        raise UserError(f"parallel.devices={settings.devices}, but this node has {gpus} GPUs. Lower it.")
    return settings.devices or gpus or settings.tensor_parallel


def launch(tree: Tree, folder: RunFolder, devices: int, lock: int, job: Job) -> int:
    """Does the job, or raises the first cause of failure. The workers hold `lock` too, for as long as any lives.

    Returns any signal that came too late to stop it.
    """
    stop = StopRequest(patient=True)
    workers: list[Worker] = []
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch, handling(STOP_SIGNALS, stop):
        config = Path(scratch) / "config.json"
        config.write_text(json.dumps(escaped(tree)))
        in_memory.send(tree, config.with_suffix(".pickle"))
        command = [
            sys.executable,
            "-m",
            "alignlib.launch.worker",
            *map(str, (config, folder.path, os.getpid(), lock)),
            json.dumps(vars(job)),
        ]
        try:
            for rank in range(devices):
                environment = _environment(rank, devices, Path(scratch))
                # In sessions of their own, so that Ctrl-C reaches them once, through us.
                workers.append(subprocess.Popen(command, env=environment, pass_fds=[lock], start_new_session=True))
            codes = _wait(workers, stop)
        finally:
            for worker in workers:
                _kill(worker)
    if not any(codes):
        return stop.signal
    stopped_by = [code - 128 if code > 0 else -code for code in codes if code]
    if set(stopped_by) <= set(STOP_SIGNALS):
        raise Interrupted(stop.signal or stopped_by[0])
    cause = (
        _killed(codes, folder) or failure.recorded(folder) or RunError(f"A worker failed. See {folder.path / 'logs'}")
    )
    folder.end("failed", error=str(cause))
    raise cause


def _wait(workers: list[Worker], stop: StopRequest) -> list[int | None]:
    """Until all have ended, or one has ended badly."""
    passed_on = False
    while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
        if stop.signal and not passed_on:
            passed_on = True
            print("\nFinishing the step and saving. Ctrl-C stops at once.", file=sys.stderr, flush=True)
            for worker in workers:
                worker.terminate()
        time.sleep(0.05)
    return codes


def _kill(worker: Worker) -> None:
    """With any processes that a reward function has started."""
    try:
        os.killpg(worker.pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        worker.kill()
    worker.wait()


def _killed(codes: list[int | None], folder: RunFolder) -> RunError | None:
    for rank, code in enumerate(codes):
        if code and code < 0:
            hint = f"See {folder.log_file(rank)}"
            if -code == signal.SIGKILL:
                hint = f"Often the machine ran out of memory. {failure.LESS_MEMORY}"
            return RunError(f"Rank {rank} was killed by {signal.Signals(-code).name}. {hint}{folder.way_back()}")
    return None


def _environment(rank: int, devices: int, scratch: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": max(1, cores // devices)} if devices > 1 else {}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": devices, "LOCAL_WORLD_SIZE": devices}
    variables = {**threads, **os.environ, **LOOPBACK_ONLY, **place, STORE_VARIABLE: scratch / "store"}
    return {name: str(value) for name, value in variables.items()}
