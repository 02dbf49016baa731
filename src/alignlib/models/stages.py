"""One stage of a pipeline: transformers' own model, of which only some blocks have weights and run.

The model's forward pass runs on every stage, since it also works out positions and masks. The blocks of other stages
pass their input on, this stage's first block is given what the stage before made, and its last one ends the pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alignlib.models.blocks import blocks_of
from alignlib.models.classes import decoder_of, tower_weights
from alignlib.models.forwards import Forward, Stage, through, wrap_forward


class HandOver(Exception):
    """Ends the pass of any stage but the last, with the states for the next."""

    def __init__(self, states: Tensor) -> None:
        self.states = states


@dataclass(eq=False)
class PipelineCut:
    """The part of a model that one stage has."""

    edges: Sequence[int]  # the first block of each stage, and then the number of blocks
    stage: int
    # Returns the states that the stage before made, given a tensor of their shape. The engine sets it.
    receive: Callable[[Tensor], Tensor] = lambda like: like

    @property
    def stages(self) -> int:
        return len(self.edges) - 1

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def holders(self, model: Any) -> dict[nn.Parameter, tuple[int, ...]]:
        """The stages that have each weight. All have the few small ones outside the blocks, such as the last norm."""
        found: dict[nn.Parameter, set[int]] = {}
        parts = [(model.get_input_embeddings(), 0), (model.get_output_embeddings(), self.stages - 1)]
        blocks = blocks_of(decoder_of(model))
        for stage in range(self.stages):
            parts += [(block, stage) for block in blocks[self.edges[stage] : self.edges[stage + 1]]]
        for module, stage in parts:
            if module is not None:
                for weight in module.parameters():
                    found.setdefault(weight, set()).add(stage)
        found |= {model.get_parameter(name): {0} for name in tower_weights(model)}
        return {weight: tuple(sorted(found.get(weight, range(self.stages)))) for weight in model.parameters()}

    def apply(self, model: Any) -> None:
        """Makes the model's forward pass that of this stage."""
        first, end = self.edges[self.stage : self.stage + 2]
        for number, block in enumerate(blocks_of(decoder_of(model))):
            if not first <= number < end:
                wrap_forward(block, Stage.PIPELINE, lambda _: _pass_on)
            else:
                receives = number == first and self.stage > 0
                hands_over = number == end - 1 and not self.is_last
                wrap_forward(block, Stage.PIPELINE, through(self._at_edge, receives, hands_over))
        if self.stage:
            embedding = model.get_input_embeddings()
            zeros = partial(_zeros, embedding.weight.shape[1], embedding.weight.dtype)
            wrap_forward(embedding, Stage.PIPELINE, lambda _: zeros)

    def _at_edge(self, receives: bool, hands_over: bool, forward: Forward, *arguments: Any, **options: Any) -> Any:
        states, *others = arguments or [options.pop("hidden_states")]
        output = forward(self.receive(states) if receives else states, *others, **options)
        if hands_over:
            raise HandOver(output)
        return output


def _pass_on(*arguments: Any, **options: Any) -> Tensor:
    return arguments[0] if arguments else options["hidden_states"]


def _zeros(width: int, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return torch.zeros(*ids.shape, width, dtype=dtype, device=ids.device)


def balanced_edges(blocks: Sequence[float], head: float, stages: int) -> list[int]:
    """The cut whose dearest stage is cheapest, from each block's cost and the head's. Every stage has a block."""
    before = [0.0]
    for cost in blocks:
        before.append(before[-1] + cost)
    before[-1] += head
    # For each number of blocks, the best way to spread them over the stages so far.
    best = {end: (before[end], [0, end]) for end in range(1, len(blocks) + 1)}
    for _ in range(stages - 1):
        best = {
            end: min(
                (max(cost, before[end] - before[at]), [*edges, end]) for at, (cost, edges) in best.items() if at < end
            )
            for end in range(min(best) + 1, len(blocks) + 1)
        }
    return best[len(blocks)][1]
