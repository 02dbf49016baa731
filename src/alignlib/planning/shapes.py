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


def _seeing(
    model_type: str, texts: dict[str, Shape], keys: str, towers: list[tuple[int, ...]], **common: Any
) -> dict[str, Shape]:
    """The language models in `texts`, each with its vision tower."""
    return {
        name: {
            "model_type": model_type,
            "text_config": text,
            "vision_config": {**common, **dict(zip(keys.split(), tower, strict=True))},
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
        for (name, text), tower in zip(texts.items(), towers, strict=True)
    }


QWEN_TOWER = "hidden_size intermediate_size depth out_hidden_size"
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
        "mistral",
        f"{GROUPED} vocab_size max_position_embeddings",
        {
            "mistralai/Mistral-7B-v0.3": (4096, 14336, 32, 32, 8, False, 32768, 32768),
            "mistralai/Mistral-Nemo-2407": (5120, 14336, 40, 32, 8, False, 131072, 131072),
        },
        head_dim=128,
        sliding_window=None,
    ),
    **_family(
        "phi3",
        f"{GROUPED} vocab_size max_position_embeddings",
        {
            "microsoft/phi-4": (5120, 17920, 40, 40, 10, False, 100352, 16384),
            "microsoft/Phi-4-mini-instruct": (3072, 8192, 32, 24, 8, True, 200064, 131072),
            "microsoft/Phi-3.5-mini-instruct": (3072, 8192, 32, 32, 32, False, 32064, 131072),
        },
    ),
    **_family(
        "gemma3_text",
        f"{GROUPED} sliding_window",
        {
            "google/gemma-3-270m-it": (640, 2048, 18, 4, 1, True, 512),
            "google/gemma-3-1b-it": (1152, 6912, 26, 4, 1, True, 512),
        },
        vocab_size=262144,
        max_position_embeddings=32768,
    ),
    **_seeing(
        "gemma3",
        _family(
            "gemma3_text",
            f"{GROUPED} head_dim",
            {
                "google/gemma-3-4b-it": (2560, 10240, 34, 8, 4, True, 256),
                "google/gemma-3-12b-it": (3840, 15360, 48, 16, 8, True, 256),
                "google/gemma-3-27b-it": (5376, 21504, 62, 32, 16, True, 128),
            },
            sliding_window=1024,
        ),
        DECODER,
        [(1152, 4304, 27, 16)] * 3,
        image_size=896,
        patch_size=14,
        vision_use_head=False,
    ),
    **_seeing(
        "mistral3",
        _family(
            "mistral",
            GROUPED,
            {"mistralai/Mistral-Small-3.1-24B-Instruct-2503": (5120, 32768, 40, 32, 8, False)},
            vocab_size=131072,
            head_dim=128,
            sliding_window=None,
        ),
        DECODER,
        [(1024, 4096, 24, 16)],
        patch_size=14,
    ),
    **_seeing(
        "idefics3",
        _family(
            "llama",
            GROUPED,
            {
                "HuggingFaceTB/SmolVLM-256M": (576, 1536, 30, 9, 3, False),
                "HuggingFaceTB/SmolVLM-500M": (960, 2560, 32, 15, 5, False),
            },
            vocab_size=49280,
            max_position_embeddings=8192,
        ),
        DECODER,
        [(768, 3072, 12, 12)] * 2,
        image_size=512,
        patch_size=16,
    ),
    **_seeing(
        "qwen3_vl",
        _family(
            "qwen3_vl_text",
            GROUPED,
            {
                "Qwen/Qwen3-VL-2B": (2048, 6144, 28, 16, 8, True),
                "Qwen/Qwen3-VL-4B": (2560, 9728, 36, 32, 8, True),
                "Qwen/Qwen3-VL-8B": (4096, 12288, 36, 32, 8, False),
            },
            max_position_embeddings=262144,
        ),
        QWEN_TOWER,
        [(1024, 4096, 24, 2048), (1024, 4096, 24, 2560), (1152, 4304, 27, 4096)],
    ),
    **_seeing(
        "qwen3_5",
        _family(
            "qwen3_5_text",
            f"{GROUPED} linear_num_value_heads",
            {
                "Qwen/Qwen3.5-0.8B": (1024, 3584, 24, 8, 2, True, 16),
                "Qwen/Qwen3.5-2B": (2048, 6144, 24, 8, 2, True, 16),
                "Qwen/Qwen3.5-4B": (2560, 9216, 32, 16, 4, True, 32),
                "Qwen/Qwen3.5-9B": (4096, 12288, 32, 16, 4, False, 32),
                "Qwen/Qwen3.5-27B": (5120, 17408, 64, 24, 4, False, 48),
            },
            max_position_embeddings=262144,
        ),
        QWEN_TOWER,
        [
            (768, 3072, 12, 1024),
            (1024, 4096, 24, 2048),
            (1024, 4096, 24, 2560),
            (1152, 4304, 27, 4096),
            (1152, 4304, 27, 5120),
        ],
    ),
    "Qwen/Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe"},  # transformers' defaults are of this size
    "Qwen/Qwen3-Next-80B-A3B": {"model_type": "qwen3_next"},
    "google/gemma-4-E2B-it": {"model_type": "gemma4_text"},
    "mistralai/Mixtral-8x7B-v0.1": {"model_type": "mixtral", "max_position_embeddings": 32768},
    **_family(
        "qwen3_moe",
        "hidden_size moe_intermediate_size num_hidden_layers num_attention_heads",
        {"Qwen/Qwen3-30B-A3B": (2048, 768, 48, 32), "Qwen/Qwen3-235B-A22B": (4096, 1536, 94, 64)},
        head_dim=128,
        max_position_embeddings=40960,
    ),
    **_family(
        "gpt_oss",
        "num_hidden_layers num_local_experts",
        {"openai/gpt-oss-20b": (24, 32), "openai/gpt-oss-120b": (36, 128)},
    ),
    **_family(
        "granitemoe",
        f"{GROUPED} num_local_experts",
        {
            "ibm-granite/granite-3.1-1b-a400m-instruct": (1024, 512, 24, 16, 8, True, 32),
            "ibm-granite/granite-3.1-3b-a800m-instruct": (1536, 512, 32, 24, 8, True, 40),
        },
        vocab_size=49155,
        num_experts_per_tok=8,
        max_position_embeddings=131072,
    ),
    **_family(
        "lfm2",
        "hidden_size intermediate_size num_attention_heads",
        {"LiquidAI/LFM2-350M": (1024, 6656, 16), "LiquidAI/LFM2-1.2B": (2048, 12288, 32)},
        num_hidden_layers=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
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
    return SHAPES.get(path) or SHAPES.get(path.replace("-Instruct", "").replace("-Base", ""))
