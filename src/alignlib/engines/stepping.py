"""Building and stepping an optimizer, alike for every engine."""

import torch
from torch import Tensor

from alignlib.engines.optimizers import OptimizerSettings
from alignlib.models.loading import ModelSpec

# The moving average is kept among the optimizer's state, so every layout shards, offloads and saves it with the rest.
EMA = "ema"


def build_optimizer(
    settings: OptimizerSettings, spec: ModelSpec, weights: dict[str, Tensor], owned: dict[str, Tensor] | None = None
) -> torch.optim.Optimizer:
    """The optimizer of a role, with a parameter group for each learning rate and weight decay.

    A rank that updates only the `owned` weights has the same groups, of which some may be empty.
    """
    owned = weights if owned is None else owned
    lora_lr = spec.trained.lora.lr if spec.trained else None
    groups: dict[tuple[float, float, str | None], list[Tensor]] = {}
    for name, weight in weights.items():
        is_matrix = len(getattr(weight, "ds_shape", weight.shape)) > 1
        lr = lora_lr if lora_lr is not None and ".lora_" in name else settings.lr
        kind = lr, settings.weight_decay if is_matrix else 0.0, getattr(weight, "group_name", None)
        groups.setdefault(kind, []).extend([owned[name]] if name in owned else [])
    return settings.build(
        [
            {"params": members, "peak_lr": lr, "weight_decay": decay, "full_decay": decay, EMA: settings.ema_decay}
            | ({"moe": True, "name": experts} if experts else {})  # DeepSpeed sums these among fewer ranks
            for (lr, decay, experts), members in groups.items()
        ]
    )


def slots(settings: OptimizerSettings, dimensions: int) -> list[str]:
    """The names of the tensors that the optimizer keeps for a weight, such as `exp_avg`."""
    return list(_trial_state(settings, torch.ones([2] * dimensions)))


def states_per_weight(settings: OptimizerSettings) -> float:
    """How many numbers the optimizer keeps for each one in a matrix. It is 2 for AdamW."""
    matrix = torch.ones(128, 128)
    return sum(map(torch.numel, _trial_state(settings, matrix).values())) / matrix.numel()


def _trial_state(settings: OptimizerSettings, values: Tensor) -> dict[str, Tensor]:
    """The optimizer's tensors after a step on one weight. Scalars are left out, as a resume works them out again."""
    weight = torch.nn.Parameter(values)
    optimizer = settings.build([{"params": [weight], "weight_decay": 0.0, EMA: settings.ema_decay}])
    apply(optimizer, 1.0)
    return {name: value for name, value in optimizer.state[weight].items() if isinstance(value, Tensor) and value.dim()}


def members(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The tensors that the optimizer would update now. Under ZeRO they are flat shards, and change between calls."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@torch.no_grad()
def apply(optimizer: torch.optim.Optimizer, factor: float | None) -> None:
    """One update, on the gradient times `factor`. With None no weight moves, but the optimizer's state is created."""
    if not (weights := members(optimizer)):
        return
    for weight in weights:
        if weight.grad is None:  # ZeRO treats an unused weight so too
            weight.grad = torch.zeros_like(weight)
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    decay = optimizer.param_groups[0][EMA]
    fresh = [weight for weight in weights if not optimizer.state[weight]]
    starts = {weight: weight.clone() for weight in fresh if decay is not None}
    if factor is not None:
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        type(optimizer).step(optimizer)  # an engine may have put a gate in place of the method
    elif fresh:
        torch._foreach_zero_(gradients)
        _step_in_place(optimizer)
    for weight, start in starts.items():
        optimizer.state[weight][EMA] = start
    if factor is not None and decay is not None:
        torch._foreach_lerp_([optimizer.state[weight][EMA] for weight in weights], weights, 1 - decay)


def _step_in_place(optimizer: torch.optim.Optimizer) -> None:
    """A step at a learning rate of zero, which is the one way to have any optimizer create its state."""
    settings = [{key: group[key] for key in ("lr", "weight_decay")} for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group.update(lr=0.0, weight_decay=0.0)
    type(optimizer).step(optimizer)
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(own)
    set_update_count(optimizer, 0)


def set_update_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    """Sets the optimizer's step count, which libraries keep per weight or per group, as a tensor or an int."""
    for holder in (*optimizer.state.values(), *optimizer.param_groups):
        if isinstance(holder.get("step"), Tensor):
            holder["step"].fill_(updates)
        elif "step" in holder:
            holder["step"] = updates
