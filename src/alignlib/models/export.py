"""Writing trained weights as folders that plain transformers and peft load."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import GenerationConfig

from alignlib.models.loading import ModelSpec, load_network, stop_tokens
from alignlib.models.source import ModelSource
from alignlib.models.vocabulary import separate_padding

logger = logging.getLogger(__name__)


class Export:
    """A trained role, ready to be saved. The end of a run makes one, and so does `alignlib export`.

    It loads the starting model afresh, on the CPU and in fp32, and puts the trained weights in. So the saved files are
    the same under every layout, and hold no trace of quantisation or dropout.
    """

    def __init__(self, spec: ModelSpec, trained: Iterable[tuple[str, torch.Tensor]]) -> None:
        """`trained` gives each trained weight whole, with its name in the network."""
        settings = spec.trained
        assert settings
        plain = replace(settings, quantization="none", dropout=0.0, lora=replace(settings.lora, dropout=0.0))
        source = ModelSource(spec.source.key, plain)
        source.adopt(spec.source.tokenizer_changes)
        self.spec = replace(spec, source=source, keeps_start=False)
        self.network = load_network(self.spec, torch.float32, torch.device("cpu"))
        for name, weight in trained:
            self.network.get_parameter(name).data = weight

    def save_adapter(self, folder: Path) -> None:
        """Saves the LoRA adapter, with the tokenizer that it was trained with."""
        if self.spec.task == "reward":
            logger.warning("In plain peft, score with the adapter a row at a time, with config.pad_token_id=None.")
        self.network.adapter.save_pretrained(folder, save_embedding_layers=False)
        self.spec.source.tokenizer.save_pretrained(folder)

    def save_value_head(self, folder: Path) -> None:
        """Saves the policy's value head in a new folder."""
        assert self.network.value_head
        folder.mkdir()
        save_file(self.network.value_head.state_dict(), folder / "value_head.safetensors")

    def save_model(self, folder: Path) -> None:
        """Saves the whole model and its tokenizer. This merges any adapter, so call `save_adapter` first."""
        model = self.network.model
        if self.network.adapter:
            _untie_adapted_embeddings(model)
            model = self.network.adapter.merge_and_unload()
        if self.spec.generates:
            model.generation_config = _saveable(model.generation_config)
            stops = stop_tokens(self.spec.source, self.network)
            model.generation_config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        elif self.spec.task == "reward":
            tokenizer = self.spec.source.tokenizer
            separate_padding(model, tokenizer, {tokenizer.eos_token, self.spec.source.tokenizer_changes.stop_token})
        model.save_pretrained(folder)
        self.spec.source.tokenizer.save_pretrained(folder)


def _untie_adapted_embeddings(model: Any) -> None:
    """Unties the embedding and the head if either is adapted. They then differ, and loading would tie them again."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # peft's wrappers have submodules, and plain layers have none.
    if head is not None and any(next(layer.children(), None) for layer in (embedding, head)):
        model.config.tie_word_embeddings = False
        plain_head = getattr(head, "original_module", head)
        plain_head.weight = nn.Parameter(plain_head.weight.clone())


def _saveable(config: Any) -> Any:
    """The generation config, or only its token ids if its settings contradict each other.

    transformers loads such a config but refuses to save it, which would lose the trained model.
    """
    try:
        config.validate(strict=True)
    except ValueError:
        return GenerationConfig(**{key: value for key, value in config.to_dict().items() if key.endswith("_token_id")})
    return config
