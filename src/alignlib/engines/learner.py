"""Roles that learn, and the update that moves them together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from alignlib.core.batch import Batch, Row
from alignlib.core.errors import RunError
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.role import Role
from alignlib.engines.stepping import EMA, set_update_count, slots
from alignlib.losses.base import Loss, Outputs


@dataclass
class LossScale:
    """Dynamic loss scaling. fp16 loses small gradients, so the loss is scaled up as far as overflows allow."""

    value: float = 2.0**16
    steady: int = 0  # updates since it last changed
    overflows: int = 0  # in a row

    GROWTH_INTERVAL = 1000
    MOST_OVERFLOWS = 20  # by then the scale is below 1, so the gradient itself is at fault

    def adjust(self, overflowed: bool) -> None:
        self.overflows = self.overflows + 1 if overflowed else 0
        self.steady = 0 if overflowed else self.steady + 1
        if self.overflows >= self.MOST_OVERFLOWS:
            raise RunError(
                f"{self.overflows} updates in a row overflowed in fp16. Use parallel.precision=bf16 or fp32."
            )
        if overflowed:
            self.value /= 2
        elif self.steady == self.GROWTH_INTERVAL:
            self.value, self.steady = self.value * 2, 0


@dataclass(eq=False)
class Learner:
    """A role that is trained, with its schedule, gradient clipping and loss scale. `Models` makes one for each."""

    role: Role
    settings: OptimizerSettings
    total_updates: int
    updates: int = 0  # those applied: a skipped one does not move the schedule

    def __post_init__(self) -> None:
        self.engine = self.role.engine
        self.schedule = self.settings.shares(self.total_updates)
        self._slots = {rank: slots(self.settings, rank) for rank in set(map(len, self.engine.shapes.values()))}
        self.decays = True  # whether the next update applies weight decay
        self.loss_scale = LossScale() if self.engine.placement.precision == "fp16" else None

    @property
    def lr(self) -> float:
        """The next update's learning rate for the first parameter group, which under LoRA is the adapter."""
        return self.engine.optimizer.param_groups[0]["peak_lr"] * self.schedule(self.updates)

    @property
    def slots(self) -> list[str]:
        """The names of the optimizer's tensors for each weight."""
        return sorted({slot for own in self._slots.values() for slot in own})

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def backward(self, batch: Batch, loss: Loss) -> dict[str, float]:
        return self.role.backward(batch, loss, self._scale, self.updates)

    def step(self, allow: Callable[[], bool]) -> float:
        """Clips and updates if the gradient is finite and then `allow()`. Returns its norm before clipping."""
        norm = math.inf

        def decide(scaled_norm: float) -> float | None:
            nonlocal norm
            norm = scaled_norm / self._scale
            if not allow():
                return None
            self.updates += 1
            return min(1.0, (self.settings.clip_norm or math.inf) / (norm + 1e-6)) / self._scale

        for group in self.engine.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.schedule(self.updates)
            group["weight_decay"] = group["full_decay"] if self.decays else 0.0
        self.engine.step(decide)
        return norm

    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """A checkpoint's tensors on the device, as (name, slot, whole tensor). Every rank must take them all.

        The largest come first, so that the small ones can even out the ranks' shares.
        """
        for name, shape in sorted(self.engine.shapes.items(), key=lambda item: -math.prod(item[1])):
            state = self._slots[len(shape)] if self.updates else []  # before an update it may not exist
            for slot in ["weight", *state]:
                yield name, slot, self.engine.gather(name, slot)

    def weights(self, averaged: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The trained weights by name, or their moving average. Every rank must take them all.

        The main rank, which exports them, gets copies on the CPU. On the others they stay on the device.
        """
        slot = EMA if averaged and self.updates else "weight"
        take = self.engine.read if self.engine.mesh.rank == 0 else self.engine.gather
        return ((name, take(name, slot)) for name in self.engine.shapes)

    def restore(self, tensors: Iterator[tuple[str, str, Tensor]], updates: int) -> None:
        """Takes back what `tensors` gave, under any layout."""
        self._idle_step()  # creates the optimizer's state
        for name, slot, whole in tensors:
            self.engine.write(name, slot, whole)
        self.updates = updates
        set_update_count(self.engine.optimizer, updates)
        self._idle_step()  # carries the masters into the weights, wherever those live

    def _idle_step(self) -> None:
        """A whole step on a zero gradient, which moves nothing."""
        spec = self.role.spec

        def nothing(outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
            read = [outputs.log_probs] if spec.generates else []
            read += [outputs.values] if spec.task != "lm" else []
            return {"loss": batch.token_mean(sum(read[1:], read[0])) * 0}

        self.role.backward(Batch([Row([0], [0])]), nothing, scale=0.0)
        self.engine.step(lambda _: None)


def step_together(learners: Sequence[Learner], allowed: bool) -> tuple[bool, list[float]]:
    """Updates every learner, or none unless `allowed` and all gradients are finite. Returns which, and their norms.

    An engine knows its gradient's norm only in the middle of its step, where it calls back to ask whether to update.
    So the calls nest: the first learner's callback steps the second, and returns whether that one updated.
    """
    if not learners:
        return allowed, []
    outcome: list[tuple[bool, list[float]]] = []

    def ask_the_rest() -> bool:
        outcome.append(step_together(learners[1:], allowed))
        return outcome[0][0]

    norm = learners[0].step(ask_the_rest)
    applied, norms = outcome[0] if outcome else step_together(learners[1:], allowed=False)
    return applied, [norm, *norms]
