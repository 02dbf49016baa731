"""The optimizer and its schedule, alike for every engine."""

from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor

from alignlib.engines.settings import OptimizerSettings
from alignlib.models.loading import Blueprint

SLOTS = ("weight", "exp_avg", "exp_avg_sq")  # what is kept for each trained weight


def build_optimizer(
    settings: OptimizerSettings, blueprint: Blueprint, weights: dict[str, Tensor]
) -> torch.optim.Optimizer:
    lora_lr = blueprint.trained.lora.lr if blueprint.trained else None
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, weight in weights.items():
        is_matrix = len(getattr(weight, "ds_shape", weight.shape)) > 1
        lr = lora_lr if lora_lr is not None and ".lora_" in name else settings.lr
        groups.setdefault((lr, settings.weight_decay if is_matrix else 0.0), []).append(weight)
    return torch.optim.AdamW(
        [{"params": members, "peak_lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()],
        betas=settings.betas,
        eps=settings.eps,
        fused=True,
    )


def members(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The tensors that it would update now. Under ZeRO these are flat shards, and they change from call to call."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def apply(optimizer: torch.optim.Optimizer, factor: float | None) -> None:
    """Updates with the gradient times `factor`. With None nothing moves, but the optimizer's state comes to exist."""
    step = partial(type(optimizer).step, optimizer)  # an engine may have put a gate in place of the method
    weights = members(optimizer)
    for weight in weights:
        if weight.grad is None:  # ZeRO treats an unused weight so too
            weight.grad = torch.zeros_like(weight)
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    if factor is not None:
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        step()
    elif not all(optimizer.state[weight] for weight in weights):
        torch._foreach_zero_(gradients)
        rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        step()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        set_update_count(optimizer, 0)


def set_update_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in filter(None, optimizer.state.values()):
        state["step"].fill_(updates)


def schedule(settings: OptimizerSettings, total_updates: int) -> Callable[[int], float]:
    """The share of the full learning rate after so many updates. Being a function, it has no state to drift."""
    name = {"constant": "constant_with_warmup", "cosine": "cosine"}.get(settings.schedule, "linear")
    stand_in = torch.optim.SGD([torch.zeros(())])
    shape = transformers.get_scheduler(name, stand_in, settings.warmup_steps, total_updates).lr_lambdas[0]
    floor = settings.min_lr and settings.min_lr / settings.lr

    def share(updates: int) -> float:
        left = shape(updates)
        if updates < settings.warmup_steps:
            return left
        if settings.schedule == "exponential":
            return floor ** (1 - left)
        return floor + (1 - floor) * (left**0.5 if settings.schedule == "noam" else left)

    return share
