"""A device's memory: how much there is, a cap on it, and what a layout needs."""

import ctypes
import platform
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from alignlib.core.bounds import GIB
from alignlib.core.errors import UserError
from alignlib.distributed.ranks import ImaginedRanks, Ranks
from alignlib.engines.placement import Placement
from alignlib.models.loading import ModelSpec

FOR_GATHERING = 0.9  # of a device; the rest is left for the key-value cache


def capacity(ranks: Ranks, cap_gb: float | None) -> float:
    """The bytes of the smallest device. Ranks on one CPU share its memory."""
    neighbours = ranks.gather(socket.gethostname()).count(socket.gethostname())
    if isinstance(ranks, ImaginedRanks):
        total = ranks.memory
    elif ranks.device.type == "cuda":
        total = torch.cuda.get_device_properties(ranks.device).total_memory
    else:
        total = psutil.virtual_memory().total / neighbours
    return min(ranks.gather(min(total, cap_gb * GIB) if cap_gb else total))


def reuse_freed_memory() -> None:
    """glibc hands a step's tensors back to the kernel, and getting them again takes a tenth of the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2 * GIB - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it allows


def in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def peak_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (GIB if sys.platform == "darwin" else 2**20)


@contextmanager
def capped(device: torch.device, cap_gb: float | None) -> Iterator[None]:
    """Beyond the cap an allocation fails, as it would on a smaller device."""
    if cap_gb is None:
        yield
    elif device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap_gb * GIB / total), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
    else:
        used = getattr(psutil.Process().memory_info(), "data", 0) / GIB
        if cap_gb <= used:
            raise UserError(
                f"parallel.max_memory_gb={cap_gb} is less than the {used:.1f} GiB in use at the start. Raise it."
            )
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap_gb * GIB), hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def needed(spec: ModelSpec, placement: Placement, ranks: int) -> float:
    """The bytes of weights, gradients and optimizer state on one device. An adapter is too small to count."""
    count = sum(spec.source.weight_sizes) / placement.tensor_parallel
    stage, shards = placement.stage or 0, ranks // placement.tensor_parallel
    width = placement.dtype.itemsize
    weights = {"4bit": 0.6, "8bit": 1.0}.get(spec.source.settings.quantization, width)
    per_weight = weights * (placement.offload_params == "none") / (shards if stage == 3 else 1)
    if not spec.trained or spec.trained.uses_lora:
        return count * per_weight
    frozen = spec.trained.frozen_layers
    trained = 1 - frozen / spec.source.depth if frozen else 1
    per_weight *= 1 + trained * spec.keeps_start
    if spec.learns:
        on_device = placement.offload_optimizer == "none"
        gradient = 4 * on_device / shards if stage >= 2 else 4
        moments_and_master = (8 if width == 4 and stage == 0 else 12) * on_device / (shards if stage else 1)
        per_weight += trained * (gradient + moments_and_master)
    return count * per_weight
