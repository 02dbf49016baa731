"""The routers of a mixture of experts, and what they choose in a pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alignlib.models.forwards import Forward, Stage, wrap_forward

_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # the names that configs have for it


def routers_of(decoder: Any) -> dict[str, tuple[nn.Module, int]]:
    """Each router by its path, with the place of its logits in its output, as the model declares them."""
    declared = (getattr(decoder, "_can_record_outputs", None) or {}).get("router_logits") or []
    found = {}
    for recorder in declared if isinstance(declared, list) else [declared]:
        kind, name = getattr(recorder, "target_class", recorder), getattr(recorder, "layer_name", None) or ""
        for path, module in decoder.named_modules():
            if isinstance(kind, type) and isinstance(module, kind) and name.strip(".") in path:
                found[path] = module, getattr(recorder, "index", 1)
    return found


def expert_weights(model: nn.Module) -> list[str]:
    """The names of the weights that hold one matrix for each expert of a layer."""
    shapes = {name: getattr(weight, "ds_shape", weight.shape) for name, weight in model.named_parameters()}
    return [name for name, shape in shapes.items() if len(shape) == 3 and "expert" in name and "lora_" not in name]


def chosen_experts(config: Any) -> int:
    """How many experts a token goes to."""
    text = config.get_text_config()
    return next((value for name in _CHOSEN if isinstance(value := getattr(text, name, None), int)), 1)


@dataclass
class Routing:
    """What the routers did in the passes of one micro-batch, summed over tokens. Each tensor is [experts].

    A token counts once for each row that it belongs to, so the sums are the same whether or not rows share a prompt.
    """

    balances: bool  # whether the balancing loss will be taken of it
    tokens: Tensor | float = 0.0
    chosen: dict[int, Tensor] = field(default_factory=dict)  # by the router's number: how often each was chosen
    probabilities: list[Tensor] = field(default_factory=list)  # with a gradient, for each call of a router


class Routers:
    """Watches a model's routers. Their outputs are only held during a pass, and are summed by `finish`.

    So no checkpointed block computes anything in its first run that it would not in its second.
    """

    def __init__(self, decoder: Any) -> None:
        routers = list(routers_of(decoder).values())
        self.count, self._top_k = len(routers), chosen_experts(decoder.config)
        self._outputs: list[tuple[int, int, Any]] | None = None
        for number, (router, index) in enumerate(routers):
            wrap_forward(router, Stage.ROWS, partial(partial, _noting, partial(self._hold, number, index)))

    def start(self) -> None:
        self._outputs = []

    def finish(self, routing: Routing, weights: Tensor) -> None:
        """Adds the pass since `start` to `routing`. `weights`, [tokens], says how many rows each token belongs to."""
        outputs, self._outputs = self._outputs or [], None
        for number, index, output in outputs:
            parts = output if isinstance(output, tuple) else (output,)
            logits = parts[index if isinstance(output, tuple) else 0].flatten(0, -2)
            own = [each for each in parts if isinstance(each, Tensor) and not each.is_floating_point()]
            # A router that adds a bias before it chooses says what it chose.
            is_told = own and own[0].dim() > 1 and own[0].shape[:-1].numel() == len(logits)
            chosen = own[0].flatten(0, -2) if is_told else logits.topk(self._top_k).indices
            counts = weights.new_zeros(logits.shape[-1])
            counts.index_add_(0, chosen.flatten(), weights[:, None].expand(chosen.shape).flatten())
            routing.chosen[number] = routing.chosen.get(number, 0) + counts
            if routing.balances:
                routing.probabilities.append(weights @ logits.softmax(-1, dtype=torch.float32))
        routing.tokens = routing.tokens + weights.sum()

    @torch.compiler.disable
    def _hold(self, number: int, index: int, output: Any) -> None:
        if self._outputs is not None:
            self._outputs.append((number, index, output))


def _noting(note: Callable[[Any], None], forward: Forward, *arguments: Any, **options: Any) -> Any:
    output = forward(*arguments, **options)
    note(output)
    return output
