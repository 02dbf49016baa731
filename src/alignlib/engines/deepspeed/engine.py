"""DeepSpeed: ZeRO stages 0 to 3, offload, and tensor and expert parallelism."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.utils import clip_grad_norm_
from deepspeed.utils import groups
from torch import Tensor

from alignlib.distributed.ranks import Ranks
from alignlib.engines.deepspeed.config import NO_CLIPPING
from alignlib.engines.deepspeed.connecting import connect, forget_other_groups
from alignlib.engines.deepspeed.experts import replacements, watch_new_routers
from alignlib.engines.deepspeed.loading import freeing_replaced_shards, load_for_deepspeed, showing_adapted_layers
from alignlib.engines.deepspeed.traces import Traces
from alignlib.engines.deepspeed.whole_layers import gather_layers_whole, mark_separate_experts
from alignlib.engines.engine import Decide, Engine, Weights
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.placement import Placement
from alignlib.engines.stepping import apply, build_optimizer, members
from alignlib.engines.tensor_parallel import TensorPlan
from alignlib.models.classes import towers_of
from alignlib.models.loading import ModelSpec
from alignlib.models.network import Result


class DeepSpeedEngine(Engine):
    """Holds a model through `deepspeed.initialize`. Every use of DeepSpeed's private parts is in this folder."""

    def __init__(
        self,
        spec: ModelSpec,
        placement: Placement,
        settings: OptimizerSettings | None,
        ranks: Ranks,
        config: dict[str, Any],
        may_gather: Callable[[float], bool],
    ) -> None:
        """`may_gather` says, alike on every rank, whether so many bytes of weights may be gathered for sampling."""
        super().__init__(spec, placement, ranks)
        self.ranks, self.may_gather = ranks, may_gather
        self.ways, self._linked = placement.tensor_parallel, False
        connect(ranks)
        forget_other_groups(self.ways)
        self.network = load_for_deepspeed(spec, placement, ranks.device, config)
        if placement.stage == 3:
            mark_separate_experts(self.network)
        self.plan = TensorPlan.of(spec.source) if self.ways > 1 else None
        loaded: dict[str, Tensor] = dict(self.network.named_parameters())
        self.shapes = {
            name: getattr(weight, "ds_shape", weight.shape) for name, weight in self.network.trained_weights().items()
        }
        given: list[Tensor] = []

        def new_optimizer(settings: OptimizerSettings, _: object) -> torch.optim.Optimizer:
            """DeepSpeed calls this after AutoTP and AutoEP, which replace the weights that they split."""
            self._find_weights(loaded)
            self.optimizer = build_optimizer(settings, spec, self.network.trained_weights())
            # At stage 0, `initialize` would take a step of its own.
            self.optimizer.step = lambda: None  # type: ignore[assignment, method-assign, misc]
            given.extend(members(self.optimizer))
            return self.optimizer

        optimizer = partial(new_optimizer, settings) if settings else None
        with freeing_replaced_shards(), showing_adapted_layers(self.network):
            self.engine = deepspeed.initialize(model=self.network, optimizer=optimizer, config=config)[0]
        if not settings:
            self._find_weights(loaded)
        if placement.expert_parallel > 1:
            watch_new_routers(self.network)
        self.engine.clip_fp32_gradients = self._keep_norm
        if placement.stage == 3:
            gather_layers_whole(self.network)
        self.traces = Traces(self.engine, self.network) if placement.stage == 3 else None
        if self.ways > 1:
            self.engine.first_dataloader_check.remove()  # it would pickle our `work`
        # At stage 0 the optimizer holds each weight itself, or in half precision an fp32 master in its place.
        has_masters = settings and placement.stage == 0
        self.masters = dict(zip(given, members(self.optimizer), strict=True)) if has_masters else {}

    def _find_weights(self, loaded: dict[str, Tensor]) -> None:
        """Finds what now stands for each weight that was `loaded`, and lets go of those. Frozen ones stay frozen."""
        if self.plan:  # AutoTP keeps the names
            loaded |= {name: self.network.get_parameter(name) for name in loaded}
        self._replaced = replacements(self.network, loaded, self.placement.expert_parallel)
        loaded.clear()
        for name, replaced in self._replaced.items():
            for weight in replaced.parts:
                weight.requires_grad_(name in self.shapes)

    def run(self, work: Callable[[], Result]) -> Result:
        if self.traces:
            self.traces.choose(work)
        return self.engine(work)

    @contextmanager
    def decoding(self) -> Iterator[bool]:
        weights = list(self.network.parameters())
        are_own = self.placement.expert_parallel == 1  # otherwise every pass trades tokens with the other ranks
        if not self.traces:  # the weights are whole
            yield are_own
        elif self.placement.offload_params != "nvme" and self.may_gather(sum(w.ds_numel * w.itemsize for w in weights)):  # type: ignore[attr-defined]
            with _gathered([self.network]):
                yield are_own
        else:
            # Only a rank that reads a prompt with an image runs the tower, so that alone is gathered.
            with self.traces.decoding(), _gathered(list(towers_of(self.network.model).values())):
                yield False

    def _backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over the replicas, and we want their sum. It takes the ranks that split a pass's tokens
        # for replicas too, and each of those has the whole loss.
        self.engine.backward(loss * self.mesh.data_size, scale_wrt_gas=False)

    def step(self, decide: Decide) -> None:
        """DeepSpeed cannot discard a gradient. So its step always runs, and a gate replaces the optimizer's own."""
        verdict: list[float | None] = []

        def gate() -> None:
            if not verdict:  # ZeRO calls once per group of weights
                norm = float(self.engine.optimizer._global_grad_norm)
                verdict.append(decide(norm) if math.isfinite(norm) else None)
            apply(self.optimizer, verdict[0])

        self.optimizer.step = gate  # type: ignore[assignment, method-assign]
        self.engine.step()
        if verdict and self.placement.stage in (1, 2) and not self._linked:
            # DeepSpeed links weights to their moments after the first group's update, when the others have none yet.
            self.engine.optimizer._hp_optimizer_states_linked = False
            self.engine.optimizer._lazy_init_hp_params_optimizer_state()
            self._linked = True

    def _keep_norm(self) -> None:
        """Keeps the gradient's norm where the other stages do. Stage 0 in fp32 would compute it and forget it."""
        norm = clip_grad_norm_(self.network.parameters(), NO_CLIPPING, mpu=self.engine.mpu)
        self.engine.optimizer._global_grad_norm = norm

    def close(self) -> None:
        self.engine.destroy()
        del self.engine, self.network, self.traces

    def gather(self, name: str, slot: str) -> Tensor:
        value = self._replaced[name].joined(partial(self._whole, slot))
        if self.plan:
            value = self.plan.join(name, value, groups.get_tensor_model_parallel_group())
        return value.detach()

    def write(self, name: str, slot: str, whole: Tensor) -> None:
        for weight, value in self._replaced[name].divided(self._own_part(name, whole)):
            self._set(weight, slot, value)

    def load_weights(self, weights: Weights) -> None:
        for name, whole in weights:
            for weight, value in self._replaced[name].divided(self._own_part(name, whole)):
                with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
                    weight.data.copy_(value)

    def _whole(self, slot: str, weight: Tensor) -> Tensor:
        if self.placement.stage == 0:
            return self._unsharded(weight, slot)
        if slot == "weight":
            return deepspeed.utils.safe_get_full_fp32_param(weight)
        return deepspeed.utils.safe_get_full_optimizer_state(weight, slot)

    def _set(self, weight: Any, slot: str, value: Tensor) -> None:
        if self.placement.stage == 0:
            self._unsharded(weight, slot).copy_(value)
            return
        set_weight = deepspeed.utils.safe_set_full_fp32_param
        set_state = deepspeed.utils.safe_set_full_optimizer_state
        if self.placement.stage == 3:
            # The calls for whole values fail where the ranks do not divide a weight evenly.
            set_weight = deepspeed.utils.safe_set_local_fp32_param
            set_state = deepspeed.utils.safe_set_local_optimizer_state
            size, index = weight.ds_tensor.ds_numel, torch.distributed.get_rank(weight.ds_process_group)
            shard = value.flatten()[index * size : (index + 1) * size]
            value = torch.nn.functional.pad(shard, (0, size - len(shard)))
        if slot == "weight":
            set_weight(weight, value)
        else:
            set_state(weight, value, slot)

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        return self.plan.own_part(name, whole, groups.get_tensor_model_parallel_group()) if self.plan else whole

    def _unsharded(self, weight: Tensor, slot: str) -> Tensor:
        master = self.masters[weight]
        return master.data if slot == "weight" else self.optimizer.state[master][slot]


@contextmanager
def _gathered(modules: list[torch.nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(_without_hooks(module))
            for weight in module.parameters():  # all at once would pass through a second copy of the model
                stack.enter_context(deepspeed.zero.GatheredParameters([weight]))
        yield


@contextmanager
def _without_hooks(network: torch.nn.Module) -> Iterator[None]:
    """Removes ZeRO-3's hooks. They communicate even over gathered weights, so ranks that stop apart would hang."""
    saved = [(module, module._forward_pre_hooks, module._forward_hooks) for module in network.modules()]
    for module, _, _ in saved:
        module._forward_pre_hooks, module._forward_hooks = OrderedDict(), OrderedDict()
    try:
        yield
    finally:
        for module, before, after in saved:
            module._forward_pre_hooks, module._forward_hooks = before, after
