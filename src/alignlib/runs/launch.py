"""Starting one worker process per device on this node."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from alignlib.core.errors import RunError, UserError
from alignlib.core.lazy import torch
from alignlib.core.ranks import STORE_VARIABLE
from alignlib.engines.settings import ParallelSettings
from alignlib.runs import failure
from alignlib.runs.folder import RunFolder, now


def count_devices(settings: ParallelSettings) -> int:
    if settings.zero_stage is None or settings.devices == 1:
        return 1
    gpus = torch.cuda.device_count()
    if gpus and (settings.devices or 0) > gpus:
        raise UserError(f"parallel.devices={settings.devices}, but this node has {gpus} GPUs. Lower it.")
    return settings.devices or gpus or 1


def launch(folder: RunFolder, devices: int) -> None:
    """Trains the run that `folder` describes, and raises the first cause if that fails."""
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        workers: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(devices):
                command = [sys.executable, "-m", "alignlib.runs.worker", str(folder.path)]
                workers.append(subprocess.Popen(command, env=_environment(rank, devices, Path(scratch))))
            while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
                time.sleep(0.05)
        except KeyboardInterrupt:
            folder.note(status="interrupted", ended=now())
            raise
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    if any(codes):
        cause = _killed(codes) or failure.recorded(folder) or RunError(f"A worker failed. See {folder.path / 'logs'}")
        folder.note(status="failed", ended=now(), error=str(cause))
        raise cause


def _killed(codes: list[int | None]) -> RunError | None:
    for rank, code in enumerate(codes):
        if code and code < 0:
            return RunError(f"Rank {rank} was killed by {signal.Signals(-code).name}.")
    return None


def _environment(rank: int, devices: int, scratch: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    preferred = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if devices > 1:
        preferred["OMP_NUM_THREADS"] = str(max(1, cores // devices))
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": devices,
        "LOCAL_WORLD_SIZE": devices,
        STORE_VARIABLE: scratch / "store",
    }
    return preferred | dict(os.environ) | {name: str(value) for name, value in place.items()}
