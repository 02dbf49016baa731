"""Loading only those weights of a model that one stage of a pipeline has. The others stay on the meta device."""

from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from alignlib.models.rounding import stays_in_fp32
from alignlib.models.stages import PipelineCut
from alignlib.models.starting_model import StartingModel


def load_stage(start: StartingModel, cut: PipelineCut, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """Returns the model and the names of the weights that the checkpoint lacks, which are left at zero."""
    # Buffers such as RoPE's frequencies are worked out, and so cannot be on the meta device.
    model = start.skeleton(dtype, init_empty_weights(include_buffers=False), **options)
    if start.spec.generates:
        model.generation_config = start.generation_config()
    holders, missing = cut.holders(model), set()
    for name, weight in model.named_parameters():
        if name not in start:
            missing.add(name)
        if cut.stage in holders[weight]:
            values = start.read(name) if name in start else torch.zeros(weight.shape)
            own_dtype = torch.float32 if stays_in_fp32(model, name, dtype) else dtype
            torch.utils.swap_tensors(weight, nn.Parameter(values.to(device, own_dtype), weight.requires_grad))
    for name, buffer in model.named_buffers():
        buffer.data = (start.read(name).to(buffer.dtype) if name in start else buffer).to(device)
    cut.apply(model)
    return model.eval(), missing
