"""Rewards, written as a user's plugin file would be. Tests load it by the `plugins` key."""

from dataclasses import dataclass
from typing import ClassVar

import alignlib
from alignlib.rewards.checks import Regex
from alignlib.rewards.function import FunctionReward
from alignlib.rewards.http import HTTPReward
from alignlib.rewards.mix import Mix


@alignlib.register("reward", "test-counting")
@dataclass
class Counting(alignlib.Reward):
    """A response's length, plus the number of rows that were scored in earlier calls."""

    scale: float = 1.0

    def prepare(self, run, columns):
        self.seen = 0

    def __call__(self, run, rows, responses):
        run.log(progress=run.steps_done / run.total_steps)
        scores = [self.scale * len(response) + self.seen for response in responses]
        self.seen += len(rows)
        return scores

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@alignlib.register("reward", "test-column")
@dataclass
class Column(alignlib.Reward):
    """Its own setting is called `key`."""

    key: str = "prompt"

    def __call__(self, run, rows, responses):
        return [float(row.record.columns[self.key]) for row in rows]


@alignlib.register("reward", "test-duck")
@dataclass
class Duck:
    """It does not derive from `Reward`, and has only the members that the first release asked for."""

    roles: ClassVar = ()

    def prepare(self, run, columns):
        pass

    def fingerprint(self):
        return None

    def __call__(self, run, rows, responses):
        return [2.0] * len(rows)


@alignlib.register("reward", "test-wrapper")
@dataclass
class Wrapper(alignlib.Reward):
    """Builds built-in rewards itself."""

    def __post_init__(self):
        self.inner = [Regex("^"), Mix({"all": {"name": "regex", "pattern": "^", "weight": 3}})]

    def __call__(self, run, rows, responses):
        return list(map(sum, zip(*(reward(run, rows, responses) for reward in self.inner), strict=True)))


def subclass_of(built_in, name):
    @alignlib.register("reward", f"test-{name}")
    @dataclass
    class Subclass(built_in):
        def __post_init__(self):
            super().__post_init__()

    return Subclass


for built_in, name in [(Regex, "regex"), (FunctionReward, "function"), (HTTPReward, "http")]:
    subclass_of(built_in, name)


@alignlib.register("reward", "test-failing")
@dataclass
class Failing(alignlib.Reward):
    """Raises an error that names no key, in the method that `when` names."""

    when: str = "call"

    def fail(self, now, kind=alignlib.UserError):
        if now == self.when:
            raise kind("Out of luck.")

    def __post_init__(self):
        self.fail("init")

    def prepare(self, run, columns):
        self.fail("prepare")

    def __call__(self, run, rows, responses):
        self.fail("call")
        self.fail("run", alignlib.RunError)
