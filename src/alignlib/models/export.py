"""Writing trained weights as folders that plain transformers and peft load."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from alignlib.core.errors import UserError
from alignlib.models.base_files import copy_base_files
from alignlib.models.loading import ModelSpec, load_network, stop_tokens
from alignlib.models.released_names import is_of_expert_adapter, is_of_tower, renamed
from alignlib.models.rounding import rounded, stays_in_fp32
from alignlib.models.shards import ShardWriter
from alignlib.models.source import ModelSource
from alignlib.models.starting_model import StartingModel, aliases, untie
from alignlib.models.vocabulary import separate_padding, vocabulary_names, with_new_rows

logger = logging.getLogger(__name__)

Named = Iterable[tuple[str, Tensor]]
CPU = torch.device("cpu")
# The values of peft's `init_lora_weights` that leave the frozen weights alone. Others, such as PiSSA, rewrite them.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def prepare_export(spec: ModelSpec, trained: Named, dtype: torch.dtype, shares_tokenizer: bool = False) -> "Export":
    """`trained` gives each trained weight whole and in fp32, with its name in the network. It is read once.

    `shares_tokenizer` spares loading another. It does not suit a reward model, whose export adds a padding token.
    """
    settings = spec.trained
    assert settings
    plain = replace(settings, quantization="none", dropout=0.0, lora=replace(settings.lora, dropout=0.0))
    if shares_tokenizer:
        source = spec.source.for_role(spec.source.key, plain)
    else:
        source = ModelSource(spec.source.key, plain)
        source.adopt(spec.source.tokenizer_changes)
    spec = replace(spec, source=source, keeps_start=False)
    if reason := _why_whole(source):
        logger.warning(f"The export loads the whole model into memory, since {reason}.")
        return WholeExport(spec, trained, dtype)
    return StreamedExport(spec, trained, dtype)


def _why_whole(source: ModelSource) -> str | None:
    if any(getattr(config, "quantization_config", None) for config in (source.config, source.config.get_text_config())):
        return f"{source.path} is stored quantised"
    if (source.folder / "adapter_config.json").exists():
        return f"{source.path} has an adapter of its own"
    if adapter := source.settings.adapter:
        config = json.loads(Path(adapter, "adapter_config.json").read_bytes())
        if config.get("init_lora_weights", True) not in PLAIN_STARTS or config.get("layer_replication"):
            return f"{adapter} changes the frozen weights as it loads"
    return None


class Export(ABC):
    """A trained role, ready to be saved. `prepare_export` makes one, at the end of a run or for `alignlib export`.

    The frozen weights come from the starting model's files, and the trained ones from the fp32 masters. So the saved
    files are the same under every layout, and hold no trace of quantisation or dropout. An adapter is merged in fp32,
    and each weight is then rounded once. Save the adapter, the model and the value head in that order.
    """

    def __init__(self, spec: ModelSpec, trained: Named, dtype: torch.dtype) -> None:
        self.spec, self.dtype = spec, dtype
        self.adapter: Any = None  # peft's wrapper, if the role has an adapter
        self.value_head: dict[str, Tensor] = {}
        self._trained = self._without_value_head(trained)

    def save_adapter(self, folder: Path) -> None:
        """Saves the LoRA adapter, with the tokenizer that it was trained with."""
        if self.spec.task == "reward":
            logger.warning("In plain peft, score with the adapter a row at a time, with config.pad_token_id=None.")
        state = self.adapter.state_dict()
        trained = (name for name, weight in self.adapter.named_parameters() if weight.requires_grad)
        state |= {name: rounded(name, state[name], self.dtype) for name in trained}
        self.adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        self._save_other_files(folder)

    def save_model(self, folder: Path) -> None:
        """Saves the whole model, with any adapter merged, and its tokenizer."""
        model = self.save_weights(folder)
        if self.spec.generates:
            stops = stop_tokens(self.spec.source, model)
            model.generation_config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
            # `save_pretrained` refuses settings that contradict each other, though transformers loads them.
            model.generation_config.to_json_file(folder / "generation_config.json")
        model.config.architectures = [type(model).__name__]
        for config in (model.config, *(getattr(model.config, key) for key in model.config.sub_configs)):
            if config is not None:
                config.dtype = self.dtype
        model.config.save_pretrained(folder)
        self._save_other_files(folder)

    def save_value_head(self, folder: Path) -> None:
        """Saves the policy's value head in a new folder."""
        state = {name: rounded(f"value_head.{name}", weight, self.dtype) for name, weight in self.value_head.items()}
        folder.mkdir()
        save_file(state, folder / "value_head.safetensors")

    @abstractmethod
    def save_weights(self, folder: Path) -> Any:
        """Writes the whole model's weights alone, and returns the plain model for its configs."""

    @abstractmethod
    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """What `save_weights` would write, one tensor at a time and by its name in the files."""

    def _save_other_files(self, folder: Path) -> None:
        self.spec.source.tokenizer.save_pretrained(folder)
        copy_base_files(self.spec.source, folder)

    def _separate_padding(self, model: Any) -> range:
        """Gives a reward model its padding token, and returns the ids that this added."""
        if self.spec.task != "reward":
            return range(0)
        tokenizer, changes = self.spec.source.tokenizer, self.spec.source.tokenizer_changes
        return separate_padding(model, tokenizer, {tokenizer.eos_token, changes.stop_token})

    def _without_value_head(self, trained: Named) -> Iterator[tuple[str, Tensor]]:
        """The trained weights by their names in the model. Those of the value head are kept aside as they pass."""
        for name, weight in trained:
            part, _, inner = name.partition(".")
            if part == "value_head":
                self.value_head[inner] = weight
            else:
                yield inner, weight

    def _fitting(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, each checked against its place in `model`."""
        shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
        lacking = {name: None for name in shapes if is_of_expert_adapter(name)}
        for stored, weight in self._trained:
            name = stored if stored in shapes else renamed([stored], shapes).get(stored, stored)
            if name not in shapes and is_of_tower(name, self.spec.source.skeleton):
                continue
            if shapes.get(name) != weight.shape:
                raise UserError(f"{self.spec.source.path} is not the model that was trained: {name} does not fit it.")
            lacking.pop(name, None)
            yield name, weight
        yield from ((name, torch.zeros(shapes[name])) for name in lacking)


class StreamedExport(Export):
    """An export that holds the adapter and one weight at a time, whatever the size of the model."""

    def __init__(self, spec: ModelSpec, trained: Named, dtype: torch.dtype) -> None:
        super().__init__(spec, trained, dtype)
        self._start = StartingModel(spec)
        self._merger = None
        if spec.trained and spec.trained.uses_lora:
            from alignlib.models.merging import LayerMerger  # peft is slow to import

            self._merger = LayerMerger(self._start)
            self.adapter, model = self._merger.adapter, self._merger.model
            for name, weight in self._fitting(model):
                torch.utils.swap_tensors(model.get_parameter(name), nn.Parameter(weight))  # `.data` cannot leave meta

    def save_weights(self, folder: Path) -> Any:
        model, padding = self._result()
        folder.mkdir(exist_ok=True)
        shards = ShardWriter(folder, self._start.stored.as_on_disk(self._layout(model)))
        for name, tensor in self._tensors(model, padding):
            shards.write(name, tensor)
            del tensor  # before the next is read
        shards.finish()
        return model

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return self._tensors(*self._result())

    def _result(self) -> tuple[Any, range]:
        """The model that is written, on the meta device, and the ids of any padding token that it gains."""
        model = self._start.skeleton(self.dtype)
        if self.spec.generates:
            model.generation_config = self._start.generation_config()
        padding = self._separate_padding(model)
        self._untie_adapted(model)
        return model, padding

    def _tensors(self, model: Any, padding: range) -> Iterator[tuple[str, Tensor]]:
        stored, layout, vocabulary = self._start.stored, self._layout(model), vocabulary_names(model)
        waiting: dict[str, Tensor] = {}
        for name, weight in self._weights(list(layout), aliases(model)):
            if padding and name in vocabulary:
                weight = with_new_rows(weight.clone(), padding)
            waiting[name] = rounded(name, weight, layout[name].dtype)
            del weight  # before the next is read
            if all(each in waiting for each in stored.companions(name)):
                yield from stored.as_on_disk({each: waiting.pop(each) for each in stored.companions(name)}).items()

    def _untie_adapted(self, model: Any) -> None:
        """Unties the tied weights if one is adapted. They then differ, and loading would tie them again."""
        tied = [name for name, names in aliases(model).items() if len(names) > 1]
        if self._merger and any(map(self._merger.changes, tied)):
            model.config.tie_word_embeddings = False
            for name in tied:
                untie(model, name)

    def _layout(self, model: Any) -> dict[str, Tensor]:
        """The tensors that `save_pretrained` would write, on the meta device and by their names in memory."""
        state = model.state_dict()
        for name in model._keys_to_ignore_on_save or ():
            state.pop(name, None)
        return {
            name: tensor.float() if tensor.is_floating_point() and stays_in_fp32(model, name, self.dtype) else tensor
            for name, tensor in remove_tied_weights_from_state_dict(state, model).items()
            if not self._start.is_worked_out(name)
        }

    def _weights(self, names: list[str], tied: dict[str, list[str]]) -> Iterator[tuple[str, Tensor]]:
        """Each of `names` once, in fp32. The trained weights are first, in the order that they arrive."""
        left = dict.fromkeys(names)
        for name, weight in self._merger.weights() if self._merger else self._fitting(self._start.model):
            for alias in tied[name]:
                if alias in left:
                    del left[alias]
                    yield alias, weight
            del weight
        for name in left:
            yield name, self._start.read(name)


class WholeExport(Export):
    """An export that loads the model, for the few whose frozen weights only their library's own loading can make."""

    def __init__(self, spec: ModelSpec, trained: Named, dtype: torch.dtype) -> None:
        super().__init__(spec, trained, dtype)
        network = load_network(spec, torch.float32, CPU)
        self._model, self.adapter = network.model, network.adapter
        for name, weight in self._fitting(self._model):
            self._model.get_parameter(name).data = weight

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        raise UserError(f"The weights of {self.spec.source.path} can only be written whole. Use generator.sync=folder.")

    def save_weights(self, folder: Path) -> Any:
        model = self._model
        if self.adapter:
            _untie_adapted_embeddings(model)
            model = self.adapter.merge_and_unload()
        self._separate_padding(model)
        for name, weight in model.named_parameters():
            # Quantised weights and their scales have other types or classes.
            is_plain = type(weight) is nn.Parameter and weight.dtype == torch.float32
            if is_plain and not stays_in_fp32(model, name, self.dtype):
                weight.data = rounded(name, weight.data, self.dtype)
        model.can_generate = lambda: False  # `save_model` writes the generation config, which this might refuse
        # transformers cannot undo the conversions with which it loads quantised weights.
        model.save_pretrained(folder, save_original_format=not getattr(model, "is_quantized", False))
        return model


def _untie_adapted_embeddings(model: Any) -> None:
    """Unties the embedding and the head if either is adapted. They then differ, and loading would tie them again."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # peft's wrappers have submodules, and plain layers have none.
    if head is not None and any(next(layer.children(), None) for layer in (embedding, head)):
        model.config.tie_word_embeddings = False
        plain_head = getattr(head, "original_module", head)
        plain_head.weight = nn.Parameter(plain_head.weight.clone())
