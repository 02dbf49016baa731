"""Merging a trained LoRA adapter into a model's weights, one layer at a time."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors import safe_open
from torch import Tensor, nn

from alignlib.models.lora import add_adapter
from alignlib.models.settings import ADAPTER_FILE
from alignlib.models.starting_model import StartingModel

# What peft's wrappers put into the name of a weight that they hold.
WRAPPING = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.default)(?=\.)")


class LayerMerger:
    """peft's own model with the trained adapter in it, and the frozen weights left on disk.

    Each layer is filled in and merged by peft's code, so what peft knows holds here too: Conv1D's transposed weights,
    embeddings, experts, DoRA, and the scale of each layer.
    """

    def __init__(self, start: StartingModel) -> None:
        spec = start.spec
        self._start = start
        self.model = start.skeleton(torch.float32)
        with warnings.catch_warnings():
            # A saved adapter's values are not loaded, and need not be: the trained ones take their place.
            warnings.filterwarnings("ignore", message=".*to a meta parameter")
            self.adapter = add_adapter(self.model, spec.source, spec.generates, spec.seed, nullcontext)
        self._layers = dict(_wrapped_layers(self.model))
        self._replaced = self._replaced_weights()

    def changes(self, name: str) -> bool:
        """Whether the merge gives a new value to the weight of this name in the plain model."""
        return any(name.startswith(f"{path}.") for path in self._layers)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that differ from the starting model's, in fp32 and by their names in the plain model."""
        for path, layer in self._layers.items():
            yield from self._merged(path, layer).state_dict(prefix=f"{path}.").items()
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if not self.changes(name) and (not weight.is_meta or name in self._replaced):
                yield name, self._frozen(name) if weight.is_meta else weight.data  # peft can train biases too

    def _merged(self, path: str, layer: nn.Module) -> nn.Module:
        values: dict[int, Any] = {}  # deepcopy puts these in the place of the tensors with these ids
        for name, tensor in (*layer.named_parameters(path), *layer.named_buffers(path)):
            plain = WRAPPING.sub("", name)
            if tensor.is_meta and plain in self._start and ".original_module." not in name:
                frozen = self._frozen(plain)
                values[id(tensor)] = nn.Parameter(frozen, False) if isinstance(tensor, nn.Parameter) else frozen
            else:
                values[id(tensor)] = tensor
        filled: Any = copy.deepcopy(layer, values)
        if hasattr(filled, "unload_and_optionally_merge_module"):
            return filled.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        filled.merge()
        return filled.get_base_layer()

    def _frozen(self, name: str) -> Tensor:
        if name not in self._replaced:
            return self._start.read(name)
        with self._saved_adapter() as file:
            return file.get_tensor(self._replaced[name]).to(torch.float32, copy=True)

    def _replaced_weights(self) -> Mapping[str, str]:
        """The frozen weights that a saved adapter brings, such as embeddings, each with its name in that file."""
        if not self._start.spec.source.settings.adapter:
            return {}
        parameters = self.adapter.named_parameters(remove_duplicate=False)
        frozen = {name for name, weight in parameters if not weight.requires_grad}
        with self._saved_adapter() as file:
            keys = [key for key in file.keys() if key in frozen]  # noqa: SIM118
        plain = {key: WRAPPING.sub("", key).removeprefix("base_model.model.") for key in keys}
        return {alias: key for key, name in plain.items() for alias in self._start.aliases[name]}

    def _saved_adapter(self) -> Any:
        return safe_open(Path(str(self._start.spec.source.settings.adapter), ADAPTER_FILE), "pt")


def _wrapped_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost of peft's wrappers, by path."""
    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield prefix + name, child
        else:
            yield from _wrapped_layers(child, f"{prefix}{name}.")
