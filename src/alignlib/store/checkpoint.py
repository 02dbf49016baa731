"""The checkpoint format, which knows nothing of layouts. docs/checkpoints.md describes it."""

from __future__ import annotations

import errno
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.lazy import torch
from alignlib.distributed.ranks import Ranks
from alignlib.store.pieces import PieceWriter, Tensors, read_piece, read_together

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
PIECE = re.compile(r"(?P<role>\w+)-\d{5}\.safetensors")
LEFT_OVER = re.compile(r"\.(step|removing)-\d+(-\d+)?")  # by a process that was killed as it saved or pruned


@dataclass(frozen=True)
class Checkpoint:
    """One `step-N` folder: tensors in safetensors files, `state.json`, and a manifest with the hash of each file."""

    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        manifest = json.loads((self.path / "manifest.json").read_bytes())
        storage.check_version(self.path, manifest["format_version"], FORMAT_VERSION)
        return manifest

    @cached_property
    def state(self) -> dict[str, Any]:
        return json.loads((self.path / "state.json").read_bytes())

    @property
    def run_folder(self) -> Path:
        """The folder of its run, unless the checkpoint has been taken out of that."""
        return Path(os.path.abspath(self.path)).parent.parent

    def damage(self, ranks: Ranks | None = None) -> str | None:
        """What is wrong with the checkpoint, if anything. This reads every byte, or each of `ranks` its share."""
        if not ranks or ranks.size == 1:
            return self._manifest_damage() or self._damage_in(list(self.manifest["sha256"]))
        if damage := ranks.on_main(self._manifest_damage):
            return damage
        shares = ranks.on_main(lambda: self._shares(list(self.manifest["sha256"]), ranks.size))
        for rank, damage in enumerate(ranks.on_each(lambda: self._damage_in(shares[ranks.rank]))):
            if not damage:
                continue
            # One node's bad mount is no reason to give up a checkpoint.
            if rank == 0 or ranks.on_main(partial(self._damage_in, shares[rank])):
                return damage
            raise UserError(
                f"{self.path} is sound on rank 0, but not on rank {rank} ({damage}). Check that every node mounts the "
                "same file system there."
            )
        return None

    def _manifest_damage(self) -> str | None:
        try:
            if extra := {"state.json", *self._pieces()} - self.manifest["sha256"].keys():
                return f"manifest.json does not list {min(extra)}"
        except OSError as error:
            return _as_damage(error)
        except (ValueError, KeyError, TypeError, AttributeError):
            return "manifest.json cannot be read"
        return None

    def _damage_in(self, names: list[str]) -> str | None:
        try:
            for name in names:
                if storage.sha256(self.path / name) != self.manifest["sha256"][name]:
                    return f"{name} is not as it was written"
        except OSError as error:
            return _as_damage(error)
        except ValueError:  # a name that no file can have
            return "manifest.json cannot be read"
        return None

    def _shares(self, names: list[str], ranks: int) -> list[list[str]]:
        """The files that each rank reads. The largest come first, so that those read at one time are of like size."""

        def size(name: str) -> int:
            with suppress(OSError, ValueError):  # its reader reports that
                return (self.path / name).stat().st_size
            return 0

        ordered = sorted(names, key=size, reverse=True)
        return [ordered[rank::ranks] for rank in range(ranks)]

    def tensors(
        self, role: str, only: str | None = None, ranks: Ranks | None = None
    ) -> Iterator[tuple[str, str, torch.Tensor]]:
        """A role's tensors one at a time, as (weight's name, slot, tensor). `only` picks a slot.

        Several `ranks` read a share of the files each, and get every tensor on their devices. All must take them all.
        """
        if not ranks or ranks.size == 1:
            for piece in self._pieces(role):
                yield from read_piece(self.path / piece, only)
        else:
            shares = ranks.on_main(lambda: self._shares(self._pieces(role), ranks.size))
            yield from read_together([[self.path / piece for piece in share] for share in shares], only, ranks)

    def weights(
        self, role: str, slot: str = "weight", ranks: Ranks | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """A role's trained weights by name, or another slot's tensors."""
        return ((name, tensor) for name, _, tensor in self.tensors(role, slot, ranks))

    def has_files(self) -> bool:
        """Whether any of a checkpoint's files are here. A folder that was pruned may still hold a user's."""
        return bool(self._pieces()) or any((self.path / name).exists() for name in ("manifest.json", "state.json"))

    def remove(self) -> None:
        """Removes the files that the manifest lists. Any others stay where they are."""
        try:
            own = {*self.manifest["sha256"], "manifest.json"}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            logger.warning(f"{self.path} is not removed, since its manifest.json does not say which files are ours.")
            return
        found = {file.name for file in self.path.iterdir()}
        if found <= own:
            # Renamed first, so that a crash cannot leave half of one under a real name.
            hidden = storage.unused(self.path.with_name(self.path.name.replace("step", ".removing")))
            shutil.rmtree(self.path.rename(hidden))
            return
        # The manifest goes last, so that after a crash the next pruning can finish the work.
        for name in sorted(found & own, key=lambda name: name == "manifest.json"):
            (self.path / name).unlink()
        logger.info(f"The checkpoint in {self.path} is removed. {min(found - own)} is not alignlib's, and stays.")

    def _pieces(self, role: str | None = None) -> list[str]:
        found = (PIECE.fullmatch(file.name) for file in self.path.glob("*.safetensors"))
        return sorted(match[0] for match in found if match and role in (None, match["role"]))


@dataclass(frozen=True)
class Checkpoints:
    """The `checkpoints` folder of a run."""

    path: Path

    def by_step(self) -> dict[int, Checkpoint]:
        """Every checkpoint by its step, the newest first."""
        return {step: checkpoint for step, checkpoint in self._named().items() if checkpoint.has_files()}

    def _named(self) -> dict[int, Checkpoint]:
        named = [inner for inner in self.path.glob("step-*") if re.fullmatch(r"step-(0|[1-9][0-9]*)", inner.name)]
        found = {int(inner.name.removeprefix("step-")): Checkpoint(inner) for inner in named}
        return dict(sorted(found.items(), reverse=True))

    def _left_over(self) -> list[Path]:
        return [inner for inner in self.path.glob(".*") if LEFT_OVER.fullmatch(inner.name) and inner.is_dir()]

    def newest_state(self) -> dict[str, Any] | None:
        """The newest state.json that is as it was written. No tensor is read."""
        for checkpoint in self.by_step().values():
            with suppress(OSError, ValueError, KeyError, TypeError):
                if storage.sha256(checkpoint.path / "state.json") == checkpoint.manifest["sha256"]["state.json"]:
                    return checkpoint.state
        return None

    def _candidates(self) -> list[Checkpoint]:
        for unfinished in self._left_over():
            if unfinished.name.startswith(".step"):
                logger.warning(f"The save of {unfinished.name[1:]} was cut short, and is not used.")
        return list(self.by_step().values())

    def newest_sound(self, ranks: Ranks | None = None) -> Checkpoint | None:
        """The newest checkpoint that is not damaged, or None if there is none at all. Any `ranks` share the reading."""
        found = ranks.on_main(self._candidates) if ranks else self._candidates()
        for checkpoint in found:
            if not (damage := checkpoint.damage(ranks)):
                return checkpoint
            logger.warning(f"{checkpoint.path} is damaged ({damage}), and is not used.")
        if found:
            raise UserError(
                f"Every checkpoint in {self.path} is damaged. Restore one, or move them away to start again."
            )
        return None

    def forget_after(self, step: int) -> None:
        """Makes room for the steps that will be run again. Damaged checkpoints are kept under another name."""
        for unfinished in self._left_over():
            shutil.rmtree(unfinished)
        for later, checkpoint in self._named().items():
            if later > step:
                checkpoint.path.rename(storage.unused(self.path / f"damaged-step-{later}"))

    def write(
        self,
        step: int,
        state: Mapping[str, Any],
        tensors: Mapping[str, Tensors],
        ranks: Ranks | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Saves a checkpoint atomically. `tensors` has those of each trained role, best with the largest first.

        Each of `ranks` gives all the tensors, and writes a share. Only the main rank's `state` and other `files` are
        read. If a write fails, nothing is left and every rank raises that error.
        """
        ranks = ranks or Ranks(torch.device("cpu"))
        with ExitStack() as atomic:
            unfinished = ranks.on_main(lambda: atomic.enter_context(storage.atomic_folder(self.path / f"step-{step}")))
            with PieceWriter(unfinished, ranks) as writer:
                for role, named in tensors.items():
                    writer.write(role, named)
            try:
                shares = ranks.on_each(writer.finish)
            except OSError:
                # Before any rank leaves, since a launcher then kills the rest.
                ranks.on_main(lambda: shutil.rmtree(unfinished, ignore_errors=True))
                raise

            def publish() -> None:
                with atomic.pop_all():
                    hashes = {name: sha256 for share in shares for name, sha256 in share.items()}
                    _complete(unfinished, {**(files or {}), "state.json": json.dumps(state, indent=1).encode()}, hashes)

            ranks.on_main(publish)

    def prune(self, keep: int, best: int | None) -> None:
        """Removes all but the newest `keep` checkpoints and that of the step `best`."""
        for step, checkpoint in list(self.by_step().items())[keep:]:
            if step != best and not checkpoint.path.is_symlink():  # a user has moved it elsewhere, to keep it
                checkpoint.remove()


def _complete(folder: Path, files: Mapping[str, bytes], hashes: dict[str, str]) -> None:
    """Writes the other files and the manifest of a checkpoint whose pieces have these hashes."""
    hashes = dict(sorted(hashes.items()))
    for name, content in files.items():
        (folder / name).write_bytes(content)
        hashes[name] = hashlib.sha256(content).hexdigest()
    (folder / "manifest.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "sha256": hashes}, indent=1))


def _as_damage(error: OSError) -> str:
    """Describes an error of reading, or raises it if it says nothing about the checkpoint."""
    if isinstance(error, FileNotFoundError):
        return f"{Path(error.filename).name} is missing"
    if error.errno != errno.EIO:  # a lack of permission, say, is no reason to go back
        raise error
    return "the disk cannot read it"
