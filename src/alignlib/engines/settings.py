"""The `parallel` section, which says where the models run."""

from dataclasses import dataclass
from typing import Any, Literal

from alignlib.core.bounds import Count, Positive
from alignlib.core.errors import Problem
from alignlib.models.settings import Offload, Precision

LOAD_NAMES = ("experts/max_load", "experts/unused")
ROUTING_NAMES = ("router_loss", *LOAD_NAMES)  # the metrics of a mixture of experts


@dataclass
class ParallelSettings:
    devices: Count | None = None  # processes on this node; by default one per GPU
    zero_stage: Literal[0, 1, 2, 3, "auto"] | None = "auto"  # DeepSpeed's stage; null is plain torch
    tensor_parallel: Count = 1  # the ranks that share each layer
    precision: Precision = "auto"  # auto: bf16 on a GPU that has it, otherwise fp32
    offload_optimizer: Offload = "none"
    offload_params: Offload = "none"
    offload_frozen: bool = False  # frozen roles wait on the CPU between uses
    nvme_path: str | None = None  # by default the system's temporary folder
    gather_for_sampling: bool | Literal["auto"] = "auto"  # under ZeRO-3; auto: when the weights fit
    max_memory_gb: Positive | None = None  # of one device, in GiB
    compile: bool = False
    gpu_kernels: bool = True  # FlexAttention and the compiled decoding step, each once it has passed its check
    deepspeed: dict[str, Any] | str | None = None  # raw settings, or the JSON file that holds them

    def __post_init__(self) -> None:
        if self.zero_stage is None and (self.devices or 1) > 1:
            message = f"parallel=single is one process. For {self.devices} devices use parallel=zero2."
            raise Problem("parallel.devices", message, also=["parallel.zero_stage"])
        if self.zero_stage is None and (self.tensor_parallel > 1 or self.deepspeed):
            key = "parallel.deepspeed" if self.deepspeed else "parallel.tensor_parallel"
            raise Problem(key, f"{key} needs DeepSpeed, which parallel=single does not use. Use parallel=zero0.")
        if self.devices and self.devices % self.tensor_parallel:
            raise Problem(
                "parallel.devices",
                f"parallel.devices={self.devices} cannot be divided into groups of parallel.tensor_parallel="
                f"{self.tensor_parallel}. Use parallel.devices={self.tensor_parallel}.",
                also=["parallel.tensor_parallel"],
            )
        if self.zero_stage != "auto":
            check_offload("parallel", self.zero_stage, self.offload_optimizer, self.offload_params)
        if self.offload_params == "nvme" and self.gather_for_sampling is True:
            message = "Weights on NVMe cannot all be gathered. Use parallel.gather_for_sampling=auto."
            raise Problem("parallel.gather_for_sampling", message)


def check_offload(section: str, stage: int | None, optimizer: str, params: str) -> None:
    """Refuses an offload that this ZeRO stage does not have. `section` is `parallel` or a role's."""
    for name, device, least in (("optimizer", optimizer, 3 if optimizer == "nvme" else 1), ("params", params, 3)):
        if device != "none" and (stage or 0) < least:
            key, stages = f"{section}.offload_{name}", "3" if least == 3 else f"{least} or higher"
            raise Problem(
                key,
                f"{key}={device} needs ZeRO stage {stages}. Set {section}.zero_stage={least}, or {key}=none.",
                also=[f"{section}.zero_stage"],
            )
    if params == "nvme" and optimizer == "none":
        raise Problem(
            f"{section}.offload_params",
            f"{section}.offload_params=nvme needs the optimizer offloaded too. Set {section}.offload_optimizer=nvme.",
        )
