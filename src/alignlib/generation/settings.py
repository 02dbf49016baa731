"""The `generator` section: what samples, and for vLLM, where its servers run."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator

from alignlib.core.bounds import Count, Natural, Positive, Texts
from alignlib.core.errors import Problem

SYNC_NAMES = ("seconds/syncing", "mismatch/probe")  # the metrics of a step that gave vLLM new weights

_AsText = BeforeValidator(lambda values: list(map(str, values)) if isinstance(values, list) else values)


@dataclass
class GeneratorSettings:
    """The keys of `generator`. All but `name` and `lag` are for vLLM."""

    name: Literal["local", "vllm"] = "local"
    lag: Natural = 0  # step n learns from samples of the weights after step n - 1 - lag

    url: Texts = field(default_factory=list)  # of your servers; by default the run has its own
    token_variable: str | None = None  # the environment variable that holds their API key
    replace_model: bool = False  # load the policy into your servers even if they were started on another model

    command: str = "vllm"  # the program that the run's own servers start with
    arguments: Annotated[list[str], _AsText] = field(default_factory=list)  # more flags for `vllm serve`
    devices: Count | list[Natural] | None = None  # their GPUs: how many of the last, or which; by default one server's
    tensor_parallel: Count = 1  # the GPUs of each server

    sleep: bool = False  # the servers share the trainer's GPUs, and free them between rollouts
    sync: Literal["folder", "nccl"] = "folder"  # how the weights reach the servers
    folder: str | None = None  # where they are written for that; by default in the run's folder
    merge_lora: bool = False  # send whole weights under LoRA too, and not the adapter alone
    tolerance: Positive | None = None  # the probe's largest mean gap, in nats; by default it follows the precision

    concurrency: Count = 256  # the most requests that wait on one server
    timeout: Positive = 1800.0  # the seconds that one response, one load of weights or a server's start may take
    max_downtime: Positive = 600.0  # the seconds that a server may fail for, before the run saves and stops

    def __post_init__(self) -> None:
        if isinstance(self.devices, list) and not 0 < len(self.devices) == len(set(self.devices)):
            raise Problem("generator.devices", "generator.devices must be a number of GPUs, or list each GPU once.")
        if self.devices and self._device_count % self.tensor_parallel:
            raise Problem(
                "generator.devices",
                f"generator.tensor_parallel={self.tensor_parallel} must divide the {self._device_count} of "
                "generator.devices.",
                also=["generator.tensor_parallel"],
            )

    @property
    def starts_servers(self) -> bool:
        return self.name == "vllm" and not self.url

    @property
    def _device_count(self) -> int:
        return len(self.devices) if isinstance(self.devices, list) else self.devices or self.tensor_parallel

    def gpus_for_trainer(self, gpus: int) -> int:
        """How many of a node's `gpus` the trainer may have. It takes the first ones."""
        if not (gpus and self.starts_servers) or self.sleep:
            return gpus
        left = min(self.devices) if isinstance(self.devices, list) else gpus - self._device_count
        if left < 1:
            raise Problem(
                "generator.devices",
                f"generator.devices leaves the trainer none of this node's {gpus} GPUs, of which it takes the first. "
                "Give vLLM fewer or later ones, or share them with generator.sleep=true.",
            )
        return min(left, gpus)

    def devices_of_servers(self, gpus: int, ranks: int) -> list[list[int]]:
        """Each own server's indices into a node's `gpus`, beside so many `ranks`. On a CPU only their number counts."""
        if isinstance(self.devices, list):
            chosen = self.devices
        elif self.sleep or not gpus:
            shared = max(ranks - ranks % self.tensor_parallel, self.tensor_parallel)
            chosen = list(range(self.devices or (shared if gpus else self.tensor_parallel)))
        else:
            chosen = list(range(gpus - self._device_count, gpus))
        if gpus and not 0 <= min(chosen) <= max(chosen) < gpus:
            raise Problem("generator.devices", f"generator.devices asks for more than this node's {gpus} GPUs.")
        if gpus and ranks > self.gpus_for_trainer(gpus):
            raise Problem(
                "generator.devices",
                f"The trainer has the first {ranks} of this node's {gpus} GPUs, and generator.devices needs some of "
                "them. Lower parallel.devices, or share them with generator.sleep=true.",
            )
        return [chosen[at : at + self.tensor_parallel] for at in range(0, len(chosen), self.tensor_parallel)]
