"""The optimizer and its schedule, alike for every engine."""

from collections.abc import Callable, Iterable

import torch
import transformers
from torch import Tensor

from alignlib.engines.settings import OptimizerSettings


def build_optimizer(settings: OptimizerSettings, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    groups: dict[float, list[Tensor]] = {}
    for weight in weights:
        is_matrix = len(getattr(weight, "ds_shape", weight.shape)) > 1
        groups.setdefault(settings.weight_decay if is_matrix else 0.0, []).append(weight)
    return torch.optim.AdamW(
        [{"params": members, "weight_decay": decay} for decay, members in groups.items()],
        lr=settings.lr,
        betas=settings.betas,
        eps=settings.eps,
        fused=True,
    )


def schedule(settings: OptimizerSettings, total_updates: int) -> Callable[[int], float]:
    """The share of the full learning rate after so many updates. Being a function, it has no state to drift."""
    name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
    stand_in = torch.optim.SGD([torch.zeros(())])
    return transformers.get_scheduler(name, stand_in, settings.warmup_steps, total_updates).lr_lambdas[0]
