"""A schedule plugin, which is installed as a package with an `alignlib.plugins` entry point."""

from dataclasses import dataclass

import alignlib
from alignlib.engines.optimizers import Schedule


@alignlib.register("schedule", "halving")
@dataclass
class Halving(Schedule):
    def shape(self, warmup, total):
        return lambda done: 0.5**done
