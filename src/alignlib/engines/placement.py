"""Where each role's weights live. A combination that cannot work is refused here, before anything loads."""

import ctypes.util
import importlib.util
import shutil
from dataclasses import dataclass, replace

import torch

from alignlib.core.errors import UserError
from alignlib.distributed.hardware import Hardware
from alignlib.engines.settings import ParallelSettings, check_offload
from alignlib.engines.splits import objection
from alignlib.engines.tensor_parallel import check_splittable
from alignlib.models.loading import ModelSpec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Placement:
    """How one role's weights are held. `place` makes it from the role's and the run's settings."""

    stage: int | None  # None is plain torch
    precision: str
    tensor_parallel: int
    offload_optimizer: str
    offload_params: str
    pipeline: int = 1
    sequence_parallel: int = 1
    expert_parallel: int = 1

    @property
    def is_in_lockstep(self) -> bool:
        """Whether every pass exchanges something among all ranks, so that each must run as many."""
        return self.stage == 3 or self.expert_parallel > 1

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_offloaded(self) -> bool:
        """Whether it is a frozen, unsharded model that waits on the CPU, and moves to its device for each use."""
        return self.offload_params == "cpu" and self.stage != 3

    def __str__(self) -> str:
        parts = ["plain torch" if self.stage is None else f"ZeRO-{self.stage}", self.precision]
        if self.tensor_parallel > 1:
            parts.append(f"split {self.tensor_parallel} ways")
        if self.pipeline > 1:
            parts.append(f"{self.pipeline} stages")
        for what, ways in (("tokens", self.sequence_parallel), ("experts", self.expert_parallel)):
            if ways > 1:
                parts.append(f"{what} split {ways} ways")
        if self.offload_optimizer != "none":
            parts.append(f"optimizer on {self.offload_optimizer}")
        if self.offload_params != "none":
            parts.append(f"weights on {self.offload_params}")
        return ", ".join(parts)


def place(spec: ModelSpec, run: ParallelSettings, hardware: Hardware) -> Placement:
    """A role's placement, by its own settings and otherwise the run's, whose stage must no longer be `auto`."""
    source, trained = spec.source, spec.trained if spec.learns else None
    key, own = source.key, source.settings
    assert run.zero_stage != "auto"
    stage: int | None = run.zero_stage if own.zero_stage is None else own.zero_stage
    ways = getattr(own, "tensor_parallel", None) or run.tensor_parallel
    params = own.offload_params or run.offload_params
    optimizer = (trained.offload_optimizer or run.offload_optimizer) if trained else "none"
    if trained:
        check_offload(key, stage, optimizer, params)
        if spec.whole_weights_for and (stage or ways > 1):
            raise UserError(
                f"{spec.whole_weights_for} needs each weight whole, and would be wrong on the pieces that "
                f"{'tensor parallelism' if ways > 1 else f'ZeRO-{stage}'} gives it. Use parallel=zero0, or adamw."
            )
    else:
        if own.zero_stage in (1, 2) and not spec.trained:
            raise UserError(
                f"{key}.zero_stage={stage} shards only what training needs, and {key} is frozen. Use 0 or 3."
            )
        if ways != run.tensor_parallel and own.zero_stage == 3:
            raise UserError(
                f"{key} cannot be both kept whole and sharded in a tensor-parallel run. Set {key}.zero_stage=0."
            )
        if stage != 3 or ways != run.tensor_parallel:
            stage = 0 if ways > 1 else None
        if params == "nvme" and stage != 3:
            raise UserError(f"{key}: weights go to NVMe only at ZeRO stage 3. Set {key}.offload_params=cpu.")
        if own.offload_params is None and params == "none" and run.offload_frozen:
            params = "cpu"
    placement = Placement(stage, _precision(own.precision or run.precision, hardware), ways, optimizer, params)
    if ways > 1:
        check_splittable(source, ways, frozen=not trained)
    if run.ways > run.tensor_parallel:
        placement = _with_split(spec, placement, run)
    if stage in (2, 3) and not source.architecture.pads:
        raise UserError(
            f"{key}: {source.path} must run one row at a time, which ZeRO-{stage} cannot. Use parallel=zero1."
        )
    if own.quantization != "none":
        _check_quantization(spec, placement)
    return placement


def _with_split(spec: ModelSpec, placement: Placement, run: ParallelSettings) -> Placement:
    """The placement in a run that splits blocks, tokens or experts. Another role than the policy may stay whole."""
    key, own = spec.source.key, spec.source.settings
    if run.pipeline > 1:
        offloads = ("cpu", "nvme")
        stages = (0, 2, 3) if spec.learns else (2, 3)
        for name, unfit in {"zero_stage": stages, "offload_params": offloads, "offload_optimizer": offloads}.items():
            if getattr(own, name, None) in unfit:
                fix = "Remove it, or use parallel=zero3."
                raise UserError(f"{key}.{name} cannot be combined with parallel.pipeline. {fix}")
    if getattr(own, "tensor_parallel", None) == 1 or (run.expert_parallel > 1 and not spec.learns):
        return placement
    if run.expert_parallel > 1 and placement.stage not in (2, 3):
        raise UserError(f"parallel.expert_parallel needs ZeRO-2 or 3. Set {key}.zero_stage=2.")
    if not (reason := objection(spec.source, run.split, run.ways)):
        return replace(placement, **{run.split: run.ways})  # type: ignore[arg-type]
    if key == "model":
        raise UserError(f"parallel.{run.split} cannot split {spec.source.path}, since {reason}. Use parallel=zero3.")
    return placement


def _precision(asked: str, hardware: Hardware) -> str:
    if asked == "auto":
        return "bf16" if hardware.has_bf16 else "fp32"
    if asked == "bf16" and hardware.device_type == "cuda" and not hardware.has_bf16:
        raise UserError("This GPU has no bf16. Use parallel.precision=fp16.")
    return asked


def _check_quantization(spec: ModelSpec, placement: Placement) -> None:
    key = spec.source.key
    if placement.stage == 3:
        raise UserError(f"{key}: quantised weights cannot be sharded. Set {key}.zero_stage={2 if spec.trained else 0}.")
    if placement.tensor_parallel > 1:
        raise UserError(f"{key}: quantised weights cannot be split. Set {key}.tensor_parallel=1.")
    if placement.is_offloaded:
        raise UserError(f"{key}: quantised weights cannot be moved between devices. Set {key}.offload_params=none.")


def has_libaio() -> bool:
    return bool(ctypes.util.find_library("aio") or ctypes.util.find_library("aio1t64"))


def check_machine(spec: ModelSpec, placement: Placement, run: ParallelSettings, hardware: Hardware) -> None:
    """Refuses a placement that needs a library or a compiler which this machine lacks."""
    source = spec.source
    if source.settings.quantization != "none" and not importlib.util.find_spec("bitsandbytes"):
        raise UserError(f"{source.key}.quantization needs bitsandbytes. Install it with `pip install bitsandbytes`.")
    if "nvme" in (placement.offload_optimizer, placement.offload_params):
        if not has_libaio():
            raise UserError(
                "Offload to NVMe needs libaio: install libaio-dev or libaio-devel. Or use parallel=zero3-offload."
            )
        if not shutil.which("c++"):
            raise UserError(
                "Offload to NVMe needs a C++ compiler for DeepSpeed's reader. Or use parallel=zero3-offload."
            )
    if run.compile and hardware.device_type == "cpu" and not shutil.which("c++"):
        raise UserError("parallel.compile needs a C++ compiler on a CPU. Install one, or set parallel.compile=false.")
