"""A network's outputs for a micro-batch."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor

from alignlib.core.batch import Batch
from alignlib.losses.base import LogitsLoss
from alignlib.models.distillation import View, compare
from alignlib.models.network import Network


class NetworkOutputs:
    """A network's outputs for one micro-batch: the `Outputs` that a loss is given. A `Role` makes it.

    Each output is computed when it is first read, so a loss pays only for what it uses.
    """

    def __init__(self, network: Network, batch: Batch, teacher: Callable[[Batch], View] | None = None) -> None:
        self.network = network
        self.teacher = teacher
        self.batch = batch

    @cached_property
    def hidden(self) -> Tensor:
        """[targets, hidden]: the final states that predict the targets."""
        return self.network.at_targets(self.batch.rows)

    @cached_property
    def view(self) -> View:
        """The final states together with the head, at the batch's temperature."""
        hidden = self.hidden  # first, since ZeRO-3 releases a tied head's weight once the embedding has run
        return View(hidden, self.network.head(self.batch.temperature))

    @cached_property
    def targets(self) -> Tensor:
        """[targets]: the ids of the trained tokens."""
        return self.network.tensor([token for row in self.batch.rows for token in row.targets])

    @cached_property
    def log_probs(self) -> Tensor:
        """[targets]: the log-probability of each target."""
        (hidden, head), split = self.view, self.network.sequence
        if not split:
            return head.log_probs(hidden, self.targets)
        own, count = split.at_least_one(len(hidden))
        return split.joined(head.log_probs(hidden[own], self.targets[own])[:count], len(hidden))

    @cached_property
    def values(self) -> Tensor:
        """[targets]: the value of the state before each target, from a value head or a critic's score head."""
        return (self.network.value_head or self.network.model.score)(self.hidden)[:, 0].float()

    @cached_property
    def scores(self) -> Tensor:
        """[rows]: a reward model's output at each row's last token."""
        return self.network.model.score(self.network.at_ends(self.batch.rows))[:, 0].float()

    def beside_teacher(self, loss: LogitsLoss) -> dict[str, Tensor]:
        """Applies `loss` to this network's logits and the teacher's. `compare` gives the shapes."""
        assert self.teacher, "this run has no teacher"
        return self.beside(self.teacher(self.batch), loss)

    def beside(self, other: View, loss: LogitsLoss) -> dict[str, Tensor]:
        """Applies `loss` to this network's logits and another model's, over the tokens that the other has."""
        own = View(self.view.hidden, self.view.head.narrowed(other.head.width))
        if not (split := self.network.sequence):
            return compare(own, other, self.targets, loss)
        share, count = split.at_least_one(len(self.targets))
        terms = compare(own.at(share), other.at(share), self.targets[share], loss, share.start)
        total = split.total(terms.pop("loss") * min(count, 1))
        joined = {name: split.joined(values[:count], len(self.targets)) for name, values in terms.items()}
        return joined | {"loss": total}
