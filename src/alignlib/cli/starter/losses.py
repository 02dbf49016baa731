from dataclasses import dataclass
from typing import Any

import alignlib


@alignlib.register("loss", "square")
@dataclass
class Square(alignlib.PreferenceLoss):
    target: float = 1.0  # the margin between the two rewards to aim for

    def per_pair(self, chosen: Any, rejected: Any) -> Any:
        return (self.reward(chosen) - self.reward(rejected) - self.target) ** 2
