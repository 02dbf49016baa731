"""Choosing what the user has left open: the layout under `parallel=auto`, micro-batches and gradient checkpointing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from alignlib.core.bounds import GIB
from alignlib.core.errors import UserError
from alignlib.distributed.hardware import Hardware
from alignlib.engines.anatomy import Anatomy
from alignlib.engines.memory_estimate import MemoryEstimate
from alignlib.engines.placement import place
from alignlib.engines.settings import ParallelSettings
from alignlib.engines.workload import Passes, Workload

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
USUAL_TOKENS = {"cpu": 1024, "cuda": 4096}  # a micro-batch that keeps the device busy
LONE_CPU_TOKENS = 768  # without ZeRO a pass moves no weights, so a smaller one saves memory and costs no time
# From the least cost to the most: what the usual micro-batch is divided by, and whether blocks are checkpointed.
SAVINGS = [(1, False), (2, False), (1, True), (2, True), (4, True), (8, True)]
# Larger micro-batches that a GPU takes if they fit. Fewer passes mean fewer launches, and less for ZeRO to move.
LARGER_TRAINING, LARGER_SCORING = (16384, 8192), (32768, 16384, 8192, 4096)
SEQUENCE_SPLITS = (2, 4, 8, 16)
NEARLY_AS_SMALL = 1.02  # where nothing fits, a saving below this is not worth its cost


def choose(
    asked: ParallelSettings, anatomies: Sequence[Anatomy], workload: Workload, hardware: Hardware
) -> MemoryEstimate:
    """The estimate of the fastest way to run that fits, or else of the smallest. It keeps every key the user set."""
    tried = []
    for estimate in _candidates(asked, anatomies, workload, hardware):
        if estimate.fits and not any(_slowness(estimate)):
            return _enlarged(estimate)
        tried.append(estimate)
    if fitting := [each for each in tried if each.fits]:
        return _enlarged(min(fitting, key=_slowness))
    if split := _with_sequence_split(asked, anatomies, workload, hardware):
        return split
    least = min(each.fullness for each in tried)
    return next(each for each in tried if each.fullness <= NEARLY_AS_SMALL * least)


def _with_sequence_split(
    asked: ParallelSettings, anatomies: Sequence[Anatomy], workload: Workload, hardware: Hardware
) -> MemoryEstimate | None:
    """The least split of the tokens under which a run fits, where its longest row is too long for one device."""
    if asked.zero_stage != "auto" or asked.ways > 1 or workload.has_images:
        return None
    for ways in (each for each in SEQUENCE_SPLITS if hardware.devices % each == 0):
        with suppress(UserError):  # this model cannot be split so
            if (estimate := choose(replace(asked, sequence_parallel=ways), anatomies, workload, hardware)).fits:
                return estimate
    return None


def explain(asked: ParallelSettings, chosen: MemoryEstimate) -> str:
    """A line for the log, which says what was chosen."""
    passes, specs = chosen.passes, [each.spec for each in chosen.anatomies]
    parts = [f"micro-batches of {passes.tokens_of(specs[0]):,} tokens"]
    if passes.scoring_tokens != passes.tokens_of(specs[0]):
        parts[0] += f" ({passes.scoring_tokens:,} for scoring)"
    if any(map(passes.checkpoints, specs)):
        parts.append("gradient checkpointing")
    if chosen.settings.sequence_parallel > asked.sequence_parallel:
        parts.insert(0, f"parallel.sequence_parallel={chosen.settings.sequence_parallel}")
    opening = f"parallel=auto chose {_name(chosen.settings)}, with" if asked.zero_stage == "auto" else "The run takes"
    return (
        f"{opening} {' and '.join(parts)}. It needs about {chosen.peak / GIB:.1f} GiB "
        f"of each device's {chosen.capacity / GIB:.1f}."
    )


def _name(settings: ParallelSettings) -> str:
    """The highest step of the ladder that the settings have reached."""
    return [
        name
        for name, stage, offloads in LADDER
        if stage == settings.zero_stage and all(getattr(settings, key) != "none" for key in offloads)
    ][-1]


def _slowness(estimate: MemoryEstimate) -> tuple[bool, bool]:
    """What would make sampling slow, the worse first. Either costs more than any step down the ladder."""
    rollouts = estimate.rollouts
    return any(each.gathers_each_token for each in rollouts), any(each.has_few_rows for each in rollouts)


def _candidates(
    asked: ParallelSettings, anatomies: Sequence[Anatomy], workload: Workload, hardware: Hardware
) -> Iterator[MemoryEstimate]:
    """Every way to run, fastest first. Sharding comes before smaller passes, and those before each further offload."""
    layouts = list(_workable(asked, anatomies, hardware)) if asked.zero_stage == "auto" else [(asked, 0)]
    usual = USUAL_TOKENS[hardware.device_type]
    if hardware.device_type == "cpu" and layouts[0][0].zero_stage is None:
        usual = LONE_CPU_TOKENS
    sizes = [(workload.micro_batch_tokens or usual // divisor, checkpointing) for divisor, checkpointing in SAVINGS]
    for offloading in sorted({offloads for _, offloads in layouts}):
        for tokens, checkpointing in dict.fromkeys(sizes):
            for settings, offloads in layouts:
                if offloads == offloading:
                    passes = Passes(tokens, tokens, checkpointing)
                    yield MemoryEstimate(anatomies, workload, hardware, settings, passes)


def _enlarged(estimate: MemoryEstimate) -> MemoryEstimate:
    """The estimate with the largest micro-batches that still fit. A CPU gains nothing from larger ones."""
    if estimate.hardware.device_type == "cpu" or estimate.workload.micro_batch_tokens:
        return estimate
    estimate = _first_as_good(estimate, [(tokens, tokens) for tokens in LARGER_TRAINING])
    training = estimate.passes.training_tokens
    return _first_as_good(estimate, [(training, tokens) for tokens in LARGER_SCORING if tokens > training])


def _first_as_good(estimate: MemoryEstimate, sizes: Sequence[tuple[int, int]]) -> MemoryEstimate:
    """The estimate with the first of these micro-batches, for training and scoring, that fit and sample as fast."""
    others = (replace(estimate, passes=Passes(*each, estimate.passes.checkpointing)) for each in sizes)
    return next((each for each in others if each.fits and _slowness(each) <= _slowness(estimate)), estimate)


def _workable(
    asked: ParallelSettings, anatomies: Sequence[Anatomy], hardware: Hardware
) -> Iterator[tuple[ParallelSettings, int]]:
    """Each layout of the ladder that can run these models, and how many things it offloads.

    Every key that the user set is kept. If no stage allows them all, the last objection is raised.
    """
    specs = [each.spec for each in anatomies]
    objection: UserError | None = None
    found = False
    for _, stage, offloads in LADDER:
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
        if stage == 1 and asked.pipeline == 1 and any(placement.precision != "fp32" for placement in placements):
            continue  # it would add micro-batches up in half precision, where stage 2 uses fp32
        found = True
        yield settings, len(offloads)
    if objection and not found:
        raise objection
