"""The routers of a mixture of experts, and what they choose in a pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alignlib.models.forwards import Forward, Stage, through, wrap_forward

_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # the names that configs have for it


def routers_of(decoder: Any) -> dict[str, tuple[nn.Module, int]]:
    """Each router by its path, with the place of its logits in its output, as the model declares them."""
    declared = (getattr(decoder, "_can_record_outputs", None) or {}).get("router_logits") or []
    found: dict[str, tuple[nn.Module, int]] = {}
    for recorder in declared if isinstance(declared, list) else [declared]:
        kind = getattr(recorder, "target_class", recorder)
        name = getattr(recorder, "layer_name", None) or ""
        for path, module in decoder.named_modules():
            if isinstance(kind, type) and issubclass(type(module), kind) and name.strip(".") in path:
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


class Routers:
    """Watches a model's routers, and sums what they do in a pass over its tokens.

    The sums are one tensor, [routers + 2, experts], which passes, ranks and stages can add up. It has how often
    each router chose each expert, then all routers' probabilities, with their gradient, and then the tokens routed.
    The outputs are only held during the pass, so no checkpointed block computes more the first time than the second.
    """

    def __init__(self, decoder: Any) -> None:
        routers = list(routers_of(decoder).values())
        self._top_k = chosen_experts(decoder.config)
        self._outputs: list[tuple[int, Tensor, Any]] | None = None
        sizes = (getattr(weight, "ds_shape", weight.shape) for weight in reversed(list(routers[0][0].parameters())))
        self.shape = len(routers) + 2, min(min(size) for size in sizes if len(size) == 2 and min(size) > 1)  # no bias
        for number, (router, index) in enumerate(routers):
            wrap_forward(router, Stage.ROWS, through(_noting, partial(self._hold, number, index)))

    def watch_in_two_parts(self, routers: Sequence[tuple[nn.Module, nn.Module]]) -> None:
        """Watches these in place of the model's own: in each, one module gives the logits, and one the choice."""
        for number, (gate, router) in enumerate(routers):
            logits: list[Tensor] = []
            wrap_forward(gate, Stage.ROWS, through(_noting, logits.append))
            wrap_forward(router, Stage.ROWS, through(_noting, partial(self._hold_both, number, logits)))

    def start(self) -> None:
        self._outputs = []

    def finish(self, weights: Tensor) -> Tensor:
        """The sums of the pass since `start`. `weights`, [tokens], says how many rows each token belongs to.

        So they are the same whether or not rows share their prompt.
        """
        outputs, self._outputs = self._outputs or [], None
        counts, probabilities = weights.new_zeros(self.shape[0] - 2, self.shape[1]), weights.new_zeros(self.shape[1])
        for number, logits, output in outputs:
            own = [each for each in output if isinstance(each, Tensor) and not each.is_floating_point()]
            # A router that adds a bias before it chooses says what it chose.
            is_told = own and own[0].dim() > 1 and own[0].shape[:-1].numel() == len(logits)
            chosen = own[0].flatten(0, -2) if is_told else logits.topk(self._top_k).indices
            counts[number].index_add_(0, chosen.flatten(), weights[:, None].expand(chosen.shape).flatten())
            probabilities = probabilities + weights @ logits.softmax(-1, dtype=torch.float32)
        return torch.cat([counts, probabilities[None], (len(outputs) * weights.sum()).expand(1, self.shape[1])])

    @torch.compiler.disable
    def _hold(self, number: int, index: int, output: Any) -> None:
        if self._outputs is not None:
            parts = output if isinstance(output, tuple) else (output,)
            self._outputs.append((number, parts[index if isinstance(output, tuple) else 0].flatten(0, -2), parts))

    def _hold_both(self, number: int, logits: list[Tensor], output: tuple[Any, ...]) -> None:
        self._hold(number, 0, (logits.pop(), *output))


def _noting(note: Callable[[Any], None], forward: Forward, *arguments: Any, **options: Any) -> Any:
    output = forward(*arguments, **options)
    note(output)
    return output
