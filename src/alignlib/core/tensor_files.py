"""The header of a safetensors file, for writers that cannot give the library all of its tensors at once."""

from __future__ import annotations

import json
from collections.abc import Mapping

from alignlib.core.lazy import torch

# The format's name of each type, in the order that the library writes them. That order keeps each tensor aligned.
TYPE_NAMES = {
    "torch.int64": "I64",
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.int32": "I32",
    "torch.bfloat16": "BF16",
    "torch.float16": "F16",
    "torch.int16": "I16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.int8": "I8",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
}


def header(
    layout: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """The bytes before the tensors, and where each tensor starts, in order. Only shapes and types are read."""
    types = list(TYPE_NAMES)
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    starts, end = {}, 0
    for name in sorted(layout, key=lambda name: (types.index(str(layout[name].dtype)), name)):
        tensor = layout[name]
        starts[name], end = end, end + tensor.nbytes
        offsets = [starts[name], end]
        entries[name] = {"dtype": TYPE_NAMES[str(tensor.dtype)], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    opening = len(text).to_bytes(8, "little") + text
    return opening, {name: len(opening) + start for name, start in starts.items()}


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes as the file holds them. One that is on the host already, and contiguous, is not copied."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
