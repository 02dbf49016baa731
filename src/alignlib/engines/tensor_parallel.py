"""Which layers DeepSpeed's AutoTP splits, by the plan in the model's own config, and how a weight is joined again.

Embeddings and the output head stay whole, tied or not, so the chunked head never sees part of a vocabulary.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from alignlib.core.errors import UserError
from alignlib.distributed.groups import concatenated
from alignlib.models.classes import decoder_of
from alignlib.models.source import ModelSource

BY_OUTPUT, BY_INPUT = "colwise", "rowwise"
SUMMED = "replicated_with_grad_allreduce"  # whole on every rank, but each rank sees only its own heads' gradient
# OPT's config has no plan.
OPT_PLAN = {
    **{f"layers.*.{name}": BY_OUTPUT for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "fc1")},
    **{f"layers.*.{name}": BY_INPUT for name in ("self_attn.out_proj", "fc2")},
}


@dataclass(frozen=True)
class TensorPlan:
    """A regex for the layers that are split in each way. Under LoRA, one matrix of each pair is split too."""

    patterns: dict[str, str]

    @classmethod
    def of(cls, source: ModelSource) -> "TensorPlan":
        """The parts of the config's plan that split a layer by plain columns and rows. Other layers stay whole."""
        decoder = decoder_of(source.skeleton)
        plan = OPT_PLAN if decoder.config.model_type == "opt" else decoder.config.base_model_tp_plan or {}
        path = next(name for name, module in source.skeleton.named_modules() if module is decoder)
        layers: dict[str, dict[str, str]] = defaultdict(dict)  # attention and feed-forward layers, with their parts
        for name, module in decoder.named_modules():
            general = re.sub(r"\.\d+(?=\.|$)", ".*", name).removeprefix("decoder.")
            if general in plan or any(True for _ in module.parameters(recurse=False)):
                style = plan.get(general, "unknown")
                is_plain = isinstance(module, nn.Linear) or style == SUMMED
                layers[name.rpartition(".")[0]][name] = style if is_plain else "unknown"
        found = defaultdict(list)
        for layer, parts in layers.items():
            if plan is OPT_PLAN:
                parts = {name: style for name, style in parts.items() if style != "unknown"}
            has_own_weights = any(True for _ in decoder.get_submodule(layer).parameters(recurse=False))
            if {BY_OUTPUT, BY_INPUT} <= set(parts.values()) <= {BY_OUTPUT, BY_INPUT, SUMMED} and not has_own_weights:
                for name, style in parts.items():
                    found[style].append(re.escape(f"{path}.{name}"))
        return cls({style: rf"(.*\.)?({'|'.join(names)})\." for style, names in found.items()})

    def autotp_config(self, ways: int) -> dict[str, Any]:
        kinds = {BY_OUTPUT: "column", BY_INPUT: "row", SUMMED: "skip"}
        specs = [
            {"patterns": [self._weights(style) + "weight$"], "partition_type": kinds[style]}
            | ({"grad_allreduce": True} if style == SUMMED else {})
            for style in self.patterns
        ]
        partition = {"use_default_specs": False, "layer_specs": specs}
        return {"autotp_size": ways, "vocab_parallel_lm_head": False, "partition_config": partition}

    def dimension(self, name: str) -> int | None:
        """The dimension along which the weight of this name is split, if it is."""
        if re.fullmatch(self._weights(BY_OUTPUT) + "(weight|bias)", name):
            return 0
        return 1 if re.fullmatch(self._weights(BY_INPUT) + "weight", name) else None

    def join(self, name: str, part: Tensor, group: Any) -> Tensor:
        """A whole weight, from each rank's part of it. Every rank of the group must call this."""
        dimension = self.dimension(name)
        return part if dimension is None else concatenated(part, group, dimension)

    def own_part(self, name: str, whole: Tensor, group: Any) -> Tensor:
        """This rank's part of a whole weight."""
        dimension = self.dimension(name)
        return whole if dimension is None else whole.chunk(group.size(), dimension)[group.rank()].contiguous()

    def _weights(self, style: str) -> str:
        inner = {BY_OUTPUT: r"(base_layer\.|lora_B\.default\.)?", BY_INPUT: r"(base_layer\.|lora_A\.default\.)?"}
        return self.patterns[style] + inner.get(style, "")


def check_splittable(source: ModelSource, ways: int, frozen: bool) -> None:
    """Refuses a model whose layers cannot be split among `ways` ranks."""
    config = source.config.get_text_config()
    instead = f"Set {source.key}.tensor_parallel=1 to keep it whole" if frozen else "Use parallel=zero3"
    if not (source.architecture.packs and TensorPlan.of(source).patterns):
        raise UserError(
            f"{source.key}: {config.model_type} models cannot be split by parallel.tensor_parallel, since their config "
            f"has no plan that divides a layer by plain columns and rows. {instead}."
        )
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "ffn_dim"):
        if isinstance(size := getattr(config, name, None), int) and size % ways:
            raise UserError(f"{source.key}: {name} is {size}, which cannot be split {ways} ways. {instead}.")
    if source.uses_dora:
        raise UserError(f"{source.key}: DoRA needs each matrix whole, so it cannot be split. {instead}.")
