"""Copying tensors to a GPU without making the host wait, so that it can queue the next pass while this one runs."""

from __future__ import annotations

from alignlib.core.lazy import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` on `device`. `Tensor.to` alone, `new_tensor` and `torch.tensor(device=...)` all wait for the GPU."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # From memory that is not pinned, the driver may wait even in a non-blocking copy.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
