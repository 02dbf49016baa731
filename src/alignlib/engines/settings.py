"""The `parallel` section, which says where the models run."""

from dataclasses import dataclass
from typing import Any, Literal

from alignlib.core.bounds import Count, Positive
from alignlib.core.errors import Problem
from alignlib.models.settings import Offload, Precision

LOAD_NAMES = ("experts/max_load", "experts/unused")
ROUTING_NAMES = ("router_loss", *LOAD_NAMES)  # the metrics of a mixture of experts
SPLITS = ("tensor_parallel", "pipeline", "sequence_parallel", "expert_parallel")


@dataclass
class ParallelSettings:
    devices: Count | None = None  # processes on this node; by default one per GPU
    zero_stage: Literal[0, 1, 2, 3, "auto"] | None = "auto"  # DeepSpeed's stage; null is plain torch
    tensor_parallel: Count = 1  # the ranks that share each layer
    pipeline: Count = 1  # the stages that the blocks are divided into
    sequence_parallel: Count = 1  # the ranks that share the tokens of each pass
    expert_parallel: Count = 1  # the ranks that share each layer's experts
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
        self._check_split()
        if self.zero_stage != "auto":
            check_offload("parallel", self.zero_stage, self.offload_optimizer, self.offload_params)
        if self.offload_params == "nvme" and self.gather_for_sampling is True:
            message = "Weights on NVMe cannot all be gathered. Use parallel.gather_for_sampling=auto."
            raise Problem("parallel.gather_for_sampling", message)

    @property
    def split(self) -> str:
        """The key that divides the model among ranks. Where none does, that of one whose size is 1."""
        return max(SPLITS, key=lambda name: getattr(self, name))

    @property
    def ways(self) -> int:
        """The ranks that the model is divided among."""
        return getattr(self, self.split)

    def _check_split(self) -> None:
        key, stage = f"parallel.{self.split}", self.zero_stage
        if others := [f"parallel.{name}" for name in SPLITS if name != self.split and getattr(self, name) > 1]:
            raise Problem(
                key,
                f"{key} cannot be combined with {others[0]}. "
                "Keep one, beside as high a parallel.zero_stage as it allows.",
                also=others,
            )
        if stage is None and (self.ways > 1 or self.deepspeed):
            key = "parallel.deepspeed" if self.deepspeed else key
            nearest = {"pipeline": "pp2", "sequence_parallel": "sp2", "expert_parallel": "ep2"}.get(self.split, "zero0")
            raise Problem(
                key, f"{key} needs a layout for several processes, and parallel=single is one. Use parallel={nearest}."
            )
        if self.devices and self.devices % self.ways:
            raise Problem(
                "parallel.devices",
                f"parallel.devices={self.devices} cannot be divided into groups of {key}={self.ways}. "
                f"Use parallel.devices={self.ways}.",
                also=[key],
            )
        if self.pipeline > 1:
            if stage not in (1, "auto"):
                raise Problem(
                    "parallel.zero_stage",
                    "A pipeline shards the optimizer's state, and no more. Set parallel.zero_stage=1.",
                    also=[key],
                )
            unfit = {"offload_optimizer": "none", "offload_params": "none", "offload_frozen": False, "deepspeed": None}
            for name, value in unfit.items():
                if getattr(self, name) != value:
                    raise Problem(
                        f"parallel.{name}",
                        f"A pipeline has no parallel.{name}. "
                        "Remove it and use more stages, or use parallel=zero3-offload.",
                        also=[key],
                    )
        if self.expert_parallel > 1 and stage in (0, 1):
            raise Problem("parallel.zero_stage", f"{key} needs ZeRO-2 or 3. Set parallel.zero_stage=2.", also=[key])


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
