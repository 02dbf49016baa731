"""The shapes of the models that `conf/model/` names, so that they can be planned with no access to the hub.

Only what decides a model's size is here. A run always reads the model's own config.
"""

from typing import Any

Shape = dict[str, Any]  # `model_type`, and arguments for transformers' config of that type


def _family(model_type: str, keys: str, rows: dict[str, tuple[Any, ...]], **common: Any) -> dict[str, Shape]:
    return {
        name: {"model_type": model_type, **common, **dict(zip(keys.split(), row, strict=True))}
        for name, row in rows.items()
    }


DECODER = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
GROUPED = f"{DECODER} num_key_value_heads tie_word_embeddings"
T5 = "d_model d_ff num_layers num_heads d_kv"

SHAPES: dict[str, Shape] = {
    **_family(
        "llama",
        GROUPED,
        {
            "meta-llama/Llama-2-7b-hf": (4096, 11008, 32, 32, 32, False),
            "meta-llama/Llama-2-13b-hf": (5120, 13824, 40, 40, 40, False),
            "meta-llama/Llama-2-70b-hf": (8192, 28672, 80, 64, 8, False),
        },
        vocab_size=32000,
        max_position_embeddings=4096,
    ),
    **_family(
        "llama",
        GROUPED,
        {
            "meta-llama/Llama-3.1-8B": (4096, 14336, 32, 32, 8, False),
            "meta-llama/Llama-3.1-70B": (8192, 28672, 80, 64, 8, False),
            "meta-llama/Llama-3.2-1B": (2048, 8192, 16, 32, 8, True),
            "meta-llama/Llama-3.2-3B": (3072, 8192, 28, 24, 8, True),
        },
        vocab_size=128256,
        max_position_embeddings=131072,
    ),
    **_family(
        "llama",
        GROUPED,
        {
            "HuggingFaceTB/SmolLM2-135M": (576, 1536, 30, 9, 3, True),
            "HuggingFaceTB/SmolLM2-360M": (960, 2560, 32, 15, 5, True),
            "HuggingFaceTB/SmolLM2-1.7B": (2048, 8192, 24, 32, 32, True),
        },
        vocab_size=49152,
        max_position_embeddings=8192,
    ),
    **_family(
        "qwen2",
        f"{GROUPED} vocab_size",
        {
            "Qwen/Qwen2.5-0.5B": (896, 4864, 24, 14, 2, True, 151936),
            "Qwen/Qwen2.5-1.5B": (1536, 8960, 28, 12, 2, True, 151936),
            "Qwen/Qwen2.5-3B": (2048, 11008, 36, 16, 2, True, 151936),
            "Qwen/Qwen2.5-7B": (3584, 18944, 28, 28, 4, False, 152064),
            "Qwen/Qwen2.5-14B": (5120, 13824, 48, 40, 8, False, 152064),
            "Qwen/Qwen2.5-32B": (5120, 27648, 64, 40, 8, False, 152064),
            "Qwen/Qwen2.5-72B": (8192, 29568, 80, 64, 8, False, 152064),
        },
        max_position_embeddings=32768,  # which every size allows
    ),
    **_family(
        "qwen3",
        GROUPED,
        {
            "Qwen/Qwen3-0.6B": (1024, 3072, 28, 16, 8, True),
            "Qwen/Qwen3-1.7B": (2048, 6144, 28, 16, 8, True),
            "Qwen/Qwen3-4B": (2560, 9728, 36, 32, 8, True),
            "Qwen/Qwen3-8B": (4096, 12288, 36, 32, 8, False),
            "Qwen/Qwen3-14B": (5120, 17408, 40, 40, 8, False),
            "Qwen/Qwen3-32B": (5120, 25600, 64, 64, 8, False),
        },
        vocab_size=151936,
        head_dim=128,
        max_position_embeddings=40960,
    ),
    **_family(
        "opt",
        "hidden_size ffn_dim num_hidden_layers num_attention_heads word_embed_proj_dim do_layer_norm_before",
        {
            "facebook/opt-125m": (768, 3072, 12, 12, 768, True),
            "facebook/opt-350m": (1024, 4096, 24, 16, 512, False),
            "facebook/opt-1.3b": (2048, 8192, 24, 32, 2048, True),
            "facebook/opt-2.7b": (2560, 10240, 32, 32, 2560, True),
            "facebook/opt-6.7b": (4096, 16384, 32, 32, 4096, True),
            "facebook/opt-13b": (5120, 20480, 40, 40, 5120, True),
            "facebook/opt-30b": (7168, 28672, 48, 56, 7168, True),
            "facebook/opt-66b": (9216, 36864, 64, 72, 9216, True),
        },
        vocab_size=50272,
        max_position_embeddings=2048,
    ),
    **_family(
        "gpt_neox",
        f"{DECODER} vocab_size",
        {
            "EleutherAI/pythia-70m": (512, 2048, 6, 8, 50304),
            "EleutherAI/pythia-160m": (768, 3072, 12, 12, 50304),
            "EleutherAI/pythia-410m": (1024, 4096, 24, 16, 50304),
            "EleutherAI/pythia-1b": (2048, 8192, 16, 8, 50304),
            "EleutherAI/pythia-1.4b": (2048, 8192, 24, 16, 50304),
            "EleutherAI/pythia-2.8b": (2560, 10240, 32, 32, 50304),
            "EleutherAI/pythia-6.9b": (4096, 16384, 32, 32, 50432),
            "EleutherAI/pythia-12b": (5120, 20480, 36, 40, 50688),
        },
        max_position_embeddings=2048,
        tie_word_embeddings=False,
    ),
    **_family(
        "gpt2",
        "n_embd n_layer n_head",
        {
            "distilbert/distilgpt2": (768, 6, 12),
            "openai-community/gpt2": (768, 12, 12),
            "openai-community/gpt2-medium": (1024, 24, 16),
            "openai-community/gpt2-large": (1280, 36, 20),
            "openai-community/gpt2-xl": (1600, 48, 25),
        },
        vocab_size=50257,
        n_positions=1024,
    ),
    **_family(
        "t5",
        T5,
        {
            "google-t5/t5-small": (512, 2048, 6, 8, 64),
            "google-t5/t5-base": (768, 3072, 12, 12, 64),
            "google-t5/t5-large": (1024, 4096, 24, 16, 64),
            "google-t5/t5-3b": (1024, 16384, 24, 32, 128),
            "google-t5/t5-11b": (1024, 65536, 24, 128, 128),
        },
        vocab_size=32128,
    ),
    **_family(
        "t5",
        T5,
        {
            "google/flan-t5-small": (512, 1024, 8, 6, 64),
            "google/flan-t5-base": (768, 2048, 12, 12, 64),
            "google/flan-t5-large": (1024, 2816, 24, 16, 64),
            "google/flan-t5-xl": (2048, 5120, 24, 32, 64),
            "google/flan-t5-xxl": (4096, 10240, 24, 64, 64),
        },
        vocab_size=32128,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
    ),
}


def shape_of(path: str) -> Shape | None:
    """The shape of a preset's model, by its name on the hub. An instruction-tuned model has that of its base."""
    return SHAPES.get(path.removesuffix("-Instruct"))
