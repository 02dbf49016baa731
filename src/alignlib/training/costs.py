"""Measuring and profiling a step."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from alignlib.distributed.ranks import Ranks
from alignlib.engines.memory import peak_gb
from alignlib.store.folder import RunFolder
from alignlib.training.plan import RunPlan

logger = logging.getLogger(__name__)


@contextmanager
def measured(ranks: Ranks) -> Iterator[dict[str, float]]:
    """Yields a dictionary that gets the block's seconds on this rank, by phase, and the peak memory of any rank."""
    costs: dict[str, float] = {}
    ranks.clock.reset()
    started = time.perf_counter()
    yield costs
    peak = max(ranks.gather(peak_gb(ranks.device)))
    costs["seconds"] = time.perf_counter() - started
    costs |= {f"seconds/{phase}": seconds for phase, seconds in ranks.clock.seconds.items()}
    costs["peak_memory_gb"] = peak


@contextmanager
def profiled(plan: RunPlan, folder: RunFolder, step: int) -> Iterator[None]:
    """Writes a torch profiler trace of the block, if this is the step of `log.profile_step`."""
    if step != plan.config.log.profile_step:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    file = folder.path / "profile" / f"{plan.job.name}-step-{step}-rank-{plan.ranks.rank}.json"
    file.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(file))
    logger.info(f"The step's trace is in {file}")
