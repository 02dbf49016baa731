"""Layers that ZeRO-3 must gather at once, since ranks would not call their parts equally often, or at all."""

from typing import Any

import deepspeed
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from alignlib.models.blocks import blocks_of
from alignlib.models.network import Network
from alignlib.models.recurrent import mixers_of


def mark_separate_experts(network: Network) -> None:
    """Before `initialize`: an expert that is a module of its own runs only on a rank whose tokens choose it."""
    for module in network.modules():
        if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
            set_z3_leaf_module(module, True)


def gather_layers_whole(network: Network) -> None:
    """After `initialize`: a mixer runs once for each row, and DoRA and an adapter on experts read their parts' weights.

    DeepSpeed's own leaf modules do not suit these. They lose the gradient of a layer whose input needs none.
    """
    mixers = [mixer for block in blocks_of(network.model) for mixer in mixers_of(block)]
    adapters = [
        each
        for each in network.modules()
        if hasattr(each, "parameter_name") or len(getattr(each, "lora_magnitude_vector", ()))
    ]
    inside: set[nn.Module] = set()
    for layer in (*mixers, *adapters):
        if layer in inside:
            continue
        for part in list(layer.modules())[1:]:
            inside.add(part)
            part._forward_pre_hooks.clear()
            part._forward_hooks.clear()
            for weight in part.parameters(recurse=False):
                deepspeed.zero.register_external_parameter(layer, weight)
    for mixer in mixers:
        mixer.register_forward_pre_hook(_by_position, prepend=True, with_kwargs=True)


def _by_position(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """DeepSpeed releases a layer's weights once its positional inputs have their gradients."""
    return arguments or (options.pop("hidden_states"),), options
