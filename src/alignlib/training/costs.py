"""Measuring and profiling a step."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from alignlib.engines.memory import peak_gb
from alignlib.generation.counts import as_metrics
from alignlib.store.folder import RunFolder
from alignlib.training.models import Models
from alignlib.training.plan import RunPlan

logger = logging.getLogger(__name__)


@contextmanager
def measured(models: Models) -> Iterator[dict[str, float]]:
    """Yields a dictionary that gets the block's seconds on this rank, by phase, and all ranks' memory and decoding."""
    ranks, counts = models.plan.ranks, models.decoding_counts
    costs: dict[str, float] = {}
    ranks.clock.reset()
    counts.reset()
    started = time.perf_counter()
    yield costs
    # The ranks that split a layer decode the same rows.
    is_counted = models.roles["policy"].engine.mesh.for_sampling.is_leader
    peaks, decoding = zip(*ranks.gather((peak_gb(ranks.device), counts if is_counted else None)), strict=True)
    costs["seconds"] = time.perf_counter() - started
    costs |= {f"seconds/{phase}": seconds for phase, seconds in ranks.clock.seconds.items()}
    costs["peak_memory_gb"] = max(peaks)
    costs |= as_metrics([each for each in decoding if each])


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
