"""Random models of OPT's shapes, and rows for them, so that a benchmark needs no download."""

import random
from pathlib import Path

VOCABULARY = 50272
SHAPES = {
    "1.3b": {"hidden_size": 2048, "ffn_dim": 8192, "num_hidden_layers": 24, "num_attention_heads": 32},
    "350m": {
        "hidden_size": 1024,
        "ffn_dim": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "word_embed_proj_dim": 512,
        "do_layer_norm_before": False,
    },
    "tiny": {"hidden_size": 32, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
}


def save_model(folder: Path, shape: str, scores: bool = False) -> Path:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {"</s>" if index == 2 else f"w{index}": index for index in range(VOCABULARY)}
    backend = Tokenizer(models.WordLevel(words, unk_token="w3"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    config = transformers.OPTConfig(vocab_size=VOCABULARY, num_labels=1, dropout=0.0, **SHAPES[shape])
    kind = transformers.OPTForSequenceClassification if scores else transformers.OPTForCausalLM
    kind(config).to(torch.float16).save_pretrained(folder)  # as the real ones are stored
    return folder


def text(tokens: int, generator: random.Random) -> str:
    return "".join(f" w{generator.randrange(4, VOCABULARY)}" for _ in range(tokens))
