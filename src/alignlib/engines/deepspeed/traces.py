"""ZeRO-3's traces: the order in which a pass uses the weights, from which it prefetches them.

DeepSpeed keeps one trace for a model, and drops it whenever a pass differs from the last. Our roles alternate between
kinds of pass, such as scoring and updating, so each kind gets a trace of its own.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator, iter_params

from alignlib.models.network import Network


class Traces:
    """One of DeepSpeed's coordinators, which holds a trace, for each kind of pass over a sharded network."""

    def __init__(self, engine: Any, network: Network) -> None:
        self._network = network
        self._modules = list(network.modules())
        self._offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)  # a frozen role has only this
        self._coordinators: dict[Hashable, Any] = {}
        self._is_decoding = False

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Gives all passes one kind, since one rank may read a prompt while another decodes and a third is idle."""
        self._is_decoding = True
        try:
            yield
        finally:
            self._is_decoding = False

    def choose(self, work: Callable[[], Any]) -> None:
        """Has the next pass, which will run `work`, follow the trace of its kind. Every rank chooses alike."""
        # A weight that is read outside its own module, as the head is, joins the trace of every later pass.
        borrowed = sum(len(getattr(module, "_external_params", ())) for module in self._modules)
        code = "decoding" if self._is_decoding else _code_of(work)
        kind = (code, torch.is_grad_enabled(), self._network.route, borrowed)
        if kind not in self._coordinators:
            self._coordinators[kind] = self._new_coordinator()
        self._offload.param_coordinator = self._coordinators[kind]

    def _new_coordinator(self) -> Any:
        offload = self._offload
        return _Coordinator(
            prefetch_bucket_sz=offload._prefetch_bucket_sz,
            max_reuse_distance_in_numel=offload._max_reuse_distance_in_numel,
            max_available_parameters_in_numel=offload._max_available_parameters_in_numel,
            allgather_stream=offload._DeepSpeedZeRoOffload__allgather_stream,
            inflight_param_registry=self._network.ds_inflight_param_registry,
            prefetch_nvme=offload.offload_device == "nvme",
            timers=offload.timers,
            zero_quantized_weights=offload.zero_quantized_weights,
            zero_quantized_nontrainable_weights=offload.zero_quantized_nontrainable_weights,
            fast_sharding_for_leaf_module=offload.fast_sharding_for_leaf_module,
            log_trace_cache_warnings=offload.log_trace_cache_warnings,
        )


class _Coordinator(PartitionedParameterCoordinator):
    """Keeps a checkpointed block's frozen weights from their second forward pass until their backward pass.

    DeepSpeed releases them as soon as the block's last layer is done, and then waits for each to be gathered again.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._used_in_backward: set[Any] = set()

    def fetch_sub_module(self, current_submodule: Any, forward: bool) -> None:
        if not forward and self.is_record_trace():
            self._used_in_backward.update(iter_params(current_submodule))
        super().fetch_sub_module(current_submodule, forward)

    def release_sub_module(self, submodule: Any, forward: bool = False) -> None:
        if not forward and self.is_complete_trace():
            for weight in submodule.ds_recompute_parameters & self._used_in_backward:
                submodule.ds_recompute_parameters.remove(weight)  # its own layer will release it
                weight.ds_active_sub_modules.discard(submodule.ds_id)
        super().release_sub_module(submodule, forward)


def _code_of(work: Any) -> Hashable:
    """What a callable runs, with the losses that it was given, whatever its data."""
    if isinstance(work, partial):
        return tuple(filter(None, map(_code_of, (work.func, *work.args))))
    if isinstance(work, list) and all(map(callable, work)):
        return tuple(map(_code_of, work))
    if not callable(work):
        return None
    return getattr(work, "__code__", None) or type(work).__qualname__
