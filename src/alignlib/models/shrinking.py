"""A small random model with the structure of a large one, on which a fast path can be tried in a moment."""

import copy
import math
import re
from typing import Any

import torch

from alignlib.models.blocks import blocks_of

HEADS, HEAD_SIZE, EXPERTS, VOCABULARY = 4, 16, 4, 96
HIDDEN = HEADS * HEAD_SIZE
REACH = 16  # what a window, or any large number of unknown meaning, becomes. Rows that are longer show what it does.
POSITIONS = 4096  # enough for the tokens of an image
LARGE = 64  # a number of unknown meaning above this may be a count of tokens
SMALL_ENOUGH = 40_000_000  # weights

# What a key becomes, by the first pattern that matches its name.
_WIDTHS = [
    (
        r"(hidden_size|n_embd|d_model|embed_dim|embedding_(size|dim)|emb_dim|word_embed_proj_dim|out_hidden_size)",
        HIDDEN,
    ),
    (r"(lru_width|attention_hidden_size|block_dim|conv_dim|mm_hidden_size|projection_dim|output_proj_dims)", HIDDEN),
    (r"mamba_d_ssm", 2 * HIDDEN),
    (r"mamba_(n|num)_heads|n_mamba_heads", 2 * HEADS),
    (r".*(qk_rope|qk_nope)_head_dim|rotary_dim", HEAD_SIZE // 2),
    (r".*(head_dim|head_size|d_head|kv_channels).*", HEAD_SIZE),
    (r".*(_groups?|ngroups)", 1),
    (r".*(_heads|n_head)", HEADS),
    (r".*(intermediate|ffn|inner|_ff|dff).*", 2 * HIDDEN),
    (r".*(rank|state_size|d_state)", HEAD_SIZE),
]
_LENGTHS = [
    (r"original_max_position_embeddings", REACH),
    (r"(max_.*(position|seq|length|target)|n_positions|n_ctx|context_length|seq_length).*", POSITIONS),
    (r"index.*(topk|budget).*", POSITIONS),  # choosing among keys would turn on ties. Such attention never packs.
    (r".*(window_size|window|chunk_size)", REACH),
]
_EXPERTS = re.compile(r"(num_local|num|n_routed|moe_num|num_routed)_experts")
_CHOSEN = re.compile(r"(num_experts_per_tok.*|moe_top_?k|top_k_experts|moe_k|experts_per_token|num_selected_experts)")
_KEY_HEADS = re.compile(r".*(key_value|kv|key)_(n_)?heads")
_STRUCTURE = re.compile(
    r".*(layer|theta|base|seed|_dense|blocks|depth|eps|limit|cap|multiplier|scalar|factor|_max|_ids?).*"
)
_LAST = re.compile(r"(o|out|down)_proj")  # of a layer. These are kept small, or depth would magnify rounding.
_TOKEN = re.compile(r".*token_(id|index)|(pad|bos|eos|unk|mask)_index")


def shrunken(config: Any, narrow: bool = True, chosen_experts: int = EXPERTS, same_tokens: bool = False) -> Any:
    """A config with the same blocks, and short windows. With `narrow` the blocks are also small.

    By default every expert is chosen, so that no rounding can change the choice. With `same_tokens` the vocabulary
    stays, so that the model's own tokenizer fits. What cuts an image into patches always stays.
    """
    settings = _shrunken(config.to_dict(), narrow, chosen_experts, same_tokens, {})
    settings.pop("quantization_config", None)
    return type(config).from_dict(settings)


def random_model(model_class: Any, config: Any, seed: int = 0, **options: Any) -> Any:
    """A model in which every weight matters. One that a model starts at zero would hide the layer behind it."""
    with torch.device("meta"):
        size = sum(weight.numel() for weight in model_class._from_config(copy.deepcopy(config)).parameters())
    if size > SMALL_ENOUGH + 4 * HIDDEN * config.get_text_config().vocab_size:
        raise ValueError(f"it still has {size:,} weights")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = model_class._from_config(copy.deepcopy(config), dtype=torch.float32, **options)
        depth = max(len(blocks_of(model)), 1)
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and not name.endswith(("A_log", "bias")):
                weight.normal_(std=weight.shape[-1] ** -0.5 * (depth**-0.5 if _LAST.search(name) else 1))
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
        model.get_input_embeddings().weight.normal_(std=0.5)
    return model.eval()


def _shrunken(given: dict[str, Any], narrow: bool, chosen: int, same_tokens: bool, ids: dict[int, int]) -> dict:
    """`ids` has the new id of each special token, which is the same in every part of the config."""
    settings = dict(given)
    sees = "patch_size" in given
    for key, value in given.items():
        name = str(key)
        if isinstance(value, dict):
            settings[key] = _shrunken(value, narrow, chosen, same_tokens, ids)
        elif _TOKEN.fullmatch(name):
            settings[key] = value if same_tokens else _renumbered(value, ids)
        elif isinstance(value, list) and value and all(type(each) is int for each in value):
            if "intermediate" in name or name.endswith("heads_per_layer"):
                settings[key] = [
                    _number(name.removesuffix("_per_layer"), each, given, narrow, chosen) for each in value
                ]
        elif type(value) is int and value > 0:
            if "vocab_size" in name:
                settings[key] = value if same_tokens else min(value, VOCABULARY)
            elif not sees or any(re.fullmatch(pattern, name) for pattern, _ in _WIDTHS):
                settings[key] = _number(name, value, given, narrow, chosen)
    if narrow:
        _fit_rotation(settings)
    return settings


def _renumbered(value: Any, ids: dict[int, int]) -> Any:
    if isinstance(value, list):
        return [_renumbered(each, ids) for each in value]
    return ids.setdefault(value, len(ids)) if type(value) is int and value >= 0 else value


def _number(name: str, value: int, others: dict[str, Any], narrow: bool, chosen: int) -> int:
    if _EXPERTS.fullmatch(name):
        return EXPERTS if value > 1 else value
    if _CHOSEN.fullmatch(name):
        return chosen
    for pattern, size in _LENGTHS:
        if re.fullmatch(pattern, name):
            return size if size == POSITIONS else min(value, size)
    if narrow and (related := _related(name, value, others)):
        return related
    if _KEY_HEADS.fullmatch(name):
        is_grouped = value < (others.get("num_attention_heads") or others.get("n_heads") or value)
        return min(value, HEADS // 2 if is_grouped else HEADS) if narrow else value
    for pattern, size in _WIDTHS:
        if re.fullmatch(pattern, name):
            return size if narrow or "group" in name else value
    is_kept = value <= LARGE or (_STRUCTURE.fullmatch(name) and not name.endswith("_input"))
    return value if is_kept or (not narrow and re.search("dim|size|width", name)) else REACH


def _related(name: str, value: int, others: dict[str, Any]) -> int | None:
    """The narrow value of a key that must keep its relation to another."""
    if name == "head_dim" and value == others.get("qk_rope_head_dim"):
        return HEAD_SIZE // 2
    if name == "num_heads" and "expand" in others:  # Mamba-2's heads fill its expanded width
        return HEADS * others["expand"]
    if name.startswith("attention_h") and others.get("attention_hidden_size") == 2 * others.get("hidden_size", 0):
        return 2 * (HIDDEN if name == "attention_hidden_size" else HEAD_SIZE)
    return None


def _fit_rotation(settings: dict[str, Any]) -> None:
    """Fits the lists that have an entry for each of RoPE's frequencies to the narrow heads."""
    rope = settings.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    share = rope.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1
    count = math.ceil(int(HEAD_SIZE * share) / 2)
    for key in rope.keys() & {"short_factor", "long_factor"}:
        rope[key] = [rope[key][at * len(rope[key]) // count] for at in range(count)]
    if sections := rope.get("mrope_section"):
        each = count // len(sections)
        rope["mrope_section"] = [each] * (len(sections) - 1) + [count - each * (len(sections) - 1)]
