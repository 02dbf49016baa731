"""From text to token ids, in pieces that do not merge, and with users' text kept apart from control tokens."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from alignlib.data.files import Malformed

# Stands where no token may span. It is no character, so no text that we accept holds it.
CUT = "\ud800"
SURROGATE = re.compile("[\ud800-\udfff]")


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._reserved = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.reserve(tokenizer.all_special_tokens)
        wrapped = tokenizer.encode("a")  # which also clears any truncation that the tokenizer was saved with
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        bare = self._ids("a")
        start = next(at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare)
        # What the tokenizer puts around a text of its own accord, such as BOS.
        self.opening: list[int] = wrapped[:start]
        self.closing: list[int] = wrapped[start + len(bare) :]
        # SentencePiece puts a space before every text. Behind a line feed, which is then taken off, it cannot.
        self._guard = self._ids("\n") if tokenizer.convert_ids_to_tokens(bare)[0] != "a" else []

    def reserve(self, tokens: Iterable[str]) -> None:
        """Counts these among the special tokens."""
        self._reserved.update(tokens)
        self.special = re.compile("|".join(map(re.escape, sorted(self._reserved, key=len, reverse=True))) or "(?!)")

    @cached_property
    def fingerprint(self) -> str:
        rules = self._backend.to_str() if self._backend else json.dumps(self.tokenizer.get_vocab(), sort_keys=True)
        roles = json.dumps(self.tokenizer.special_tokens_map, sort_keys=True, default=str)
        return hashlib.sha256((rules + roles).encode()).hexdigest()

    def quoted(self, value: Any, specials_are_meant: bool = False) -> Any:
        """The value with a cut inside each special token that its texts spell, so that those stay text."""
        if isinstance(value, dict):
            return {
                self.quoted(key, specials_are_meant): self.quoted(inner, specials_are_meant)
                for key, inner in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.quoted(inner, specials_are_meant) for inner in value]
        if not isinstance(value, str):
            return value
        if SURROGATE.search(value):
            raise Malformed("its text holds half of a surrogate pair, which is no character. Remove it.")
        return value if specials_are_meant else self.special.sub(lambda match: match[0][0] + CUT + match[0][1:], value)

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """With `continues`, the text follows other tokens and gets no space of its own."""
        first, *rest = text.split(CUT)
        ids = self._continuation(first) if continues else self._ids(first)
        return ids + [token for piece in rest for token in self._continuation(piece)]

    def opened(self, ids: list[int]) -> list[int]:
        """With the tokenizer's opening, once."""
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _continuation(self, text: str) -> list[int]:
        if self._guard and (ids := self._ids("\n" + text))[: len(self._guard)] == self._guard:
            return ids[len(self._guard) :]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        if self._backend:  # several times as fast as the wrapper on a short text
            return self._backend.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False)
