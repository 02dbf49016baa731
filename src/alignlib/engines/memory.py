"""A device's memory: how much is in use, and a cap on it. `memory_estimate.py` says how much a job will need."""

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
