"""Tiny random models of real architectures, and other things that tests share."""

import contextlib
import json
import os
import socket
import string
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import alignlib
from alignlib.config.build import build_config
from alignlib.config.compose.request import Request
from alignlib.store.exports import RESULTS
from alignlib.training.context import TrainerRun
from alignlib.training.models import Models
from alignlib.training.plan import RunPlan
from support.shortcuts import shortcuts

SUPPORT = Path(__file__).parent
TOKENS = ["<unk>", "<s>", "</s>", *string.ascii_lowercase, " ", ".", ":"]
BOS, EOS = 1, 2
PROMPTS = ["the soup", "a", "we saw the film and it", "my old kettle", "this book", "so", "her second album was"]

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
MODERN = {**SHAPE, "intermediate_size": 48, "num_key_value_heads": 2}
GEMMA = {**MODERN, "head_dim": 8}
MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
ARCHITECTURES = {
    "gpt2": {**SHAPE, "scale_attn_by_inverse_layer_idx": True},  # with its default dropout of 0.1
    "opt": {**SHAPE, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "gpt_neox": {**SHAPE, "intermediate_size": 48},
    "llama": MODERN,
    "qwen2": {**MODERN, "use_sliding_window": True, **MIXED_WINDOWS},
    "qwen3": {**GEMMA, "use_sliding_window": True, **MIXED_WINDOWS},
    "mistral": {**MODERN, "sliding_window": 4},
    "gemma": GEMMA,
    "gemma2": {**GEMMA, **MIXED_WINDOWS, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
    "gemma3_text": {**GEMMA, **MIXED_WINDOWS},
    "cohere": {**MODERN, "logit_scale": 0.3},
    "granite": {**MODERN, "logits_scaling": 4.0, "attention_multiplier": 0.2},
    "olmo2": MODERN,
    "phi": MODERN,  # its head has a bias
    "phi3": {**MODERN, "sliding_window": 4},
    "smollm3": {**MODERN, "use_sliding_window": True, **MIXED_WINDOWS},
    "qwen3_moe": {**GEMMA, **EXPERTS},
    "qwen3_next": {**GEMMA, **EXPERTS, **DELTA_NET, "shared_expert_intermediate_size": 16},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": {**MODERN, "layer_types": ["conv", "full_attention"]},
    # These cannot be packed.
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "context_length": 128},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "bert": {**SHAPE, "intermediate_size": 48, "max_position_embeddings": 40},
}

PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, chosen, rejected in zip(
        PROMPTS,
        [" was good", " fine day", " shone", " sings.", " is wise", "o", " a joy to hear"],
        [" was far too cold", " bore", " stank of old fish", " leaks", " is long", " dull", " bad"],
        strict=True,
    )
]


# The oldest transformers that we accept runs a few models, and reads a few files, in other ways than the pinned one.
OLD_TRANSFORMERS = transformers.__version__.startswith("5.17.")


def make_tokenizer(tokens=TOKENS, adds="<s> $A", chat_template=None):
    """One token per character. The padding token is EOS, as it so often is."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    specials = [(token, vocabulary[token]) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=chat_template,
    )


def byte_tokenizer(merges=(), chat_template=None, extra=()):
    """It can spell anything, a byte at a time but for `merges`."""
    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, list(merges)))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )
    tokenizer.add_tokens(list(extra), special_tokens=True)
    return tokenizer


def save_byte_model(folder, architecture="llama", **options):
    tokenizer = byte_tokenizer(**options)
    return save_model(
        folder, architecture, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=2048
    )


def save_t5(folder, tied=True, seed=0):
    """Tied, it scales the decoder's output as T5 does. Untied, it is shaped like flan-T5."""
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": len(TOKENS)}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": EOS}
    kind = "relu" if tied else "gated-gelu"
    torch.manual_seed(seed)
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**shape, **ids, tie_word_embeddings=tied, feed_forward_proj=kind)
    )
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.2)
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(adds="$A </s>")
    tokenizer.pad_token = "<unk>"
    tokenizer.save_pretrained(folder)
    return folder


def save_model(folder, architecture, labels=0, seed=0, tokenizer=None, **overrides):
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    options = {"vocab_size": len(TOKENS), "initializer_range": 0.2, **ids, **ARCHITECTURES[architecture], **overrides}
    config = transformers.AutoConfig.for_model(architecture, **options, **({"num_labels": labels} if labels else {}))
    torch.manual_seed(seed)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):
                weight.normal_(std=0.1)
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def plain_model(folder, kind=None):
    """transformers' own forward pass, with nothing of ours in it."""
    if not kind:
        saved = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        kind = getattr(transformers, saved) if "ForConditional" in saved else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def plain_generator(folder):
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    return plain_model(folder, transformers.AutoModelForSeq2SeqLM) if is_t5 else plain_model(folder)


def plain_log_probs(model, row, temperature=1.0):
    """[response tokens, vocabulary] for one row alone."""
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([row.prompt]), labels=torch.tensor([row.response])).logits[0]
        return (logits / temperature).log_softmax(-1)
    logits = model(torch.tensor([row.prompt + row.response]), use_cache=False).logits[0]
    return (logits[len(row.prompt) - 1 : -1] / temperature).log_softmax(-1)


def at_targets(log_probs, row):
    return log_probs.gather(-1, torch.tensor(row.response)[:, None])[:, 0]


def reward(name):
    return ["reward=function", f"reward.target={SUPPORT / 'reward_functions.py'}:{name}"]


@shortcuts()
def plan(*arguments, **options):
    """A run's plan, of which nothing has been worked out yet."""
    return RunPlan(build_config(Request.parse(list(map(str, arguments))).compose()), **options)


@shortcuts()
def session(*arguments):
    """A loaded run that a test can step by hand."""
    settled = plan(*arguments)
    settled.settle()
    models = Models(settled)
    models.load()
    return TrainerRun(models)


def inputs(*arguments):
    """A run's plan as far as its template and data, with no weights."""
    read = plan(*arguments)
    read.read_data()
    return read


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def take_step(run, step):
    run.begin("train", step)
    run.plan.trainer.step(run, run.plan.data.batch(step, run.plan.step_size))
    return run.metrics.values()


@contextlib.contextmanager
def tokens_through(module):
    """Yields a list that gets the number of tokens in each call of a module."""
    counts = []
    with module.register_forward_hook(lambda _, inputs, output: counts.append(output.shape[:-1].numel())):
        yield counts


@shortcuts()
def train(*arguments, report=False):
    """Drawing the report would take a quarter of a tiny run."""
    with contextlib.nullcontext() if report else mock.patch("alignlib.reporting.report._page", return_value=""):
        return alignlib.Run(alignlib.compose(arguments)).train()


def command(*arguments, launcher=(sys.executable, "-m", "alignlib"), cwd=None, env=None, timeout=300):
    environment = os.environ | (env or {})
    words = [*map(str, launcher), *map(str, arguments)]
    return subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def read_lines(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def steps(folder):
    return [line for line in read_lines(Path(folder) / "metrics.jsonl") if "loss" in line]


def weights(folder):
    """Everything that a run exported, by file and name."""
    files = [file for name in RESULTS for file in (Path(folder) / name).glob("*.safetensors")]
    return {f"{file.parent.name}/{name}": value for file in files for name, value in load_file(file).items()}
