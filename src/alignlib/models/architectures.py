"""What alignlib can do with each of transformers' model types, in one table.

A type that is not in the table still trains, on the slow and general paths: padded rows, the model's own key-value
cache, no tensor parallelism and no `frozen_layers`. To give a type a fast path, add it here and to the tiny models of
the tests, which then compare it with transformers' own forward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES


@dataclass(frozen=True)
class Architecture:
    """The fast paths that are known to be right for one model type. `ModelSource.architecture` looks it up."""

    model_type: str  # as in the model's config.json
    # Rows can run end to end with no padding, through our attention function. Using transformers' attention interface
    # is not enough for that: some models mix tokens outside it, or keep their window in a mask that we never build.
    packs: bool = False
    # Tensor parallelism can split its attention and feed-forward layers, which it finds by their names.
    splits: bool = False
    # `frozen_layers` understands it: a block reads nothing but the output of the block before it, and of any encoder.
    freezes_layers: bool = False
    # Its norms and feed-forward layers compute what Llama's do, so `fuse_llama_layers` may replace them.
    llama_layers: bool = False
    takes_finished_masks: bool = False  # an encoder-decoder whose stacks accept additive masks of four dimensions

    @property
    def shares_prompts(self) -> bool:
        """Whether consecutive rows with one prompt run it once. They attend to it through our attention function."""
        return self.packs

    @property
    def has_packed_cache(self) -> bool:
        """Whether sampling uses our key-value cache, which takes prompts of any lengths, in place of the model's."""
        return self.packs

    @property
    def has_causal_lm(self) -> bool:
        """Whether transformers lists it as a causal language model. It lists encoders too, which do not count."""
        is_encoder = self.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return self.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder


ARCHITECTURES = (
    Architecture("llama", packs=True, splits=True, freezes_layers=True, llama_layers=True),
    Architecture("qwen2", packs=True, splits=True, freezes_layers=True, llama_layers=True),
    Architecture("qwen3", packs=True, splits=True, freezes_layers=True, llama_layers=True),
    Architecture("mistral", packs=True, splits=True, freezes_layers=True, llama_layers=True),
    Architecture("gemma", packs=True, splits=True, freezes_layers=True),
    Architecture("gemma2", packs=True, splits=True, freezes_layers=True),
    Architecture("opt", packs=True, splits=True, freezes_layers=True),
    Architecture("cohere", packs=True, freezes_layers=True),
    Architecture("gemma3_text", packs=True, freezes_layers=True),
    Architecture("gpt2", packs=True, freezes_layers=True),
    Architecture("gpt_neox", packs=True, freezes_layers=True),
    Architecture("granite", packs=True, freezes_layers=True, llama_layers=True),
    Architecture("olmo2", packs=True, freezes_layers=True),
    Architecture("phi", packs=True, freezes_layers=True),
    Architecture("phi3", packs=True, freezes_layers=True),
    Architecture("smollm3", packs=True, freezes_layers=True, llama_layers=True),
    Architecture("t5", freezes_layers=True, takes_finished_masks=True),
    Architecture("mt5", freezes_layers=True, takes_finished_masks=True),
)

_BY_TYPE = {architecture.model_type: architecture for architecture in ARCHITECTURES}


def architecture_of(model_type: str) -> Architecture:
    """The table's record, or one with no fast path for a type that the table lacks."""
    return _BY_TYPE.get(model_type) or Architecture(model_type)


def types_that(predicate: Callable[[Architecture], bool]) -> list[str]:
    """The model types in the table that have some ability, such as `types_that(lambda each: each.splits)`."""
    return [architecture.model_type for architecture in ARCHITECTURES if predicate(architecture)]
