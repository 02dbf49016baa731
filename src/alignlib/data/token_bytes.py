"""The bytes that each token of a vocabulary stands for. Decoding cannot tell, as one may be part of a character."""

import json
import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def token_bytes(tokenizer: Any) -> list[bytes]:
    """For each id, its bytes. Those of a kind of tokenizer that is not known here are its own spelling."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {}
    is_byte_level = "ByteLevel" in json.dumps([rules.get("decoder"), rules.get("pre_tokenizer")])
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}

    def spelled(index: int, token: str | None) -> bytes:
        if index in added or token is None:
            return added.get(index, "").encode()
        if is_byte_level and all(character in byte_of for character in token):
            return bytes(byte_of[character] for character in token)
        if one := _ONE_BYTE.fullmatch(token):
            return bytes.fromhex(one[1])
        return token.replace("▁", " ").encode()

    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    return [spelled(index, token) for index, token in enumerate(tokens)]
