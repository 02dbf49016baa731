"""A mixture of experts' balancing loss and load, over the whole of an update however that is divided.

The loss is transformers': experts * sum over experts of (share of tokens sent there) * (mean probability of it), with
all routers pooled. The first factor has no gradient. So once it is known for the whole batch, the loss is a sum over
tokens, which micro-batches add up like any other.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from alignlib.core.batch import Batch
from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Terms
from alignlib.engines.settings import LOAD_NAMES
from alignlib.losses.base import Loss
from alignlib.models.experts import Routing
from alignlib.models.network import NetworkOutputs


@dataclass
class Balancing:
    """The routing of one backward pass over a batch. `Role.backward` makes it."""

    coefficient: float
    whole: Tensor | None = None  # [routers, experts]: the whole batch's choices, if they were counted beforehand
    tokens: Tensor | None = None  # of the whole batch, likewise
    passes: list[Routing] = field(default_factory=list)  # one for each micro-batch so far

    def count(self, outputs: NetworkOutputs) -> None:
        """Runs a micro-batch only to see where its tokens go."""
        with self._watching(outputs):
            _ = outputs.hidden

    def terms(self, loss: Loss, outputs: NetworkOutputs, batch: Batch) -> Terms:
        """The terms of `loss`, with this micro-batch's part of the balancing loss added."""
        with self._watching(outputs) as routing:
            terms = loss(outputs, batch)
        if not (self.coefficient and routing.probabilities):
            return terms
        chosen = sum(routing.chosen.values()) if self.whole is None else self.whole.sum(0)
        routed = len(routing.probabilities) * (routing.tokens if self.tokens is None else self.tokens)
        probabilities, routing.probabilities = torch.stack(routing.probabilities).sum(0), []
        value = len(probabilities) * (chosen / routed) @ (probabilities / routed)
        return terms | {"loss": terms["loss"] + self.coefficient * value, "router_loss": value}

    def add_up(self, counted: list[bool], ranks: Ranks) -> tuple[Tensor, Tensor]:
        """All ranks' choices and tokens in the passes so far, of which `counted` says which are no copies."""
        passes, self.passes = self.passes, []
        chosen = [torch.stack(list(each.chosen.values())) for each in passes]
        rows = [
            torch.cat([own.flatten(), torch.as_tensor(each.tokens)[None]])
            for own, each in zip(chosen, passes, strict=True)
        ]
        totals = torch.stack([row.double() * counts for row, counts in zip(rows, counted, strict=True)]).sum(0)
        if ranks.size > 1:
            torch.distributed.all_reduce(totals)
        return totals[:-1].view_as(chosen[0]).float(), totals[-1].float()

    def _watching(self, outputs: NetworkOutputs) -> AbstractContextManager[Routing]:
        self.passes.append(Routing(balances=bool(self.coefficient)))
        return outputs.network.routed(self.passes[-1])


def load_of(chosen: Tensor) -> dict[str, float]:
    """From each router's choices, [routers, experts]: the busiest expert's load, where 1 is even, and the idle share."""
    loads = chosen / chosen.mean(1, keepdim=True).clamp(min=1e-9)
    return dict(zip(LOAD_NAMES, (loads.amax(1).mean().item(), (chosen == 0).float().mean().item()), strict=True))
