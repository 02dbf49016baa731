"""DeepSpeed at ZeRO stages 0 to 3."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.utils import clip_grad_norm_
from torch import Tensor
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from alignlib.core.ranks import Ranks
from alignlib.engines.optimizer import build_optimizer
from alignlib.engines.settings import OptimizerSettings
from alignlib.models.loading import Blueprint, load_network
from alignlib.models.network import Result
from alignlib.models.sampler import Call

NO_CLIPPING = 1e30  # rather than 0, at which DeepSpeed does not always compute the norm


def deepspeed_config(stage: int, settings: OptimizerSettings | None) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # unused: the planner sizes micro-batches
        "managed_gradient_accumulation": False,
        "gradient_clipping": (settings and settings.clip_norm) or NO_CLIPPING,
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": False,
            "reduce_bucket_size": 50_000_000,
            "allgather_bucket_size": 50_000_000,
            "stage3_param_persistence_threshold": 0,
        },
    }


class DeepSpeedEngine:
    def __init__(self, blueprint: Blueprint, settings: OptimizerSettings | None, ranks: Ranks, stage: int) -> None:
        self.ranks, self.stage, self.in_step = ranks, stage, stage >= 2
        _connect(ranks)
        config = deepspeed_config(stage, settings)
        with _loading_into_shards(config):
            self.network, new = load_network(blueprint, torch.float32)
        with deepspeed.zero.GatheredParameters(new, modifier_rank=0):
            for weight in new:
                torch.nn.init.zeros_(weight)
        self.network.requires_grad_(settings is not None)
        optimizer = None
        if settings:
            self.lr = settings.lr
            self.optimizer = optimizer = build_optimizer(settings, self.network.parameters())
            self._update = optimizer.step
        self.engine = deepspeed.initialize(model=self.network, optimizer=optimizer, config=config)[0]
        self.engine.clip_fp32_gradients = self._clip_and_keep_norm

    def run(self, work: Callable[[], Result]) -> Result:
        return self.engine(work)

    @contextmanager
    def decoding(self) -> Iterator[Call]:
        if self.stage < 3:
            yield lambda work: work()
            return
        with self._gathered(), _without_hooks(self.network):
            yield lambda work: work()

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        with deepspeed.zero.GatheredParameters(list(self.network.parameters())):
            yield

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.ranks.size, scale_wrt_gas=False)  # DeepSpeed averages over ranks

    def step(self, lr_factor: float, allow: Callable[[], bool]) -> float:
        """DeepSpeed has no way to discard a gradient, so its step always runs, with a gate on the optimizer inside."""
        verdict: list[bool] = []

        def gated_update() -> None:
            if not verdict:  # ZeRO calls once per group of weights
                verdict.append(math.isfinite(self._norm()) and allow())
            if verdict[0]:
                self._update()

        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * lr_factor
        self.optimizer.step = gated_update  # type: ignore[assignment, method-assign]
        self.engine.step()
        return self._norm() if verdict else math.inf

    def _norm(self) -> float:
        return float(
            getattr(self.engine.optimizer, "_global_grad_norm", None) or self.engine.get_global_grad_norm() or 0
        )

    def _clip_and_keep_norm(self) -> None:
        """Stage 0 in fp32 forgets the norm that it clips by."""
        engine = self.engine
        engine._global_grad_norm = clip_grad_norm_(
            self.network.parameters(), engine.gradient_clipping(), mpu=engine.mpu
        )

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.network.named_parameters():
            whole = deepspeed.utils.safe_get_full_fp32_param(weight)
            yield name, (weight if whole is None else whole).detach().to("cpu", copy=True)


def _connect(ranks: Ranks) -> None:
    # This optional shortcut for CPUs would need a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    ranks.connect()
    deepspeed.init_distributed(auto_mpi_discovery=False)


@contextmanager
def _loading_into_shards(config: dict[str, Any]) -> Iterator[None]:
    """While this object lives, transformers builds a ZeRO-3 model partitioned from the start."""
    switch = HfDeepSpeedConfig(config)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del switch


@contextmanager
def _without_hooks(network: torch.nn.Module) -> Iterator[None]:
    """ZeRO-3's hooks communicate even over gathered weights, and ranks that stop at different tokens would hang."""
    saved = [(module, module._forward_pre_hooks, module._forward_hooks) for module in network.modules()]
    for module, _, _ in saved:
        module._forward_pre_hooks, module._forward_hooks = OrderedDict(), OrderedDict()
    try:
        yield
    finally:
        for module, before, after in saved:
            module._forward_pre_hooks, module._forward_hooks = before, after
