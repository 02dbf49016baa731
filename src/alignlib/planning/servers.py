"""What `alignlib plan` says of a run's vLLM servers. All of it is an estimate that no GPU has confirmed."""

from collections.abc import Iterator

from alignlib.core.bounds import GIB
from alignlib.engines.footprint import Footprint
from alignlib.engines.memory_estimate import RUNTIME
from alignlib.generation.vllm.process import SHARED_GPU_SHARE
from alignlib.generation.vllm.weights import adapter_rank
from alignlib.training.plan import RunPlan

OWN_GPU_SHARE = 0.9  # of a GPU's memory, which vLLM takes by default


def describe_servers(plan: RunPlan) -> Iterator[str]:
    """A few sentences on each model that vLLM serves."""
    settings, estimate = plan.config.generator, plan.layout.estimate
    for spec in plan.served.values():
        footprint = estimate.footprints[spec.source.key]
        anatomy, width = footprint.anatomy, footprint.placement.dtype.itemsize
        weights = width * anatomy.weights
        sentence = f"vLLM samples for {spec.source.key}, with {weights / GIB:.2f} GiB of weights in each server"
        if spec.learns and not plan.roles.responders:
            sent = width * anatomy.adapter_weights if adapter_rank(spec, settings) else weights
            sentence += f". Each sync sends {sent / GIB:.2f} GiB"
        yield f"{sentence}. The table leaves the servers out."
        if settings.starts_servers and plan.hardware.device_type == "cuda":
            yield from _on_own_gpus(plan, footprint, weights)


def _on_own_gpus(plan: RunPlan, footprint: Footprint, weights: float) -> Iterator[str]:
    settings, estimate, sampling = plan.config.generator, plan.layout.estimate, plan.config.sampling
    assert sampling
    taken = (SHARED_GPU_SHARE if settings.sleep else OWN_GPU_SHARE) * plan.hardware.memory
    free = settings.tensor_parallel * (taken - RUNTIME["cuda"]) - weights
    length = plan.example_lengths.longest_prompt + sampling.max_new_tokens
    rows = int(free / (footprint.placement.dtype.itemsize * footprint.anatomy.cached * length))
    server = f"A server on {settings.tensor_parallel} x GPU"
    if rows < 1:
        yield f"{server} has no room for the weights and a row of {length:,} tokens. Raise generator.tensor_parallel."
    else:
        yield f"{server} has room for about {rows:,} rows of {length:,} tokens."
    if settings.sleep and sum(estimate.roles.values()) + RUNTIME["cuda"] + taken > plan.hardware.memory:
        yield (
            f"Awake, it takes {taken / GIB:.1f} GiB of each GPU, more than the trainer's models leave. Give it GPUs of "
            "its own, or pass a lower --gpu-memory-utilization in generator.arguments."
        )
