"""`parallel=auto`: the fastest layout that fits."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from alignlib.core.errors import UserError
from alignlib.distributed.hardware import Hardware
from alignlib.engines.memory import GIB, needed
from alignlib.engines.placement import place
from alignlib.engines.settings import ParallelSettings
from alignlib.models.loading import ModelSpec

logger = logging.getLogger(__name__)

FOR_MODELS = 0.6  # of a device; the rest is for activations and the key-value cache

# From the least communication to the most: the preset, its stage, and the keys that it sets to `cpu`.
LADDER: list[tuple[str, Literal[0, 1, 2, 3] | None, tuple[str, ...]]] = [
    ("single", None, ()),
    ("zero0", 0, ()),  # only for an optimizer that cannot be sharded: stage 1 costs no more
    ("zero1", 1, ()),
    ("zero2", 2, ()),
    ("zero3", 3, ()),
    ("zero2-offload", 2, ("offload_optimizer",)),
    ("zero3-offload", 3, ("offload_optimizer", "offload_params")),
]


def choose(
    asked: ParallelSettings, specs: Sequence[ModelSpec], hardware: Hardware, capacity: float
) -> ParallelSettings:
    """The first layout of the ladder that fits in `capacity` bytes a device, or else the smallest."""
    budget = FOR_MODELS * capacity
    tried: list[tuple[str, ParallelSettings, float]] = []
    for name, settings, need in _workable(asked, specs, hardware):
        tried.append((name, settings, need))
        if need <= budget:
            break
    name, settings, need = min(tried, key=lambda candidate: candidate[2])
    why = (
        f"parallel=auto chose {name}: the models need {need / GIB:.1f} GiB on each device, "
        f"and may take {budget / GIB:.1f} of its {capacity / GIB:.1f}"
    )
    if need > budget:
        logger.warning(f"{why}. No layout needs less, so expect to run out of memory. Try model.lora.rank=16.")
    else:
        logger.info(why + "".join(f"; {other} would need {size / GIB:.1f}" for other, _, size in tried[:-1]))
    return settings


def _workable(
    asked: ParallelSettings, specs: Sequence[ModelSpec], hardware: Hardware
) -> Iterator[tuple[str, ParallelSettings, float]]:
    """Each layout that can run these models, with the bytes that it needs on a device.

    Every key that the user set is kept. If no stage allows them all, the last objection is raised.
    """
    objection: UserError | None = None
    found = False
    for name, stage, offloads in LADDER:
        if (stage is None and hardware.devices > 1) or (offloads and hardware.device_type == "cpu"):
            continue
        if stage == 0 and not any(spec.whole_weights_for for spec in specs):
            continue
        changes: dict[str, object] = {"zero_stage": stage}
        for key in offloads:
            changes[key] = "cpu" if getattr(asked, key) == "none" else getattr(asked, key)
        try:
            settings = replace(asked, **changes)  # type: ignore[arg-type]
            placements = [place(spec, settings, hardware) for spec in specs]
        except UserError as error:
            objection = error
            continue
        if stage == 1 and any(placement.precision != "fp32" for placement in placements):
            continue  # it would add micro-batches up in half precision, where stage 2 uses fp32
        found = True
        needs = (needed(spec, placement, hardware.devices) for spec, placement in zip(specs, placements, strict=True))
        yield name, settings, sum(needs)
    if objection and not found:
        raise objection
