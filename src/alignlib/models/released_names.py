"""The trained weights of the first release's checkpoints and adapters, as today's models name them.

That release loaded Qwen3.5 as its language model alone, trained or adapted a tower that no row ever reached, and left
some models' experts without an adapter.
"""

from collections.abc import Collection, Iterable
from typing import Any

from alignlib.models.classes import tower_weights, towers_of

_DECODER = "language_model."


def renamed(stored: Iterable[str], present: Collection[str]) -> dict[str, str]:
    """Today's name for each of the `stored` ones that the model has, where `present` lists the model's."""
    without_decoder = {name.replace(_DECODER, "", 1): name for name in present if _DECODER in name}
    found = {name: name if name in present else without_decoder.get(name) for name in stored}
    return {name: now for name, now in found.items() if now}


def is_of_tower(name: str, model: Any) -> bool:
    """Whether a weight of `model`, or of an adapter on it, lies outside its language model."""
    return name.startswith(tuple(f"{path}." for path in towers_of(model))) or name in tower_weights(model)


def is_of_expert_adapter(name: str) -> bool:
    return ".experts." in name and ".lora_" in name
