"""Embeddings for the tokens that a run adds to a model's vocabulary."""

from contextlib import nullcontext
from typing import Any

import torch

from alignlib.core.errors import UserError
from alignlib.models.network import Writable
from alignlib.models.source import ModelSource

PAD = "<|pad|>"


def add_embeddings(model: Any, new_tokens: range, writable: Writable) -> None:
    """Gives each new token a row in the embedding and in the head, and grows those layers if they are too small.

    A new row starts as the mean of the old ones, which needs no random numbers and is never a likely prediction.
    """
    if not new_tokens:
        return
    if new_tokens.stop > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(new_tokens.stop, mean_resizing=False)
    weights = _vocabulary_weights(model)
    with writable(weights):
        for weight in weights:
            _start_rows(weight.data, new_tokens)


def with_new_rows(weight: torch.Tensor, new_tokens: range) -> torch.Tensor:
    """What `add_embeddings` makes of one weight that has a row for each token. The one given may be changed."""
    if not new_tokens:
        return weight
    if new_tokens.stop > len(weight):
        weight = torch.cat([weight, weight.new_zeros(new_tokens.stop - len(weight), *weight.shape[1:])])
    _start_rows(weight, new_tokens)
    return weight


def vocabulary_names(model: Any) -> set[str]:
    """The names of the weights that have a row for each token. A tied weight has several."""
    weights = set(_vocabulary_weights(model))
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight in weights}


def check_embeddings_learn(model: Any, source: ModelSource) -> None:
    """Refuses an adapter that would leave the embeddings of new tokens untrained."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if source.new_tokens and not all(any(weight.requires_grad for weight in each.parameters()) for each in layers):
        names = [
            name.rpartition(".")[2] for name, module in model.named_modules() if any(module is each for each in layers)
        ]
        tokens = " and ".join(source.tokenizer.convert_ids_to_tokens(list(source.new_tokens)))
        raise UserError(
            f"LoRA leaves the embeddings frozen, so the model could not learn the new {tokens}. "
            f"Set {source.key}.lora.modules_to_save=[{','.join(names)}]."
        )


def separate_padding(model: Any, tokenizer: Any, stops: set[str | None]) -> range:
    """Gives an exported reward model a padding token that is none of the `stops`, the tokens that may end a row.

    transformers scores a row at its last token that is not padding, and we trained the score at the very last one.
    Returns the ids that this added to the vocabulary.
    """
    first = len(tokenizer)
    if tokenizer.pad_token is None or tokenizer.pad_token in stops:
        tokenizer.add_special_tokens({"pad_token": PAD})
    added = range(first, len(tokenizer))
    add_embeddings(model, added, nullcontext)
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"  # left padding would shift absolute positions, such as GPT-2's
    return added


def _start_rows(weight: torch.Tensor, new_tokens: range) -> None:
    weight[new_tokens.start : new_tokens.stop] = weight[: new_tokens.start].float().mean(0)


def _vocabulary_weights(model: Any) -> list[Any]:
    """The weights that have a row for each token. A tied weight is listed once."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return list(dict.fromkeys(weight for layer in layers for weight in layer.parameters()))
