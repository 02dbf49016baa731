"""Loading a model straight into shards, so that no rank ever holds all of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.utils import is_zero_param
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from alignlib.engines.placement import Placement
from alignlib.engines.tensor_parallel import TensorPlan
from alignlib.models.loading import ModelSpec, load_network
from alignlib.models.network import Network


def load_for_deepspeed(spec: ModelSpec, placement: Placement, device: torch.device, config: dict[str, Any]) -> Network:
    """The network to give to `deepspeed.initialize`, with `config`.

    Under tensor parallelism it loads as ZeRO-3 shards at every stage. AutoTP then gathers one layer at a time, keeps
    this rank's part, and leaves an ordinary model, which ZeRO shards as its stage asks.
    """
    splits = placement.tensor_parallel > 1
    if splits:
        kept = ("train_micro_batch_size_per_gpu", "bf16", "fp16")
        config = {key: config[key] for key in kept} | {"zero_optimization": {"stage": 3}}
    writable = partial(deepspeed.zero.GatheredParameters, modifier_rank=0)
    with _loading_into_shards(config), _tying_by_whole_weights():
        network = load_network(spec, placement.dtype, device, writable)
    if splits:
        _gather_unsplit_weights(network, TensorPlan.of(spec.source))
    return network


@contextmanager
def freeing_replaced_shards() -> Iterator[None]:
    """Frees a weight's shard once AutoTP has replaced the weight. It would keep them all until it has finished."""

    def free(module: nn.Module, name: str, replacement: nn.Parameter) -> None:
        replaced: Any = module._parameters.get(name)
        if is_zero_param(replaced) and replaced is not replacement:
            replaced.ds_tensor = None

    with nn.modules.module.register_module_parameter_registration_hook(free):
        yield


@contextmanager
def showing_adapted_layers(network: Network) -> Iterator[None]:
    """Lets AutoTP look inside peft's layers. Each offers its base's `weight`, and so would pass for a linear layer."""
    if not network.adapter:
        yield
        return
    from peft.tuners.tuners_utils import BaseTunerLayer

    weight = BaseTunerLayer.weight
    del BaseTunerLayer.weight
    try:
        yield
    finally:
        BaseTunerLayer.weight = weight


@contextmanager
def _loading_into_shards(config: dict[str, Any]) -> Iterator[None]:
    """Has transformers build a ZeRO-3 model partitioned from the start, which it does while `switch` lives."""
    switch = HfDeepSpeedConfig(config)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del switch


@contextmanager
def _tying_by_whole_weights() -> Iterator[None]:
    """Gathers the weights that transformers may tie, while it decides.

    A checkpoint may have a head of its own although its config says tied, as flan-T5's does. transformers tells by
    comparing the weights, and sharded weights are all empty, so it would discard that head.
    """
    tie = PreTrainedModel.tie_weights

    def tie_gathered(model: Any, missing_keys: set[str] | None = None, **options: Any) -> None:
        pairs = () if missing_keys is None else filter(missing_keys.isdisjoint, model.all_tied_weights_keys.items())
        names = [name for pair in pairs for name in pair]  # it compares a pair only if the checkpoint has both
        with deepspeed.zero.GatheredParameters(list(dict.fromkeys(map(model.get_parameter_or_buffer, names)))):
            tie(model, missing_keys, **options)

    PreTrainedModel.tie_weights = tie_gathered  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        PreTrainedModel.tie_weights = tie  # type: ignore[method-assign]


def _gather_unsplit_weights(network: Network, plan: TensorPlan) -> None:
    """Makes an ordinary weight of each that AutoTP will not split, such as the embeddings. Ties are kept."""
    gathered: dict[nn.Parameter, nn.Parameter] = {}
    for name, weight in list(network.named_parameters(remove_duplicate=False)):
        if plan.dimension(name) is not None or not is_zero_param(weight):
            continue
        if weight not in gathered:
            with deepspeed.zero.GatheredParameters([weight]):
                gathered[weight] = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        owner, _, attribute = name.rpartition(".")
        with freeing_replaced_shards():
            setattr(network.get_submodule(owner), attribute, gathered[weight])
