"""A device's memory: how much is in use, a cap on it, and what a placement needs."""

import ctypes
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from alignlib.core.bounds import GIB
from alignlib.core.errors import UserError
from alignlib.distributed.mesh import Mesh
from alignlib.engines.placement import Placement
from alignlib.models.loading import ModelSpec

FOR_GATHERING = 0.9  # of a device; the rest is left for the key-value cache
QUANTISED_BYTES = {"4bit": 0.6, "8bit": 1.0}  # for each weight, with the scales


def reuse_freed_memory() -> None:
    """Tells glibc to keep freed memory. Getting it from the kernel again would take a tenth of each CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2 * GIB - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it allows


def in_use(device: torch.device) -> int:
    """The bytes that this process holds on the device now."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def peak_gb(device: torch.device) -> float:
    """The most GiB that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (GIB if sys.platform == "darwin" else 2**20)


@contextmanager
def capped(device: torch.device, cap_gb: float | None) -> Iterator[None]:
    """Applies `parallel.max_memory_gb`: beyond the cap an allocation fails, as it would on a smaller device."""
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


def needed(spec: ModelSpec, placement: Placement, devices: int) -> float:
    """The bytes of a role's weights, gradients and optimizer state on one device. An adapter is too small to count."""
    count = sum(spec.source.weight_sizes) / placement.tensor_parallel
    stage, shards = placement.stage or 0, Mesh(0, devices, placement.tensor_parallel).data_size
    width = placement.dtype.itemsize
    per_weight = 0.0
    if placement.offload_params == "none":
        per_weight = QUANTISED_BYTES.get(spec.source.settings.quantization, width) / (shards if stage == 3 else 1)
    if not spec.trained or spec.trained.uses_lora:
        return count * per_weight
    frozen = spec.trained.frozen_layers
    trained = 1 - frozen / spec.source.depth if frozen else 1
    if spec.keeps_start:
        per_weight *= 1 + trained
    if spec.learns:
        gradient = 4 / shards if stage >= 2 else 4
        moments_and_master = (8 if width == 4 and stage == 0 else 12) / (shards if stage else 1)
        if placement.offload_optimizer != "none":
            gradient, moments_and_master = (0 if stage >= 2 else 4), 0
        per_weight += trained * (gradient + moments_and_master)
    return count * per_weight
