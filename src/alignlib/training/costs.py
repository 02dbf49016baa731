"""What a step costs, and a trace of where."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from alignlib.distributed.ranks import Ranks
from alignlib.engines.memory import peak_gb

logger = logging.getLogger(__name__)


@contextmanager
def measured(ranks: Ranks) -> Iterator[dict[str, float]]:
    """Yields a dictionary, and fills it at the end. The times are this rank's."""
    costs: dict[str, float] = {}
    ranks.clock.reset()
    started = time.perf_counter()
    yield costs
    peak = max(ranks.gather(peak_gb(ranks.device)))
    costs["seconds"] = time.perf_counter() - started
    costs |= {f"seconds/{phase}": seconds for phase, seconds in ranks.clock.seconds.items()}
    costs["peak_memory_gb"] = peak


@contextmanager
def traced(file: Path) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    file.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(file))
    logger.info(f"The step's trace is in {file}")
