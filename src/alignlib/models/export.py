"""Writing trained weights as a folder that plain transformers loads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig

from alignlib.models.loading import Blueprint, load_network, stop_tokens


def export(
    blueprint: Blueprint, trained: Iterable[tuple[str, torch.Tensor]], folder: Path, critic_folder: Path
) -> None:
    """Loads the starting model on the CPU and puts the trained weights in it, so the layout leaves no trace."""
    network, _ = load_network(blueprint, torch.float32)
    for name, weight in trained:
        network.get_parameter(name).data = weight
    model = network.model
    if blueprint.generates:
        model.generation_config = _saveable(model.generation_config)
        stops = stop_tokens(blueprint.source, network)
        model.generation_config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    model.save_pretrained(folder)
    blueprint.source.tokenizer.save_pretrained(folder)
    if network.value_head:
        critic_folder.mkdir()
        save_file(network.value_head.state_dict(), critic_folder / "value_head.safetensors")


def _saveable(config: Any) -> Any:
    """transformers loads contradictory generation settings but refuses to save them, which would cost the run."""
    try:
        config.validate(strict=True)
    except ValueError:
        return GenerationConfig(**{key: value for key, value in config.to_dict().items() if key.endswith("_token_id")})
    return config
