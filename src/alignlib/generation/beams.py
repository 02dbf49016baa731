"""Beam search, which is transformers' own."""

import torch
from transformers import GenerationConfig

from alignlib.generation.generator import Response
from alignlib.generation.stopping import Stopping
from alignlib.models.classes import decoder_of
from alignlib.models.kernels.attention import IMPLEMENTATION
from alignlib.models.network import Network
from alignlib.models.settings import DecodingSettings


def beam_search(network: Network, settings: DecodingSettings, stopping: Stopping, prompt: list[int]) -> Response:
    """The best response to one prompt. It runs alone, so that no padding changes it. The weights must be whole."""
    model, own = network.model, network.model.generation_config
    # In place of the checkpoint's, whose settings would otherwise fill in what ours leaves out.
    model.generation_config = GenerationConfig(
        num_beams=settings.beams,
        max_new_tokens=stopping.limit(len(prompt)),
        repetition_penalty=settings.repetition_penalty,
        no_repeat_ngram_size=settings.no_repeat_ngram,
        eos_token_id=list(stopping.tokens),
        pad_token_id=network.pad_id,
        decoder_start_token_id=getattr(model.config, "decoder_start_token_id", None),
        suppress_tokens=list(range(len(stopping.tokenizer), model.config.get_text_config().vocab_size)) or None,
    )
    text_config = decoder_of(model).config
    if network.packs:
        text_config._attn_implementation = "eager"
    try:
        ids = network.tensor([prompt])
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), synced_gpus=False)[0].tolist()
    finally:
        model.generation_config = own
        if network.packs:
            text_config._attn_implementation = IMPLEMENTATION
    tokens = tokens[1 if model.config.is_encoder_decoder else len(prompt) :]
    end = next((at + 1 for at, token in enumerate(tokens) if token in stopping.tokens), None)
    return Response(tokens[:end], {}, stopped=end is not None)
