"""Roles that learn, and the update that moves them together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from alignlib.engines.role import Role


@dataclass(eq=False)
class Learner:
    role: Role
    lr: float
    schedule: Callable[[int], float]
    updates: int = 0  # those applied: a skipped one does not move the schedule

    @property
    def current_lr(self) -> float:
        return self.lr * self.schedule(self.updates)


def step_together(learners: Sequence[Learner], allowed: bool) -> tuple[bool, list[float]]:
    """Updates all or none: none unless `allowed` and every gradient is finite. Returns which, and the norms.

    An engine knows its gradient only in the middle of its step, so the next one steps inside that question.
    """
    if not learners:
        return allowed, []
    first, rest = learners[0], learners[1:]
    outcome: list[tuple[bool, list[float]]] = []

    def ask_the_rest() -> bool:
        outcome.append(step_together(rest, allowed))
        return outcome[0][0]

    norm = first.role.engine.step(first.schedule(first.updates), ask_the_rest)
    applied, norms = outcome[0] if outcome else step_together(rest, allowed=False)
    first.updates += applied
    return applied, [norm if math.isfinite(norm) else math.inf, *norms]
