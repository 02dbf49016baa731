"""Expert parallelism by DeepSpeed's AutoEP, which replaces each layer of experts. This relates the two sets of weights.

Checkpoints and exports keep transformers' names and whole tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
from deepspeed.utils import groups
from torch import Tensor, nn

from alignlib.distributed.groups import concatenated
from alignlib.models.network import Network

# The parts that AutoEP makes of a layer's weights. Those of one weight are joined along the second dimension.
PARTS = {
    "experts.gate_up_proj": ("experts.w1", "experts.w3"),
    "experts.down_proj": ("experts.w2",),
    "gate.weight": ("router.gate.weight",),
}


@dataclass(frozen=True)
class Replaced:
    """What stands in the place of one weight of transformers' model."""

    parts: list[nn.Parameter]
    group: Any = None  # the ranks that divide its first dimension, if any

    def joined(self, value_of: Callable[[nn.Parameter], Tensor]) -> Tensor:
        values = list(map(value_of, self.parts))
        own = torch.cat(values, dim=1) if len(values) > 1 else values[0]
        return own if self.group is None else concatenated(own, self.group)

    def divided(self, whole: Tensor) -> list[tuple[nn.Parameter, Tensor]]:
        own = whole if self.group is None else whole.chunk(self.group.size())[self.group.rank()]
        values = own.chunk(len(self.parts), dim=1) if len(self.parts) > 1 else [own]
        return [(part, value.contiguous()) for part, value in zip(self.parts, values, strict=True)]


def replacements(network: Network, before: dict[str, Tensor], ways: int) -> dict[str, Replaced]:
    """For each weight that the network had `before` AutoEP, by name, what it has now."""
    found, kept = {}, set(network.parameters())
    for name, weight in before.items():
        if weight in kept:
            found[name] = Replaced([weight])  # type: ignore[list-item]
            continue
        ending = next(ending for ending in PARTS if name.endswith(f".{ending}"))
        parts = [network.get_parameter(name.removesuffix(ending) + part) for part in PARTS[ending]]
        group = groups._get_expert_parallel_group(f"ep_size_{ways}") if "experts" in ending else None
        found[name] = Replaced(parts, group)
    return found


def watch_new_routers(network: Network) -> None:
    assert network.routers
    layers = [each for each in network.modules() if isinstance(each, AutoEPMoELayer)]
    network.routers.watch_in_two_parts([(layer.router.gate, layer.router) for layer in layers])
