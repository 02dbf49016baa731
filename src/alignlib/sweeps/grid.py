"""The values of a sweep's keys, and the jobs that they make."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override

from alignlib.config.compose.overrides import forced
from alignlib.config.limits import MOST_JOBS, PastLimit
from alignlib.core.errors import Problem, UserError

Words = Sequence[str]  # the overrides that set one job apart, as Hydra's sweeper writes them: `++seed=1`


@dataclass(frozen=True)
class Grid:
    """The jobs that are known before a sweep starts: one for each way to take a word from every axis."""

    axes: list[list[str]]

    @classmethod
    def of(cls, swept: Sequence[Override], place: str) -> "Grid":
        """The grid of every combination. `place` names the sweep's files, if it is too large."""
        for override in swept:
            if override.is_interval_sweep():
                raise UserError(f"{override.input_line} is not a list. List the values, or add hydra/sweeper=optuna.")
        latest = {each.key_or_group: each for each in swept}
        if math.prod(map(_count, latest.values())) > MOST_JOBS:
            raise _too_many_jobs(place, list(latest))
        return cls([[_word(each, value) for value in each.sweep_string_iterator()] for each in latest.values()])

    @classmethod
    def of_search(cls, swept: Sequence[Override], place: str) -> "Grid":
        """A search picks its jobs as it goes, so this is one job, with the first value of each list and interval."""
        axes = {}
        for override in swept:
            value: Any = override.value()
            if override.is_interval_sweep():
                first = str(value.start)
            elif _count(override) > MOST_JOBS and value.shuffle:  # Hydra would list all its values to shuffle them
                raise _too_many_jobs(place, [override.key_or_group])
            else:
                first = next(override.sweep_string_iterator())
            axes[override.key_or_group] = [_word(override, first)]
        return cls(list(axes.values()))

    def __len__(self) -> int:
        return math.prod(map(len, self.axes))

    def __iter__(self) -> Iterator[Words]:
        """The jobs in Hydra's order, with the last key varying fastest."""
        return itertools.product(*self.axes)

    def new_values_first(self) -> list[Words]:
        """All the jobs, starting with as few as have every value among them: those show most mistakes.

        The values are taken from both ends of each list in turn, since the extremes are the likeliest to be wrong.
        """
        places = (place for step in itertools.count() for place in (step, -step - 1))
        longest = max(map(len, self.axes), default=1)
        sample = (tuple(axis[place % len(axis)] for axis in self.axes) for place in itertools.islice(places, longest))
        return list(dict.fromkeys(itertools.chain(sample, self)))


def _count(override: Override) -> int:
    """The number of an override's values, counted no further than just past the limit."""
    sweep: Any = override.value()
    if override.is_range_sweep() and not sweep.step:
        raise Problem(override.key_or_group, f"{override.input_line} has a step of 0. Give it another.")
    if override.is_range_sweep() and any(each != each for each in (sweep.start, sweep.stop, sweep.step)):
        raise Problem(override.key_or_group, f"{override.input_line} holds a nan. Give it numbers.")
    values = sweep.range() if override.is_range_sweep() else sweep.list
    if not (count := sum(1 for _ in itertools.islice(values, MOST_JOBS + 1))):
        raise Problem(override.key_or_group, f"{override.input_line} has no values, so no job would run. Widen it.")
    return count


def _word(override: Override, value: str) -> str:
    return f"{forced(override).partition('=')[0]}={value}"


def _too_many_jobs(place: str, keys: list[str]) -> PastLimit:
    excess = f"too many jobs in the sweep over {', '.join(keys)}"
    return PastLimit(place, excess, MOST_JOBS, "List fewer values, or search with hydra/sweeper=optuna.")
