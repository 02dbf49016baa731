"""Stand-ins for `torch` and `numpy` that import them on first use.

A registered class is also the schema of its settings, so checking a config imports every trainer, loss, buffer and
reward. Those modules take both from here, so that a typo is reported before the slow import.
"""

import importlib
from typing import TYPE_CHECKING, Any


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import numpy
    import torch
else:
    numpy, torch = _LazyModule("numpy"), _LazyModule("torch")

__all__ = ["numpy", "torch"]
