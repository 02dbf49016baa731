"""The one place where a module's `forward` is replaced.

Several options wrap the same module, and they are switched on at different times: some while the model loads, some
when its engine starts, and one for each micro-batch. Each names its `Stage`, and the wrappers nest by stage, whichever
came first. The result is assigned to `module.forward`, so a call pays for the wrappers alone, and the module keeps
its class, its hooks and the names of its weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

from torch import nn

Forward = Callable[..., Any]
Wrapper = Callable[[Forward], Forward]  # given the forward inside it, returns the one to call in its place


class Stage(IntEnum):
    """The order in which wrappers nest, from the innermost out. A module has at most one wrapper at each stage."""

    # A faster way to compute one layer. Each module of `kernels` has its own kinds of layer. A kernel may never call
    # the forward inside it, so it would hide any wrapper there.
    KERNEL = 1
    # `trim_last_block`, which tells the feed-forward layer which positions are read. It is inside checkpointing, so
    # that the recomputation in the backward pass tells it again, and trims to the positions of its own forward pass.
    TRIM = 2
    # What keeps the rows of a pass apart outside attention, or watches them: mixers, LongRoPE and routers.
    ROWS = 3
    # `checkpoint_blocks`.
    CHECKPOINT = 4
    # `compile_blocks`. It is outside checkpointing, so that the compiler sees all the work of a block.
    COMPILE = 5
    # `mix_by_pattern`, which gives a block the pattern of the pass as an argument, for checkpointing to keep.
    BIND = 6
    # `StartingTop.remembering`, which skips a frozen block whose output is known. It is far out, so that a skipped
    # block costs nothing, and so that adding it for each micro-batch compiles nothing again.
    REMEMBER = 7
    # `PipelineCut`, which skips the blocks of other stages, and ends the pass where nothing inside could catch that.
    PIPELINE = 8


def through(function: Callable[..., Any], *first: Any) -> Wrapper:
    """The wrapper that turns each call into `function(*first, forward, *arguments, **options)`."""
    return lambda forward: partial(function, *first, forward)


def wrap_forward(module: nn.Module, stage: Stage, wrapper: Wrapper) -> None:
    """Wraps `module.forward` from now on, in place of any earlier wrapper at that stage."""
    _set_wrapper(module, stage, wrapper)


@contextmanager
def wrapped_forward(module: nn.Module, stage: Stage, wrapper: Wrapper) -> Iterator[None]:
    """Wraps `module.forward` for the length of a block."""
    earlier = _set_wrapper(module, stage, wrapper)
    try:
        yield
    finally:
        _set_wrapper(module, stage, earlier)


@dataclass
class _Chain:
    """A module's own forward and the wrappers around it. It is kept on the module."""

    original: Forward
    wrappers: dict[Stage, Wrapper] = field(default_factory=dict)
    forwards: dict[Stage, Forward] = field(default_factory=dict)  # what each wrapper returned

    def rebuild(self, changed: Stage) -> Forward:
        """Returns the outermost forward. The wrappers inside `changed` are not applied again, as one may compile."""
        forward, forwards = self.original, {}
        for stage in sorted(self.wrappers):
            forward = self.forwards[stage] if stage < changed else self.wrappers[stage](forward)
            forwards[stage] = forward
        self.forwards = forwards
        return forward


def _set_wrapper(module: nn.Module, stage: Stage, wrapper: Wrapper | None) -> Wrapper | None:
    """Sets or removes the wrapper at a stage, and returns the one that was there."""
    chain: _Chain = vars(module).setdefault("_forward_chain", _Chain(module.forward))
    earlier = chain.wrappers.pop(stage, None)
    if wrapper:
        chain.wrappers[stage] = wrapper
    module.forward = chain.rebuild(stage)
    return earlier
