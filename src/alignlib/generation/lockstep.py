"""Decoding from weights that stay sharded. Every pass gathers each layer, so all ranks must make each pass together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from alignlib.distributed.ranks import Ranks
from alignlib.engines.engine import Engine


class Lockstep:
    """Before each pass the ranks agree whether any has one to make. A rank that has none makes an empty one."""

    def __init__(self, ranks: Ranks, engines: Sequence[Engine], is_whole: Sequence[bool]) -> None:
        self.ranks, self._engines = ranks, list(zip(engines, is_whole, strict=True))

    def __call__(self, works: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
        """Runs one function for each network, inside the forward call in which ZeRO-3 lends it its weights."""
        self.ranks.any_of(True, True)
        return [
            work() if is_whole else engine.run(work)
            for (engine, is_whole), work in zip(self._engines, works, strict=True)
        ]

    def stand_by(self) -> None:
        """Joins any pass of the others, for a rank that has nothing to decode now and will have later."""
        self._join(has_more=True)

    def finish(self) -> None:
        """Joins the others' passes until all have finished."""
        while self._join(has_more=False):
            pass

    @torch.no_grad()
    def _join(self, has_more: bool) -> bool:
        is_pass, any_has_more = self.ranks.any_of(False, has_more)
        for engine, is_whole in self._engines:
            if is_pass and not is_whole:
                engine.run(engine.network.idle_step)
        return any_has_more
