"""Four ranks that save and resume, with faults that only one of them has. Each reports what it saw.

The ranks are forks of this process, since four imports would take longer than all their work.
"""

import gc
import importlib
import json
import multiprocessing
import os
import resource
import sys
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch

from alignlib.core import storage
from alignlib.core.signals import die_with_parent
from alignlib.distributed.ranks import LOOPBACK_ONLY, Ranks
from alignlib.launch.worker import leave
from alignlib.store import pieces
from alignlib.store.checkpoint import Checkpoint
from alignlib.training import checkpointing
from support import tiny, together
from support.piece_traffic import PieceTraffic

UNLUCKY = 2  # the rank with the fault


@contextmanager
def full_disk_at_step_two(ranks):
    """The kernel refuses the unlucky rank's pieces."""
    save, limits = checkpointing.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_on_full_disk(models, checkpoints, step, *rest):
        if step == 2 and ranks.rank == UNLUCKY:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            save(models, checkpoints, step, *rest)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(checkpointing, "save", save_on_full_disk):
        yield


def error_of(action):
    """The type and the text of the error that began it, if the action fails."""
    try:
        action()
    except Exception as error:
        first = error.__cause__ or error
        return f"{type(first).__name__}: {first}"
    return None


def timeouts():
    """The seconds that the store and each process group would wait, as their backends have it."""
    c10d = torch.distributed.distributed_c10d
    backends = [group._get_backend(torch.device("cpu")) for group in c10d._world.pg_map]
    waits = [c10d._get_default_store().timeout, *(backend.options._timeout for backend in backends)]
    return [each.total_seconds() for each in [*waits, c10d._get_default_timeout("nccl")]]


def damage_found(ranks, checkpoint):
    """What the ranks together say when each piece in turn has a changed byte."""
    found = {}
    for piece in sorted(checkpoint.glob("*.safetensors"))[:8]:
        content = piece.read_bytes()
        ranks.gather(None)
        ranks.on_main(lambda: piece.write_bytes(content[:-1] + bytes([content[-1] ^ 1])))  # noqa: B023
        found[piece.name] = Checkpoint(checkpoint).damage(ranks)
        ranks.on_main(lambda: piece.write_bytes(content))  # noqa: B023
    return found


def collectives_of(action):
    """The operators that an action runs between ranks."""
    with torch.profiler.profile() as profile:
        action()
    return sorted({event.name for event in profile.events() if event.name.startswith("c10d::")})


def be_rank(rank, home, arguments):
    die_with_parent()
    os.environ.update(LOOPBACK_ONLY, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    store = torch.distributed.FileStore(str(home / "store"), 4)
    # As a user's own script might.
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=timedelta(minutes=10))
    ranks, traffic, report = Ranks.join(), PieceTraffic(), {}
    pieces.PIECE_BYTES = 10_000
    storage.VISIBLE_WITHIN_SECONDS = 0

    def train(folder, *words):
        gc.freeze()
        tiny.train(*arguments, *words, f"output_dir={folder}")

    train(home / "zero3", "parallel=zero3")
    report["zero3"] = traffic.take()
    ranks.on_main(lambda: together.crashed_copy(home / "zero3", home / "resumed", 2))
    traffic.take()  # that of the copy
    train(home / "resumed", "parallel=tp2")
    report["resumed"] = traffic.take()
    with full_disk_at_step_two(ranks):
        report["full disk"] = error_of(lambda: train(home / "full", "parallel=zero2", "checkpoint.every=1"))
    report["timeouts"] = timeouts()
    report["damage"] = damage_found(ranks, home / "resumed/checkpoints/step-3")
    report["on_main"] = collectives_of(lambda: ranks.on_main(lambda: "a value"))

    # A relative path now names another folder on the unlucky rank, as it would on a node with a disk of its own.
    os.chdir(home / "own-disk" if ranks.rank == UNLUCKY else home)
    report["own disk"] = error_of(lambda: train("unshared", "parallel=zero3"))
    report["bad mount"] = error_of(lambda: Checkpoint(Path("zero3/checkpoints/step-2")).damage(ranks))

    (home / f"rank-{ranks.rank}.json").write_text(json.dumps(report))
    ranks.gather(None)
    leave(0)


def main(home, arguments):
    """Returns the first exit status of a rank that is not 0."""
    together.prepare()
    for module in ("engines.deepspeed.engine", "training.jobs"):
        importlib.import_module(f"alignlib.{module}")
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=be_rank, args=(rank, home, arguments), daemon=True) for rank in range(4)]
    for rank in ranks:
        rank.start()
    while (running := [rank for rank in ranks if rank.exitcode is None]) and not any(rank.exitcode for rank in ranks):
        wait([rank.sentinel for rank in running], timeout=1)
    return next((rank.exitcode for rank in ranks if rank.exitcode), 0)


if __name__ == "__main__":
    leave(main(Path(sys.argv[1]), sys.argv[2:]))
