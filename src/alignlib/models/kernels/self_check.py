"""A fast path that may never have met this hardware proves itself against the plain one before it is used."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from alignlib.core.errors import first_line

logger = logging.getLogger(__name__)

Results = Callable[[], Sequence[Tensor]]


def agrees(name: str, fast: Results, plain: Results) -> bool:
    """Warns if not."""
    expected = plain()
    try:
        for mine, theirs in zip(fast(), expected, strict=True):
            error = ((mine.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-12)).item()
            if not error <= (1e-3 if theirs.dtype == torch.float32 else 5e-2):
                raise ArithmeticError(f"it differs from the plain path by {error:.1%}")
    except Exception as error:
        logger.warning(f"{name} failed its check, so a slower path runs: {first_line(error)}")
        return False
    return True
