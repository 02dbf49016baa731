"""The checkpoint format, which knows nothing of layouts. docs/checkpoints.md describes it."""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.lazy import torch

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
PIECE_BYTES = 2**27  # no more than this, or one larger tensor, is in memory at a time
PIECE = re.compile(r"(?P<role>\w+)-\d{5}\.safetensors")
LEFT_OVER = re.compile(r"\.(step|removing)-\d+(-\d+)?")  # by a process that was killed as it saved or pruned

Tensors = Iterable[tuple[str, str, "torch.Tensor"]]  # a weight's name, a slot and the whole tensor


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

    def damage(self) -> str | None:
        """What is wrong with the checkpoint, if anything. This reads every byte."""
        try:
            hashes = dict(self.manifest["sha256"])
            for name in {"state.json", *hashes}:
                if storage.sha256(self.path / name) != hashes[name]:
                    return f"{name} is not as it was written"
            if extra := set(self._pieces()) - hashes.keys():
                return f"manifest.json does not list {min(extra)}"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            if error.errno != errno.EIO:  # a lack of permission, say, is no reason to go back
                raise
            return "the disk cannot read it"
        except (ValueError, KeyError, TypeError):
            return "manifest.json cannot be read"
        return None

    def tensors(self, role: str, only: str | None = None) -> Iterator[tuple[str, str, torch.Tensor]]:
        """A role's tensors one at a time, as (weight's name, slot, tensor). `only` picks a slot."""
        from safetensors import safe_open

        for piece in self._pieces(role):
            with safe_open(self.path / piece, "pt") as file:
                for slot, _, name in (key.partition("/") for key in file.keys()):  # noqa: SIM118
                    if only in (None, slot):
                        yield name, slot, file.get_tensor(f"{slot}/{name}")

    def weights(self, role: str, slot: str = "weight") -> Iterator[tuple[str, torch.Tensor]]:
        """A role's trained weights by name, or another slot's tensors."""
        return ((name, tensor) for name, _, tensor in self.tensors(role, only=slot))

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

    def newest_sound(self) -> Checkpoint | None:
        """The newest checkpoint that is not damaged, or None if there is none at all."""
        for unfinished in self._left_over():
            if unfinished.name.startswith(".step"):
                logger.warning(f"The save of {unfinished.name[1:]} was cut short, and is not used.")
        found = self.by_step()
        for checkpoint in found.values():
            if not (damage := checkpoint.damage()):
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

    def write(self, step: int, state: Mapping[str, Any], tensors: Mapping[str, Tensors]) -> None:
        """Saves a checkpoint atomically. `tensors` has those of each trained role."""
        from safetensors.torch import save_file

        with storage.atomic_folder(self.path / f"step-{step}") as unfinished:
            for role, named in tensors.items():
                for number, piece in enumerate(_pieces(named), 1):
                    save_file(piece, unfinished / f"{role}-{number:05}.safetensors")
            (unfinished / "state.json").write_text(json.dumps(state, indent=1))
            hashes = {file.name: storage.sha256(file) for file in sorted(unfinished.iterdir())}
            manifest = {"format_version": FORMAT_VERSION, "sha256": hashes}
            (unfinished / "manifest.json").write_text(json.dumps(manifest, indent=1))

    def prune(self, keep: int, best: int | None) -> None:
        """Removes all but the newest `keep` checkpoints and that of the step `best`."""
        for step, checkpoint in list(self.by_step().items())[keep:]:
            if step != best and not checkpoint.path.is_symlink():  # a user has moved it elsewhere, to keep it
                checkpoint.remove()


def _pieces(tensors: Tensors) -> Iterator[dict[str, torch.Tensor]]:
    piece: dict[str, torch.Tensor] = {}
    size = 0
    for name, slot, tensor in tensors:
        piece[f"{slot}/{name}"] = tensor.contiguous()
        size += tensor.nbytes
        if size >= PIECE_BYTES:
            yield piece
            piece, size = {}, 0
    if piece:
        yield piece
