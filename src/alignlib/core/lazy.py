"""A stand-in for `torch` that imports it on first use.

A registered class is also the schema of its settings, so checking a config imports every trainer, loss, buffer and
reward. Those modules take torch from here, so that a typo is reported before the slow import.
"""

import importlib
from typing import TYPE_CHECKING, Any


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()

__all__ = ["torch"]
