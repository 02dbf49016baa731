"""Checking a fast path against the plain one before it is used, since it may never have run on this hardware."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from alignlib.core.errors import first_line

logger = logging.getLogger(__name__)

FALLBACK = "failed its check"  # by which `doctor` and the GPU tests find such a warning in run.json

Results = Callable[[], Sequence[Tensor]]


def agrees(name: str, fast: Results, plain: Results) -> bool:
    """Whether `fast` runs and gives the tensors that `plain` does, up to rounding. If not, it logs a warning."""
    expected = plain()
    try:
        for actual, wanted in zip(fast(), expected, strict=True):
            error = ((actual.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-12)).item()
            tolerance = 1e-3 if wanted.dtype == torch.float32 else 5e-2
            if not error <= tolerance:  # a NaN fails too
                raise ArithmeticError(f"it differs from the plain path by {error:.1%}")
    except Exception as error:
        logger.warning(f"{name} {FALLBACK}, so a slower path runs: {first_line(error)}")
        return False
    return True
