"""Reading a model's weights from its files one at a time, under the names that transformers gives them in memory.

The two sets of names can differ. In loading, transformers adds or drops the base model's prefix, renames weights, and
converts some: the experts of a layer are separate tensors on disk, and one tensor in memory. Its own rules are used
here, so a model type needs no code of ours.
"""

import copy
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping

from alignlib.models.source import ModelSource

MAPPED_BYTES = 2**27  # a .bin file is mapped afresh after this much was read, since pages that were read stay resident


class WeightFiles:
    """The safetensors or .bin files of a model, by the names on disk."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.layout: dict[str, Tensor] = {}  # on the meta device
        self._paths: dict[str, str] = {}
        for path in paths:
            found = modeling_utils.load_state_dict(path, map_location="meta", weights_only=True)
            self.layout |= found
            self._paths |= dict.fromkeys(found, path)
        self._open_path: str | None = None  # the .bin file that was read last
        self._open_tensors: dict[str, Tensor] = {}
        self._bytes_read = 0

    @classmethod
    def of(cls, source: ModelSource) -> "WeightFiles":
        """The files that `from_pretrained` would load. Those of a hub model are downloaded if need be."""
        with source.explaining_failure("weights"):
            paths, _ = modeling_utils._get_resolved_checkpoint_files(
                str(source.weights_folder),
                variant=None,
                gguf_file=None,
                use_safetensors=None,
                user_agent=None,
                is_remote_code=False,
                transformers_explicit_filename=getattr(source.config, "transformers_weights", None),
            )
            return cls(paths)

    def read(self, name: str) -> Tensor:
        """A copy of a tensor, in fp32 if it holds floats."""
        path = self._paths[name]
        if path.endswith(".safetensors"):
            with safe_open(path, "pt") as file:  # for each tensor, since pages that were read stay until it is closed
                tensor = file.get_tensor(name)
        else:
            tensor = self._from_bin(path, name)
        return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

    def _from_bin(self, path: str, name: str) -> Tensor:
        # The format of torch before 1.6 is not a zip file. It cannot be mapped, so such a file is held whole.
        if path != self._open_path or (self._bytes_read > MAPPED_BYTES and zipfile.is_zipfile(path)):
            self._open_tensors = {}  # freed before the next is loaded
            self._open_tensors = modeling_utils.load_state_dict(path, weights_only=True)
            self._open_path, self._bytes_read = path, 0
        self._bytes_read += self._open_tensors[name].nbytes
        return self._open_tensors[name]


@dataclass
class _Conversion:
    """Tensors on disk that together become one or more weights."""

    name: str  # of the first such weight
    converter: Any = None  # transformers' `WeightConverter`, or None for one tensor that is at most renamed
    parts: list[tuple[str, str | None]] = field(default_factory=list)  # a name on disk, and the pattern that it matched


class StoredWeights:
    """The weights that `from_pretrained` would put into `model`, which is on the meta device and stays there."""

    def __init__(self, model: Any, files: WeightFiles) -> None:
        self._model, self._files = model, files
        self.shapes: dict[str, torch.Size] = {}
        self._conversions: dict[str, _Conversion] = {}
        self._companions: dict[str, list[str]] = {}
        rules = get_model_conversion_mapping(model)
        for conversion in _conversions(model, list(files.layout), rules):
            made = self._convert(conversion, files.layout.__getitem__)
            self.shapes |= {name: tensor.shape for name, tensor in made.items()}
            self._conversions |= dict.fromkeys(made, conversion)
            self._companions |= {name: list(made) for name in made}
        for rule in rules:
            if type(rule).__name__ == "GroupWeightRename":  # it renames some weights only in the company of others
                pattern = re.compile("|".join(rule.source_patterns))
                group = [name for name, each in self._conversions.items() if pattern.search(each.parts[0][0])]
                self._companions |= dict.fromkeys(group, group)
        model._weight_conversions = [rule for rule in rules if rule.was_used()]  # as loading notes them, for saving

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str) -> Tensor:
        """A weight in fp32, which the caller may change."""
        return self._convert(self._conversions[name], self._files.read)[name]

    def companions(self, name: str) -> list[str]:
        """The weights that `as_on_disk` needs together, such as q, k and v where one tensor holds all three."""
        return self._companions.get(name, [name])

    def as_on_disk(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Weights in the names and shapes that `save_pretrained` gives them, which undoes the conversions."""
        return core_model_loading.revert_weight_conversion(self._model, weights)

    def _convert(self, conversion: _Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if not conversion.converter:
            return {conversion.name: read(conversion.parts[0][0])}
        converter = copy.deepcopy(conversion.converter)  # it collects the tensors in itself
        for key, pattern in conversion.parts:
            converter.add_tensor(conversion.name, key, pattern, partial(read, key))
        made = converter.convert(conversion.name, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def _conversions(model: Any, keys: list[str], rules: list[Any]) -> list[_Conversion]:
    """Groups the names on disk by the weight that they make. Those that the model has no place for are left out."""
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    places, prefix = model.state_dict(), model.base_model_prefix
    found: dict[str, _Conversion] = {}
    for key in sorted(keys, key=core_model_loading.dot_natural_key):  # expert 10 comes after expert 9
        name, pattern = core_model_loading.rename_source_key(key, renamings, converters, prefix, places)
        if name not in places and key in places:
            name, pattern = key, None
        if name in places:
            found.setdefault(name, _Conversion(name, by_pattern.get(pattern))).parts.append((key, pattern))
    return list(found.values())
