"""The state of a run's components, such as PPO's KL factor or a replay buffer's rows, as plain values."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from alignlib.config.config import Components
from alignlib.config.sections import COMPONENTS
from alignlib.rewards.mix import Mix
from alignlib.training.plan import RunPlan


def components_by_key(components: Components) -> Iterator[tuple[str, Any]]:
    """Each component with its config key. The parts of a mixed reward are components too."""
    for section in COMPONENTS:
        component = getattr(components, section)
        if component is not None:
            yield section, component
        if isinstance(component, Mix):
            yield from ((f"{section}.parts.{label}", part) for label, part in component.rewards.items())


def capture(plan: RunPlan) -> dict[str, Any]:
    """Every `state_dict`, by config key."""
    return {key: holder.state_dict() for key, holder in _stateful(plan)}


def restore(plan: RunPlan, states: dict[str, Any]) -> None:
    """Gives each component its entry of what `capture` returned, if it has one."""
    for key, holder in _stateful(plan):
        if key in states:
            holder.load_state_dict(states[key])


def _stateful(plan: RunPlan) -> Iterator[tuple[str, Any]]:
    for key, component in components_by_key(plan.components):
        yield from _with_state(key, component)
    if hasattr(plan.data.train, "state_dict"):  # a stream; the place in stored rows follows from the step
        yield "data", plan.data.train
    if plan.corpus:
        yield "pretrain", plan.corpus


def _with_state(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value if it has a `state_dict`, and every field within it that has one."""
    if hasattr(value, "state_dict"):
        yield key, value
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _with_state(f"{key}.{field.name}", getattr(value, field.name, None))
