"""The first cause of a run's failure. When one rank fails the others soon do too, and only the first matters."""

import json
import os
import re
import traceback
from contextlib import suppress

from alignlib.core.errors import RunError, UserError, first_line
from alignlib.core.secrets import redacted
from alignlib.distributed.ranks import DiskError
from alignlib.store.folder import RunFolder

# These two are recognised by their text, since torch, safetensors and C++ each raise them as different types.
DISK_FULL = re.compile("No space left on device|Disk quota exceeded|File too large")
OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc|MemoryError", re.I)

LESS_MEMORY = (
    "Lower train.micro_batch_tokens, which changes nothing that is learnt. Next, try a lower sampling.cache_tokens, "
    "model.gradient_checkpointing=true, parallel=zero3, parallel=zero3-offload, and model.lora.rank=16."
)


def explain(error: BaseException, folder: RunFolder, rank: int) -> UserError | RunError:
    """Turns any exception into an error whose message says what happened, and what to try or where to look."""
    if isinstance(error, UserError | RunError):
        return error
    origin = error.rank if isinstance(error, DiskError) else rank
    summary = f"{type(error).__name__} on rank {origin}: {first_line(error)}"
    if DISK_FULL.search(summary):
        return RunError(f"The disk is full ({first_line(error)}). Free some space, or lower checkpoint.keep.")
    if OUT_OF_MEMORY.search(summary):
        return RunError(f"Rank {rank} ran out of memory. {LESS_MEMORY}")
    return RunError(f"{summary}\nThe traceback is in {folder.log_file(rank)}")


def record(error: BaseException, folder: RunFolder, rank: int) -> UserError | RunError | None:
    """Logs a rank's failure. If it is the run's first, marks the run as failed and returns the error to show.

    Returns None if another rank has already recorded a cause.
    """
    explained = explain(error, folder, rank)
    kind = UserError if isinstance(explained, UserError) else RunError
    explained = kind(redacted(str(explained)) + folder.way_back())
    claim = folder.failure_file.with_name(f".failure.{rank}")
    with suppress(OSError):
        folder.reserve_file.unlink()  # on a full disk, this makes room for the report
    with suppress(OSError), folder.log_file(rank).open("a", encoding="utf-8") as log:
        traceback.print_exception(error, file=log)
    try:
        claim.write_text(json.dumps({"user": isinstance(explained, UserError), "message": str(explained)}))
        os.link(claim, folder.failure_file)  # only the first rank succeeds, and no reader sees half a file
    except FileExistsError:
        return None
    except OSError:
        pass  # the error is still shown
    finally:
        with suppress(OSError):
            claim.unlink()
    folder.end("failed", error=str(explained))
    return explained


def recorded(folder: RunFolder) -> UserError | RunError | None:
    """The first cause that a rank has recorded, if any has."""
    if not folder.failure_file.exists():
        return None
    failure = json.loads(folder.failure_file.read_text())
    return (UserError if failure["user"] else RunError)(failure["message"])
