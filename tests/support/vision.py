"""Tiny vision-language models with their processors, pictures for them, and transformers' own results."""

import copy
import json

import numpy
import PIL.Image
import torch
import transformers

from alignlib.data.image_processor import ImageProcessor
from support import tiny

TEXT = {**tiny.GEMMA, "head_dim": 16, "max_position_embeddings": 512, "initializer_range": 0.2}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"patch_size": 4, "image_size": 16, "initializer_range": 0.2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.2}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}),
}
GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
SQUARE = {"height": 16, "width": 16}
FAMILIES = {
    "idefics3": {
        "config": {"text_config": {"model_type": "llama", **TEXT}, "vision_config": TOWER, "scale_factor": 2},
        "tokens": {
            "image_token": "<image>",
            "fake": "<fake_token_around_image>",
            "end": "<end_of_utterance>",
            "whole": "<global-img>",
        },
        "written": "<image>",
        "images": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "processor": {"image_seq_len": 4},
    },
    "llava": {
        "config": {
            "text_config": {"model_type": "llama", **TEXT},
            "vision_config": {"model_type": "clip_vision_model", **TOWER},
            "vision_feature_layer": -1,
        },
        "tokens": {"image_token": "<image>"},
        "written": "<image>\\n",
        "images": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": SQUARE}),
        "processor": {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    },
    "gemma3": {
        "config": {"text_config": TEXT | tiny.MIXED_WINDOWS, "vision_config": TOWER, "mm_tokens_per_image": 16},
        "tokens": GEMMA_TOKENS,
        "written": "<boi>",
        "images": ("Gemma3", {"size": SQUARE}),
        "processor": {"image_seq_length": 16},
    },
    "gemma4": {
        "config": {
            "text_config": TEXT
            | tiny.MIXED_WINDOWS
            | {
                "global_head_dim": 16,
                "use_bidirectional_attention": "vision",
                "hidden_size_per_layer_input": 8,
                "vocab_size_per_layer_input": 300,
            },
            "vision_config": TOWER
            | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256, "pooling_kernel_size": 2},
        },
        "tokens": GEMMA_TOKENS
        | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>", "video_token": "<|video|>"},
        "written": "<soft>",
        "images": ("Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
    },
    "mistral3": {
        "config": {
            "text_config": {"model_type": "mistral", **TEXT},
            "vision_config": {"model_type": "pixtral", **TOWER, "image_size": 32, "head_dim": 8},
        },
        "tokens": {"image_token": "[IMG]", "line": "[IMG_BREAK]", "end": "[IMG_END]"},
        "written": "[IMG]",
        "images": ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": 4}),
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "qwen2_5_vl": QWEN
    | {
        "config": {
            "text_config": TEXT | {"hidden_size": 64, "rope_parameters": MROPE},
            "vision_config": QWEN_TOWER | {"out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]},
        }
    },
    "qwen3_vl": QWEN
    | {
        "config": {
            "text_config": TEXT | {"rope_parameters": MROPE},
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        }
    },
    "qwen3_5": QWEN
    | {
        "config": {
            "text_config": TEXT | tiny.DELTA_NET | {"rope_parameters": MROPE},
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 16},
        }
    },
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] + ':' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'WRITTEN' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def save_model(folder, model_type, seed=0, **text_options):

    family = copy.deepcopy(FAMILIES[model_type])
    plain = tiny.byte_tokenizer(extra=["<pad>", *family["tokens"].values()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens={name: token for name, token in family["tokens"].items() if name.endswith("_token")},
        chat_template=TEMPLATE.replace("WRITTEN", family["written"]),
    )
    ids = {
        f"{name}_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in family["tokens"].items()
        if name.endswith("_token")
    }
    special = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tokenizer.pad_token_id}
    family["config"]["text_config"] |= {"vocab_size": len(tokenizer), **special, **text_options}
    config = transformers.AutoConfig.for_model(model_type, **family["config"])
    config.update(ids | {"pad_token_id": tokenizer.pad_token_id})
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1 and weight.std() < 0.1:  # a projector that starts at zero would hide the image
                weight.normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    name, settings = family["images"]
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{name}ImageProcessor", **settings})
    )
    if "processor" in family:
        (folder / "processor_config.json").write_text(json.dumps(family["processor"]))
    return folder


def draw(path, seed, size=(24, 16)):
    pixels = numpy.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), numpy.uint8)
    PIL.Image.fromarray(pixels).save(path)
    return path


def rows_with_images(folder):
    """The usual pairs, of which five have an image, and one of those two."""
    sizes = [[(24, 16)], [], [(16, 16), (16, 40)], [(24, 16)], [(30, 30)], [], [(16, 16)]]
    return [
        pair | {"images": [draw(folder / f"{at}-{n}.png", 10 * at + n, size).name for n, size in enumerate(own)]}
        for at, (pair, own) in enumerate(zip(tiny.PAIRS, sizes, strict=True))
    ]


def plain_inputs(folder, messages, generating=True, **image_kwargs):
    """What the model's processor makes of a chat whose image parts have paths."""
    processor = ImageProcessor.load(folder, transformers.AutoConfig.from_pretrained(folder), image_kwargs).processor
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": generating}
    return dict(processor.apply_chat_template(messages, chat_template=processor.tokenizer.chat_template, **options))


def asking(text, paths):
    parts = [{"type": "image", "path": str(path)} for path in paths]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def plain_log_probs(model, inputs, response):
    """[response tokens]: transformers' log-probs after a prompt that `plain_inputs` has made."""
    inputs, start = dict(inputs), inputs["input_ids"].shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([response])], dim=1)
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(response)), value=name == "attention_mask")
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(-1, torch.tensor(response)[:, None])[:, 0]
