"""A checkpoint's safetensors files, called pieces, which the ranks write and read side by side."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from alignlib.core import storage
from alignlib.core.lazy import torch
from alignlib.core.tensor_files import header, host_bytes
from alignlib.distributed.ranks import Ranks

PIECE_BYTES = 2**27  # a piece holds less than this, and then one more tensor

Tensors = Iterable[tuple[str, str, "torch.Tensor"]]  # a weight's name, a slot and the whole tensor
Piece = dict[str, "torch.Tensor"]  # by `SLOT/NAME`


class PieceWriter:
    """Writes this rank's share of a checkpoint into `folder`. Each rank makes one, and gives it every tensor.

    A tensor goes to the rank with the fewest bytes so far, which all ranks work out alike. The ranks fill a piece
    each on their devices and then copy them to their hosts at the same time, since a copy between two gathers would
    hold every other rank up. A thread writes one piece while the next is gathered.
    """

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self.rank = folder, ranks.rank
        self._totals = [0] * ranks.size  # the bytes given to each rank
        self._thread = ThreadPoolExecutor(1)
        self._written: dict[str, Future[str]] = {}  # the hash of each of this rank's files

    def __enter__(self) -> PieceWriter:
        storage.soon(self.folder.is_dir)  # the main rank has only just made it, perhaps on another node
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def write(self, role: str, tensors: Tensors) -> None:
        """Starts to write a role's tensors. It goes on after a write has failed, to join the others' gathers."""
        numbers = count(1)
        for writers, piece in self._rounds(tensors):
            names = {writer: f"{role}-{next(numbers):05}.safetensors" for writer in writers}
            # Waiting for the piece before keeps a slow disk from filling the host's memory.
            if piece and not any(earlier.exception() for earlier in self._written.values()):
                name = names[self.rank]
                self._written[name] = self._thread.submit(_write_hashed, self.folder / name, _serialized(piece))
            piece.clear()

    def finish(self) -> dict[str, str]:
        """Waits until this rank's files are on the disk. Returns the SHA-256 of each, or raises a write's error."""
        return {name: written.result() for name, written in self._written.items()}

    def _rounds(self, tensors: Tensors) -> Iterator[tuple[list[int], Piece]]:
        """Deals the tensors out. For each round of pieces, yields the ranks that have one, and this rank's own."""
        piece: Piece = {}
        held: dict[int, int] = {}  # the bytes in each rank's piece
        for name, slot, tensor in tensors:
            writer = self._least_loaded()
            self._totals[writer] += tensor.nbytes
            held[writer] = held.get(writer, 0) + tensor.nbytes
            if writer == self.rank:
                piece[f"{slot}/{name}"] = tensor
            del tensor  # or it would stay on the device during the next gather
            if held.get(self._least_loaded(), 0) >= PIECE_BYTES:
                yield sorted(held), piece
                piece, held = {}, {}
        yield sorted(held), piece

    def _least_loaded(self) -> int:
        return self._totals.index(min(self._totals))


def _serialized(piece: Piece) -> list[Any]:
    """The buffers of a safetensors file, on the host.

    The library either writes a file that we would have to read again to hash, or copies the piece twice.
    """
    opening, starts = header(piece)
    return [opening, *(host_bytes(piece[key]) for key in starts)]


def _write_hashed(path: Path, buffers: list[Any]) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("wb") as file:
            for buffer in buffers:
                digest.update(buffer)
                file.write(buffer)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        buffers.clear()  # an error's traceback would keep them
    return digest.hexdigest()


def read_piece(path: Path, only: str | None) -> Iterator[tuple[str, str, torch.Tensor]]:
    """A piece's tensors one at a time, as (weight's name, slot, tensor). `only` picks a slot."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        for slot, _, name in (key.partition("/") for key in file.keys()):  # noqa: SIM118
            if only in (None, slot):
                yield name, slot, file.get_tensor(f"{slot}/{name}")


def read_together(
    shares: Sequence[Sequence[Path]], only: str | None, ranks: Ranks
) -> Iterator[tuple[str, str, torch.Tensor]]:
    """All tensors of some pieces, on every rank's device. `shares` has the pieces that each rank reads.

    In a round every rank reads one piece, at the same time, and then each in turn broadcasts its tensors.
    """
    for index in range(max(map(len, shares))):
        mine: Piece = {}
        listings = ranks.on_each(partial(_load, shares[ranks.rank][index : index + 1], only, ranks.device, mine))
        for reader, listing in enumerate(listings):
            for name, slot, shape, dtype in listing:
                if reader == ranks.rank:
                    tensor = mine.pop(f"{slot}/{name}")
                else:
                    tensor = torch.empty(shape, dtype=dtype, device=ranks.device)
                torch.distributed.broadcast(tensor, reader)
                yield name, slot, tensor
                del tensor


def _load(
    paths: Sequence[Path], only: str | None, device: torch.device, into: Piece
) -> list[tuple[str, str, torch.Size, torch.dtype]]:
    """Reads pieces onto a device. Returns what the other ranks must know to receive their tensors."""
    listing = []
    for path in paths:
        for name, slot, tensor in read_piece(path, only):
            into[f"{slot}/{name}"] = tensor.to(device, copy=True)  # a mapped file would be read only in our turn
            listing.append((name, slot, tensor.shape, tensor.dtype))
    return listing
