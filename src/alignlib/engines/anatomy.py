"""Counts of a role's weights and activations, in elements, from its config alone."""

import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from alignlib.engines.buckets import IN_A_BLOCK, Buckets, buckets_for
from alignlib.models.classes import tower_weights
from alignlib.models.experts import chosen_experts, expert_weights
from alignlib.models.loading import ModelSpec
from alignlib.models.settings import ADAPTER_FILE
from alignlib.models.stages import balanced_edges

HEADS = ("lm_head", "embed_out")  # transformers' names for the output head
GATED = re.compile(r"gate_proj|gate_up_proj|wi_0")  # a feed-forward layer that multiplies two branches
TRANSPOSED = ("gpt2",)  # model types that hold a matrix as [inputs, outputs]


class Matrix(NamedTuple):
    """A linear layer in a block."""

    module: str  # its path, such as `model.layers.3.mlp.up_proj`
    block: str  # the path of its block
    inputs: int
    outputs: int
    uses: int = 1  # for each token: 1, or the number of experts that it is routed to
    copies: int = 1  # the number of experts


@dataclass(frozen=True)
class Anatomy:
    """The sizes of one role's network that no layout changes. `Footprint` turns them into bytes on a device."""

    spec: ModelSpec

    @cached_property
    def config(self) -> Any:
        return self.spec.source.config.get_text_config()

    @cached_property
    def hidden_size(self) -> int:
        """The width of the states between blocks. A few configs have no such key."""
        return getattr(self.config, "hidden_size", None) or min((each.inputs for each in self.matrices), default=1)

    @cached_property
    def depth(self) -> int:
        """The number of blocks, in the decoder if there are two stacks."""
        if hasattr(self.config, "num_hidden_layers"):
            return self.spec.source.depth
        return len({each.block for each in self.matrices}) or 1

    @cached_property
    def buckets(self) -> Buckets:
        return buckets_for(self.spec)

    # Weights

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The elements of each weight by name, without any adapter. A model that only scores has no output head."""
        sizes = {name: shape.numel() for name, shape in self.spec.source.weight_shapes.items()}
        # flan-T5 has a head of its own, which transformers unties only once it has seen the weights.
        if not getattr(self.config, "scale_decoder_outputs", True):
            sizes["lm_head.weight"] = self.vocabulary * self.hidden_size
        return {name: size for name, size in sizes.items() if self.spec.generates or not _is_head(name)}

    @cached_property
    def weights(self) -> int:
        """The number of weights, with any adapter's."""
        return sum(self.sizes.values()) + self.adapter_weights

    @cached_property
    def in_matrices(self) -> int:
        """The weights of the blocks' matrices. Only these are quantised, or split by tensor parallelism."""
        shapes = self.spec.source.weight_shapes
        return sum(shape.numel() for name, shape in shapes.items() if len(shape) > 1 and IN_A_BLOCK.match(name))

    @cached_property
    def in_experts(self) -> int:
        return sum(self.sizes[name] for name in expert_weights(self.spec.source.skeleton))

    def stage_edges(self, stages: int) -> list[int]:
        """Where a pipeline cuts the blocks, by the multiplications that a token costs in each and in the head."""
        costs: dict[str, float] = defaultdict(float)
        for each in self.matrices:
            costs[each.block] += each.uses * each.inputs * each.outputs
        return balanced_edges(list(costs.values()), self.vocabulary * self.hidden_size, stages)

    def fullest_stage(self, stages: int) -> float:
        """The share of all weights that is on the stage with the most."""
        edges, table = self.stage_edges(stages), self.config.vocab_size * self.hidden_size
        held = [self.in_matrices * (end - start) / edges[-1] for start, end in itertools.pairwise(edges)]
        held[0] += table
        held[-1] += table if self.vocabulary else 0
        return min(1, max(held) / sum(self.sizes.values()))

    @cached_property
    def largest(self) -> int:
        """The elements of the largest weight, which is usually the embedding."""
        return max(self.sizes.values())

    @cached_property
    def trained_weights(self) -> int:
        """The weights that the run trains, in this job or another."""
        if not self.spec.trained:
            return 0
        if self.spec.trained.uses_lora:
            return self.adapter_weights
        return sum(size for name, size in self.sizes.items() if not self._is_frozen(name))

    @cached_property
    def adapter_weights(self) -> int:
        """The weights of the LoRA matrices, and of the modules that the adapter holds whole."""
        if self._saved_adapter or not (self.spec.trained and self.spec.trained.lora.rank):
            return sum(map(math.prod, self._saved_adapter.values()))
        copied = sum(size for name, size in self.sizes.items() if self._adapter_holds(name) and not _is_head(name))
        if self.spec.generates and any(map(self._adapter_holds, HEADS)):  # a tied head has no weight of its own
            copied += self.vocabulary * self.hidden_size
        return copied + sum(self._rank(each) * each.copies * (each.inputs + each.outputs) for each in self.matrices)

    @cached_property
    def trains_vocabulary(self) -> bool:
        """Whether the embedding or the output head has a gradient."""
        if self.spec.trained and self.spec.trained.uses_lora:
            return any(self._adapter_holds(name) for name in (*HEADS, max(self.sizes, key=self.sizes.__getitem__)))
        return any(size == self.largest and not self._is_frozen(name) for name, size in self.sizes.items())

    @property
    def vocabulary(self) -> int:
        """The width of a row of logits. It is 0 for a model that only scores."""
        return self.config.vocab_size if self.spec.generates else 0

    # Activations, for each token

    @cached_property
    def matrices(self) -> list[Matrix]:
        found, experts = [], set(expert_weights(self.spec.source.skeleton))
        for name, shape in self.spec.source.weight_shapes.items():
            if len(shape) > 1 and name not in self._in_tower and (block := IN_A_BLOCK.match(name)):
                outputs, inputs = reversed(shape[-2:]) if self.config.model_type in TRANSPOSED else shape[-2:]
                matrix = Matrix(name.removesuffix(".weight"), block.group(), inputs, outputs)
                if name in experts:
                    matrix = matrix._replace(uses=chosen_experts(self.config), copies=shape[0])
                found.append(matrix)
        return found

    @cached_property
    def block_activations(self) -> float:
        """What the widest block computes. A pass with no gradient holds no more than that."""
        totals: dict[str, int] = defaultdict(int)
        for each in self.matrices:
            totals[each.block] += each.uses * (each.inputs + each.outputs)
        return max(totals.values(), default=self.hidden_size)

    @cached_property
    def saved_activations(self) -> float:
        """What all blocks keep for the backward pass, without gradient checkpointing."""
        layers: dict[str, list[Matrix]] = defaultdict(list)  # attention and feed-forward layers
        for each in self.matrices:
            if not self._is_frozen(each.module):
                layers[each.module.rpartition(".")[0]].append(each)
        total = sum(map(self._saved_in, layers.values()))
        return total / 2 if self.spec.source.config.is_encoder_decoder else total  # a token runs in one of two stacks

    @property
    def learning_blocks(self) -> int:
        """The number of blocks that a backward pass goes through."""
        return self.depth - (self.spec.trained.frozen_layers if self.spec.trained else 0)

    @property
    def heads(self) -> int:
        return getattr(self.config, "num_attention_heads", 1)

    @cached_property
    def cached(self) -> int:
        """The keys and values of all blocks."""
        # The matrices know best, as some models' blocks differ in their heads, or have no attention.
        if keys := sum(each.outputs for each in self.matrices if each.module.endswith(".k_proj")):
            return 2 * keys
        size = getattr(self.config, "head_dim", None) or self.hidden_size // self.heads
        return 2 * self.depth * (getattr(self.config, "num_key_value_heads", None) or self.heads) * size

    def _saved_in(self, layer: list[Matrix]) -> int:
        """What one attention or feed-forward layer keeps."""
        trained = self.spec.trained
        assert trained
        widths = [each.uses * each.inputs for each in layer]
        # Each matrix's output goes into a norm, the attention or an activation function, and those keep their inputs.
        saved = sum(each.uses * each.outputs for each in layer)
        is_gated = any(GATED.search(each.module) for each in layer)
        is_gated &= not self.spec.source.architecture.llama_layers  # fused, they keep only their inputs
        if is_gated or "att" in layer[0].module.lower():  # the gate's activation, or the attention's result
            saved += max(widths)
        # A matrix keeps its input only to learn from it. A layer has two inputs, which its matrices share.
        if not trained.uses_lora:
            return saved + min(sum(widths), min(widths) + max(widths)) + is_gated * 2 * self.hidden_size
        adapted = sum(each.inputs for each in layer if self._rank(each))
        inputs = 2 * adapted if trained.lora.dropout else min(adapted, min(widths) + max(widths))  # each has its mask
        return saved + inputs + sum(map(self._rank, layer))

    # What is trained

    def _is_frozen(self, name: str) -> bool:
        """Whether this weight or module is in a frozen tower, or `frozen_layers` freezes it."""
        if name in self._in_tower:
            return not (self.spec.trained and self.spec.trained.train_vision)
        if not (self.spec.trained and self.spec.trained.frozen_layers):
            return False
        if not (block := IN_A_BLOCK.match(name)):
            return not _is_head(name)
        return name.startswith("encoder.") or int(block.group().split(".")[-2]) < self.spec.trained.frozen_layers

    @cached_property
    def _in_tower(self) -> set[str]:
        return set(tower_weights(self.spec.source.skeleton))

    def _rank(self, matrix: Matrix) -> int:
        """The rank of a matrix's adapter, or 0 if it has none. Names match as they do in peft."""
        if self._saved_adapter or not self.spec.trained:
            return self._saved_adapter.get(f"{matrix.module}.lora_A.weight", [0])[0]
        lora = self.spec.trained.lora
        targets = lora.target_modules
        if isinstance(targets, str) and not targets.isidentifier():
            return lora.rank if targets == "all-linear" or _matches(targets, matrix.module) else 0
        names = [targets] if isinstance(targets, str) else targets
        return lora.rank if any(f".{matrix.module}".endswith(f".{name}") for name in names) else 0

    def _adapter_holds(self, name: str) -> bool:
        """Whether the adapter has a whole copy of this weight or module."""
        if self._saved_adapter:
            return any(each in self._saved_adapter for each in (name, f"{name}.weight"))
        modules = self.spec.trained.lora.modules_to_save if self.spec.trained else []
        return any(f".{module}." in f".{name}." for module in modules)

    @cached_property
    def _saved_adapter(self) -> dict[str, list[int]]:
        """The shapes in a saved adapter's file, by their names in the model."""
        source = self.spec.source
        if not source.settings.adapter:
            return {}
        _ = source.adapter_labels  # which explains a file that cannot be read
        with safe_open(Path(source.settings.adapter) / ADAPTER_FILE, "pt") as file:
            names = file.keys()
            return {name.removeprefix("base_model.model."): file.get_slice(name).get_shape() for name in names}


def _is_head(name: str) -> bool:
    return name.partition(".")[0] in HEADS


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error:  # loading the adapter reports it
        return False
