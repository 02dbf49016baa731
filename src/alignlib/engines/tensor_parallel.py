"""Which layers DeepSpeed's AutoTP splits, and how a split weight is put together again.

Embeddings and the output head stay whole, tied or not, so the chunked head never sees part of a vocabulary.
"""

import re
from typing import Any

import torch
from torch import Tensor

from alignlib.core.errors import UserError
from alignlib.models.architectures import SPLITTABLE
from alignlib.models.source import ModelSource

BY_OUTPUT = r".*\.(q_proj|k_proj|v_proj|gate_proj|up_proj|fc1)\."
BY_INPUT = r".*\.(o_proj|out_proj|down_proj|fc2)\."
PER_HEAD_NORMS = r".*\.(q_norm|k_norm)\."  # whole on every rank, but each rank sees only its own heads' gradient


def check_splittable(source: ModelSource, ways: int, frozen: bool) -> None:
    """Refuses a model whose layers cannot be split among `ways` ranks."""
    config = source.config
    instead = f"Set {source.key}.tensor_parallel=1 to keep it whole" if frozen else "Use parallel=zero3"
    if not source.architecture.splits:
        raise UserError(
            f"{source.key}: {config.model_type} models cannot be split by parallel.tensor_parallel, only "
            f"{', '.join(SPLITTABLE)}. {instead}."
        )
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "ffn_dim"):
        if (size := getattr(config, name, None)) and size % ways:
            raise UserError(f"{source.key}: {name} is {size}, which cannot be split {ways} ways. {instead}.")


def autotp_config(ways: int) -> dict[str, Any]:
    specs = [
        {"patterns": [f"{BY_OUTPUT}weight$"], "partition_type": "column"},
        {"patterns": [f"{BY_INPUT}weight$"], "partition_type": "row"},
        {"patterns": [f"{PER_HEAD_NORMS}weight$"], "partition_type": "skip", "grad_allreduce": True},
    ]
    partition = {"use_default_specs": False, "layer_specs": specs}
    return {"autotp_size": ways, "vocab_parallel_lm_head": False, "partition_config": partition}


def is_split(name: str) -> bool:
    """Whether each rank holds only a part of the weight of this name."""
    return _split_dimension(name) is not None


def _split_dimension(name: str) -> int | None:
    if re.match(BY_OUTPUT, name):
        return 0
    return 1 if re.match(f"{BY_INPUT}weight", name) else None


def join(name: str, part: Tensor, group: Any) -> Tensor:
    """A whole weight, from each rank's part of it. Every rank of the group must call this."""
    if (dimension := _split_dimension(name)) is None:
        return part
    parts = [torch.empty_like(part) for _ in range(group.size())]
    torch.distributed.all_gather(parts, part.contiguous(), group)
    return torch.cat(parts, dimension)


def own_part(name: str, whole: Tensor, group: Any) -> Tensor:
    """This rank's part of a whole weight."""
    dimension = _split_dimension(name)
    return whole if dimension is None else whole.chunk(group.size(), dimension)[group.rank()].contiguous()
