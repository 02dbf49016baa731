"""A mixture of experts' balancing loss and load, over the whole of an update however that is divided.

The loss is transformers': experts * sum over experts of (share of tokens sent there) * (mean probability of it), with
all routers pooled. The first factor has no gradient. So once it is known for the whole batch, the loss is a sum over
tokens, which micro-batches add up like any other.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from alignlib.core.batch import Batch
from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Terms
from alignlib.engines.settings import LOAD_NAMES
from alignlib.losses.base import Loss
from alignlib.models.outputs import NetworkOutputs

CHOSEN, PROBABILITIES, ROUTED = slice(-2), -2, -1  # in the sums of `Routers`


@dataclass
class Balancing:
    """The routing of one backward pass over a batch. `Role.backward` makes it."""

    coefficient: float
    whole: Tensor | None = None  # the sums of the whole batch, unless it is one micro-batch
    passes: list[Tensor] = field(default_factory=list)  # the sums of each micro-batch so far

    def count(self, outputs: NetworkOutputs) -> None:
        """Runs a micro-batch only to see where its tokens go."""
        with outputs.network.routed() as found:
            _ = outputs.hidden
        self.passes.append(found[0])

    def terms(self, loss: Loss, outputs: NetworkOutputs, batch: Batch) -> Terms:
        """The terms of `loss`, with this micro-batch's part of the balancing loss added."""
        with outputs.network.routed() as found:
            terms = loss(outputs, batch)
        own = found[0]
        self.passes.append(own.detach())
        if not self.coefficient:
            return terms
        whole = own.detach() if self.whole is None else self.whole
        value = own.shape[1] * (whole[CHOSEN].sum(0) / whole[ROUTED]) @ (own[PROBABILITIES] / whole[ROUTED])
        return terms | {"loss": terms["loss"] + self.coefficient * value, "router_loss": value}

    def add_up(self, counted: list[bool], shape: tuple[int, int], ranks: Ranks) -> Tensor:
        """All ranks' sums in the passes so far, of which `counted` says which are no copies."""
        passes, self.passes = self.passes, []
        total = torch.zeros(shape, dtype=torch.float64, device=ranks.device)
        for sums, counts in zip(passes, counted, strict=True):
            total += sums if counts else 0
        if ranks.size > 1:
            torch.distributed.all_reduce(total)
        return total.float()


def load_of(sums: Tensor) -> dict[str, float]:
    """The busiest expert's load, where 1 is even, and the idle share."""
    chosen = sums[CHOSEN]
    loads = chosen / chosen.mean(1, keepdim=True).clamp(min=1e-9)
    return dict(zip(LOAD_NAMES, (loads.amax(1).mean().item(), (chosen == 0).float().mean().item()), strict=True))
