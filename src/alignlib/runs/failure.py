"""The first cause of a run's failure. When one rank fails the others soon do too, and only the first matters."""

import json
import os
import traceback
from contextlib import suppress

from alignlib.core.errors import RunError, UserError, first_line
from alignlib.runs.folder import RunFolder, now


def explain(error: BaseException, folder: RunFolder, rank: int) -> UserError | RunError:
    if isinstance(error, UserError | RunError):
        return error
    return RunError(
        f"{type(error).__name__} on rank {rank}: {first_line(error)}\nThe traceback is in {folder.log_file(rank)}"
    )


def record(error: BaseException, folder: RunFolder, rank: int) -> bool:
    """Marks the run as failed, unless another rank already has. Returns whether this was the first cause."""
    explained = explain(error, folder, rank)
    claim = folder.path / "logs" / f".failure.{rank}"
    try:
        with folder.log_file(rank).open("a", encoding="utf-8") as log:
            traceback.print_exception(error, file=log)
        claim.write_text(json.dumps({"user": isinstance(explained, UserError), "message": str(explained)}))
        os.link(claim, folder.path / "logs" / "failure.json")  # fails if it exists, and never shows half a file
        folder.note(status="failed", ended=now(), error=str(explained))
    except FileExistsError:
        return False
    finally:
        with suppress(OSError):
            claim.unlink()
    return True


def recorded(folder: RunFolder) -> UserError | RunError | None:
    file = folder.path / "logs" / "failure.json"
    if not file.exists():
        return None
    failure = json.loads(file.read_text())
    return (UserError if failure["user"] else RunError)(failure["message"])
