"""Writing a model's safetensors files one tensor at a time, in any order."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from alignlib.core.tensor_files import header, host_bytes

SHARD_BYTES = 5 * 10**9  # a file holds no more than this, or one larger tensor


class ShardWriter:
    """Writes `model.safetensors`, or numbered shards and their index, as `save_pretrained` does.

    The safetensors library needs all of a file's tensors in memory. Here the headers are written first, from the
    shapes alone, and each tensor then goes straight to its place. The bytes are those that the library would write.
    """

    def __init__(self, folder: Path, layout: Mapping[str, Tensor]) -> None:
        """`layout` has a tensor of the right shape and type for each name, such as one on the meta device."""
        self._layout = layout
        self._places: dict[str, tuple[Path, int]] = {}  # the file and the offset of each tensor still to come
        shards = _shards(layout)
        if len(shards) == 1:
            self._begin(folder / "model.safetensors", shards[0])
            return
        for number, names in enumerate(shards, 1):
            self._begin(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", names)
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in layout.values())},
            "weight_map": {name: file.name for name, (file, _) in self._places.items()},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def write(self, name: str, tensor: Tensor) -> None:
        expected = self._layout[name]
        if (tensor.shape, tensor.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"{name} is {tensor.dtype} {tensor.shape}, not {expected.dtype} {expected.shape}.")
        path, offset = self._places.pop(name)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(host_bytes(tensor))

    def finish(self) -> None:
        """Refuses files with a gap, which would load as zeros."""
        if self._places:
            raise ValueError(f"{min(self._places)} was never written.")

    def _begin(self, path: Path, names: list[str]) -> None:
        opening, starts = header({name: self._layout[name] for name in names}, {"format": "pt"})
        path.write_bytes(opening)
        self._places |= {name: (path, start) for name, start in starts.items()}


def _shards(layout: Mapping[str, Tensor]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for name, tensor in layout.items():
        if size and size + tensor.nbytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += tensor.nbytes
    return shards
