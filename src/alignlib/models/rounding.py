"""Rounding trained weights to the precision of an export."""

import re
from typing import Any

import torch
from torch import Tensor

from alignlib.core.errors import UserError


class Overflow(UserError):
    """A weight is too large for the precision of an export."""


def rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight in `dtype`, if it holds floats. Raises `Overflow` rather than make a finite value infinite."""
    if not weight.is_floating_point() or weight.dtype == dtype:
        return weight
    result = weight.to(dtype)
    # The extremes are a quick test that needs no memory.
    if result.numel() and not torch.stack(result.aminmax()).isfinite().all():
        too_large = weight[result.isinf() & weight.isfinite()]
        if too_large.numel():
            raise Overflow(
                f"{name} has a value of {too_large.abs().max().item():.6g}, and "
                f"{str(dtype).removeprefix('torch.')} ends at {torch.finfo(dtype).max:.6g}."
            )
    return result


def stays_in_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether transformers keeps a weight in fp32 when it loads the model in `dtype`, as it does some of T5's."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(dtype))
