"""What alignlib can do with a model. `probing.py` finds most of it by trial, and the rest is listed here."""

from dataclasses import dataclass

# A block reads nothing but the output of the block before it, and of any encoder.
FREEZABLE = (
    *("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "opt", "cohere", "gpt2", "gpt_neox"),
    *("granite", "olmo2", "phi", "phi3", "smollm3", "t5", "mt5"),
)
# No trial could show this, since a layer may differ from Llama's only at values that the trial never reaches.
WITH_LLAMA_LAYERS = ("llama", "qwen2", "qwen3", "mistral", "granite", "smollm3")
WITH_FINISHED_MASKS = ("t5", "mt5")


@dataclass(frozen=True)
class Architecture:
    """The paths that are known to be right for a model's config. `ModelSource.architecture` has it."""

    model_type: str  # as in the model's config.json
    # Rows run end to end with no padding, share their prompts, and decode together from our cache.
    packs: bool = False
    trims: bool = False  # its last feed-forward layer may run only at the positions that are read
    is_recurrent: bool = False  # it packs, and some of its layers carry a state along a row
    has_experts: bool = False
    # Of a model that does not pack: whether padding leaves a row as it is, and whether its own cache does.
    pads: bool = True
    has_own_cache: bool = True
    why_slow: str = ""  # the reason that it does not pack
    why_refused: str = ""

    @property
    def freezes_layers(self) -> bool:
        """Whether `frozen_layers` understands it."""
        return self.model_type in FREEZABLE

    @property
    def llama_layers(self) -> bool:
        """Whether its norms and feed-forward layers compute what Llama's do, so that they may be fused."""
        return self.model_type in WITH_LLAMA_LAYERS

    @property
    def takes_finished_masks(self) -> bool:
        """Whether it is an encoder-decoder whose stacks accept additive masks of four dimensions."""
        return self.model_type in WITH_FINISHED_MASKS
