"""What to tell a user whose run would not fit, or would sample slowly."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from alignlib.core.bounds import GIB
from alignlib.core.errors import UserError
from alignlib.engines import auto
from alignlib.engines.memory_estimate import USABLE, MemoryEstimate, Rollout

MOST_DOUBLINGS = 6  # of the devices, in looking for a number that would do
SPLITS = (2, 4, 8)  # of tensor parallelism, which should stay within a node


def shortage(estimate: MemoryEstimate) -> str | None:
    """A warning with the changes that would help, if the run needs more than a device or the host has."""
    host = estimate.hardware.host_memory
    if estimate.peak > estimate.capacity:
        need = f"{estimate.peak / GIB:.1f} GiB on each device, which has {estimate.capacity / GIB:.1f}"
        cures = list(_less_memory(estimate))
    elif estimate.host > host:
        need = f"{estimate.host / GIB:.1f} GiB of the host's memory for each GPU, and there are {host / GIB:.1f}"
        cures = ["more nodes", "parallel=zero3-nvme", *_lora(estimate)]
    else:
        return None
    return f"The run needs about {need}, so expect it to run out of memory. Try {_either(cures)}."


def slow_sampling(estimate: MemoryEstimate) -> Iterator[str]:
    """A sentence or two on each thing that would make sampling slow, and what to do about it."""
    for rollout in estimate.rollouts:
        if rollout.gathers_each_token:
            yield (
                f"Sampling will be very slow: ZeRO-3 gathers the weights of {' and '.join(rollout.sampling.roles)} "
                f"again for every token. {_to_gather(estimate, rollout)}"
            )
        if rollout.has_few_rows:
            rounds = math.ceil(rollout.rows / rollout.rows_at_once)
            yield (
                f"Sampling will be slow: the cache holds {rollout.rows_at_once:,} of a device's {rollout.rows:,} rows "
                f"of {rollout.sampling.length:,} tokens, so it takes up to {rounds:,} rounds. "
                + _to_cache(estimate, rollout)
            )


def _less_memory(estimate: MemoryEstimate) -> Iterator[str]:
    """The changes that would help, the cheapest first."""
    workload, passes, specs = estimate.workload, estimate.passes, [each.spec for each in estimate.anatomies]
    if estimate.working > estimate.capacity / 4:
        if any(each.sampling.cache_tokens and each.rows_at_once > 1 for each in estimate.rollouts):
            yield "a lower sampling.cache_tokens"
        if workload.micro_batch_tokens and workload.micro_batch_tokens > workload.longest_example:
            yield "a lower train.micro_batch_tokens"
        for spec in specs:
            if spec.learns and spec.trained and spec.trained.gradient_checkpointing is False:
                yield f"{spec.source.key}.gradient_checkpointing=true"
        if workload.longest_example > passes.training_tokens:
            key = "sampling.max_new_tokens or data.max_prompt_length" if estimate.rollouts else "data.max_length"
            yield f"a lower {key} (the longest row has {workload.longest_row:,} tokens)"
    if estimate.settings.zero_stage != 3 and estimate.hardware.devices > 1:
        yield "parallel=zero3"
    yield from _lora(estimate)
    yield "more devices" if estimate.settings.zero_stage == 3 else "larger devices"


def _to_gather(estimate: MemoryEstimate, rollout: Rollout) -> str:
    footprints = [estimate.footprints[key] for key in rollout.sampling.roles]
    if any(each.placement.offload_params == "nvme" for each in footprints):
        return "Weights on NVMe are never gathered whole. Try parallel=zero3-offload."
    if estimate.settings.gather_for_sampling is False:
        return "Set parallel.gather_for_sampling=auto."
    whole = sum(each.whole for each in footprints)
    cures = list(_split(estimate, rollout))
    if whole > USABLE * estimate.capacity:
        cures += ["generator=vllm", "a smaller model", "larger devices"]
        return f"Gathered once they would take {whole / GIB:.1f} GiB of each device. Try {_either(cures)}."
    if rollout.sampling.cache_tokens:
        cures.insert(0, "a lower sampling.cache_tokens")
    cures += [*_more_devices(estimate, rollout), "generator=vllm", *_more_room(estimate)]
    return f"Gathered once they would take {whole / GIB:.1f} GiB, and leave no room for a cache. Try {_either(cures)}."


def _to_cache(estimate: MemoryEstimate, rollout: Rollout) -> str:
    sampling = rollout.sampling
    default = estimate.cache_tokens(sampling.roles)
    if sampling.cache_tokens and default >= 2 * sampling.cache_tokens:
        return f"Remove sampling.cache_tokens, and it will hold {default:,} tokens."
    if estimate.hardware.device_type == "cpu":
        return f"If there is memory for it, set sampling.cache_tokens={rollout.rows * sampling.length}."
    cures = [*_more_devices(estimate, rollout), *_more_room(estimate)]
    return f"Try {_either(cures)}."


def _more_devices(estimate: MemoryEstimate, rollout: Rollout) -> Iterator[str]:
    """The fewest devices, by doubling, on which this rollout would not be slow."""
    if estimate.settings.zero_stage is None:
        return
    for doublings in range(1, MOST_DOUBLINGS + 1):
        devices = estimate.hardware.devices * 2**doublings
        other = replace(estimate, hardware=replace(estimate.hardware, devices=devices))
        if not other.rollouts[estimate.rollouts.index(rollout)].is_slow:
            yield f"{devices} devices"
            return


def _split(estimate: MemoryEstimate, rollout: Rollout) -> Iterator[str]:
    """The least tensor parallelism under which the weights are gathered once, and if possible leave a large cache."""
    slowness = {}
    for ways in (each for each in SPLITS if estimate.hardware.devices % each == 0):
        asked = replace(estimate.settings, zero_stage="auto", offload_optimizer="none", offload_params="none")
        with suppress(UserError):  # these models cannot be split so
            asked = replace(asked, tensor_parallel=ways)
            other = auto.choose(asked, estimate.anatomies, estimate.workload, estimate.hardware)
            same = other.rollouts[estimate.rollouts.index(rollout)]
            if other.fits and not same.gathers_each_token:
                slowness[ways] = same.is_slow
    if slowness:
        yield f"parallel=auto with parallel.tensor_parallel={min(slowness, key=slowness.__getitem__)}"


def _more_room(estimate: MemoryEstimate) -> Iterator[str]:
    frozen = [key for key in estimate.roles if not estimate.footprints[key].anatomy.spec.trained]
    if sum(estimate.roles[key] for key in frozen) > estimate.capacity / 20:
        yield "parallel.offload_frozen=true"
    yield from _lora(estimate)
    yield "a lower sampling.max_new_tokens"


def _lora(estimate: MemoryEstimate) -> Iterator[str]:
    policy = estimate.anatomies[0].spec
    if policy.learns and policy.trained and not policy.trained.uses_lora and estimate.settings.expert_parallel == 1:
        yield "model.lora.rank=16"


def _either(cures: list[str]) -> str:
    return cures[0] if len(cures) == 1 else f"{', '.join(cures[:-1])} or {cures[-1]}"
