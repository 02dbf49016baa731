"""DeepSpeed's settings for one role: ours, with the user's raw ones laid over them."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from deepspeed.accelerator import get_accelerator
from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.runtime.swap_tensor.aio_config import AIO_DEFAULT_DICT
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from omegaconf import OmegaConf
from pydantic import BaseModel, ValidationError

from alignlib.core.errors import UserError, suggest
from alignlib.core.trees import flatten
from alignlib.distributed.hardware import Hardware
from alignlib.engines.buckets import buckets_for
from alignlib.engines.placement import Placement
from alignlib.engines.settings import ParallelSettings
from alignlib.engines.tensor_parallel import TensorPlan
from alignlib.models.loading import ModelSpec

NO_CLIPPING = 1e30  # we clip; at 0 DeepSpeed would not always compute the norm
ALL_GATHER_BUCKET = 50_000_000  # elements; DeepSpeed's default reserves 2 GB for each trained role

# Settings that alignlib decides, and the key to use instead. A raw value may repeat ours, or say "auto".
OURS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens",
    "gradient_accumulation_steps": "train.micro_batch_tokens",
    "managed_gradient_accumulation": "train.micro_batch_tokens",
    "gradient_clipping": "optimizer.clip_norm",
    "optimizer": "optimizer.lr",
    "scheduler": "optimizer.schedule",
    "fp16": "parallel.precision",
    "bf16": "parallel.precision",
    "torch_autocast": "parallel.precision",
    "data_types": "parallel.precision",
    "tensor_parallel": "parallel.tensor_parallel",
    "expert_parallel": "parallel.expert_parallel",
    "sequence_parallel_size": "parallel.sequence_parallel",
    "pipeline": "parallel.pipeline",
    "activation_checkpointing": "model.gradient_checkpointing",
    "compile": "parallel.compile",
    "checkpoint": "checkpoint.every",
    "zero_force_ds_cpu_optimizer": "parallel.offload_optimizer",
    "zero_allow_untested_optimizer": "optimizer.name",
    "zero_optimization.stage": "parallel.zero_stage",
    **{
        f"zero_optimization.offload_optimizer.{key}": f"parallel.{ours}"
        for key, ours in (("device", "offload_optimizer"), ("nvme_path", "nvme_path"))
    },
    **{
        f"zero_optimization.offload_param.{key}": f"parallel.{ours}"
        for key, ours in (("device", "offload_params"), ("nvme_path", "nvme_path"))
    },
    **dict.fromkeys((f"zero_optimization.cpu_offload{end}" for end in ("", "_param")), "parallel.offload_optimizer"),
}
SECTIONS: dict[str, Any] = {
    "zero_optimization": DeepSpeedZeroConfig,
    "comms_logger": CommsLoggerConfig,
}
PLAIN = (
    "communication_data_type prescale_gradients gradient_predivide_factor disable_allgather steps_per_print "
    "wall_clock_breakdown memory_breakdown dump_state log_level"
)
# These update weights behind our optimizer's back, or hide the gradient's norm from it.
UNSUPPORTED = re.compile(
    r"zero_optimization\.(offload_optimizer\.(ratio|super_offload)|compute_grad_norm|(zen|re)flow.*)"
)
QUANTISED = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients")


def deepspeed_config(spec: ModelSpec, placement: Placement, raw: Mapping[str, Any], swap: Path) -> dict[str, Any]:
    """The config for `deepspeed.initialize`. `swap` is the folder for offload to NVMe."""
    config = _own_config(placement)
    if placement.tensor_parallel > 1:
        config["tensor_parallel"] = TensorPlan.of(spec.source).autotp_config(placement.tensor_parallel)
    zero, buckets = config["zero_optimization"], buckets_for(spec)
    zero |= {
        "reduce_bucket_size": buckets.reduce,
        "stage3_prefetch_bucket_size": buckets.prefetch,
        "stage3_max_reuse_distance": buckets.reuse_distance,
        "stage3_max_live_parameters": buckets.live,
    }
    for key in ("offload_optimizer", "offload_param"):
        if zero[key]["device"] == "nvme":
            zero[key]["nvme_path"] = str(swap)
    if placement.offload_params == "nvme":
        zero["offload_param"]["buffer_size"] = max(spec.source.weight_sizes) + 2**12
    merged: Any = OmegaConf.to_container(OmegaConf.merge(config, raw))
    for key in ("offload_optimizer", "offload_param"):
        if zero[key]["device"] == "none":
            del merged["zero_optimization"][key]
    if placement.stage != 3:  # ZeRO++ is for the roles that are sharded
        merged["zero_optimization"] |= dict.fromkeys(QUANTISED, False) | {"zero_hpz_partition_size": 1}
    if placement.stage != 2:
        merged["zero_optimization"]["overlap_comm"] = False
    return merged


def _own_config(placement: Placement) -> dict[str, Any]:
    on_gpu = get_accelerator().device_name() != "cpu"
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # unused: the planner sizes micro-batches
        "managed_gradient_accumulation": False,
        "gradient_clipping": NO_CLIPPING,
        "bf16": {"enabled": placement.precision == "bf16"},
        "fp16": {"enabled": placement.precision == "fp16", "loss_scale": 1},  # we scale the loss
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,  # `place` has refused those that shards would make wrong
        "zero_optimization": {
            "stage": placement.stage,
            "overlap_comm": False,
            "allgather_bucket_size": ALL_GATHER_BUCKET,
            "stage3_param_persistence_threshold": 0,
            "offload_optimizer": {"device": placement.offload_optimizer, "pin_memory": on_gpu},
            "offload_param": {
                "device": "none" if placement.is_offloaded else placement.offload_params,
                "pin_memory": on_gpu,
            },
        },
    }
    if placement.stage == 3 and not on_gpu:
        # Both spare a CPU copies. Flat buffers only save a GPU launches, and gloo scatters by reducing a whole clone.
        config["zero_optimization"] |= {"stage3_allgather_sequential": True, "reduce_scatter": False}
    if placement.precision != "fp32" and placement.stage in (2, 3):
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if placement.tensor_parallel > 1:
        config["tensor_parallel"] = {"autotp_size": placement.tensor_parallel}
    if placement.expert_parallel > 1:
        config["expert_parallel"] = {
            "enabled": True,
            "autoep_size": placement.expert_parallel,
            "use_grouped_mm": on_gpu and placement.precision == "bf16",
        }
    return config


def check_precision(placement: Placement) -> None:
    if placement.precision == "fp16" and not get_accelerator().is_fp16_supported():
        raise UserError("DeepSpeed cannot run fp16 on this device. Use parallel.precision=bf16.")


def raw_settings(run: ParallelSettings, policy: Placement, clip_norm: float, hardware: Hardware) -> dict[str, Any]:
    """The user's `parallel.deepspeed`, checked, and without the settings that only repeat ours."""
    given = _read(run.deepspeed) if isinstance(run.deepspeed, str) else run.deepspeed or {}
    ours = flatten(_own_config(policy)) | {"gradient_clipping": clip_norm, "fp16.loss_scale": 0}
    known = [*PLAIN.split(), *(f"aio.{key}" for key in AIO_DEFAULT_DICT)]
    known += [key for name, model in SECTIONS.items() for key in _fields(model, f"{name}.")]
    known = [key for key in known if not UNSUPPORTED.fullmatch(key)]
    kept, problems = OmegaConf.create(), []
    for key, value in flatten(given).items():
        if value == {}:
            continue
        owner = OURS.get(key) or OURS.get(key.partition(".")[0])
        if owner and value not in ("auto", ours.get(key, "auto")):
            problems.append(f"{key}={value} contradicts what alignlib sets. Remove it, and use {owner}.")
        elif not owner and key not in known:
            problems.append(
                f"{key} is not a DeepSpeed setting that alignlib can pass on. {suggest(key, [*known, *OURS])}"
            )
        elif not owner and value != "auto":
            OmegaConf.update(kept, key, value)
    raw: Any = OmegaConf.to_container(kept)
    problems = problems or list(_bad_values(raw, policy, hardware))
    if problems:
        raise UserError("\n".join(f"parallel.deepspeed: {problem}" for problem in problems))
    return raw


def _bad_values(raw: dict[str, Any], policy: Placement, hardware: Hardware) -> Iterator[str]:
    for name, model in SECTIONS.items():
        try:
            model(**raw.get(name, {}))
        except ValidationError as error:
            yield from (
                f"{'.'.join([name, *map(str, problem['loc'])])}: {problem['msg']}." for problem in error.errors()
            )
            return
    zero = DeepSpeedZeroConfig(**raw.get("zero_optimization", {}))
    group = zero.zero_hpz_partition_size
    if raw.get("zero_optimization", {}).get("overlap_comm") and policy.stage != 2:
        yield "overlap_comm needs stage 2, as the number of micro-batches varies. Remove it, or use parallel=zero2."
    if (group > 1 or any(getattr(zero, key) for key in QUANTISED)) and policy.stage != 3:
        yield "ZeRO++ is part of stage 3. Use parallel=zero3."
    if group > 1 and (hardware.devices % group or policy.tensor_parallel > 1):
        yield f"zero_hpz_partition_size={group} must divide the {hardware.devices} ranks, with no tensor parallelism."
    if hardware.device_type == "cpu":
        yield from (f"{key} needs a GPU. Remove it." for key in QUANTISED if getattr(zero, key))


def _read(path: str) -> dict[str, Any]:
    try:
        settings = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"parallel.deepspeed: {path} cannot be read as JSON: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"parallel.deepspeed: {path} must hold one JSON object.")
    return settings


def _fields(model: Any, prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
        yield from _fields(inner, f"{prefix}{name}.") if inner else [f"{prefix}{field.alias or name}"]
