"""From text to token ids, with control over where tokens may merge and which texts become special tokens."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from alignlib.data.files import Malformed

# A marker that forces a token boundary. It is a lone surrogate, which no accepted text contains.
CUT = "\ud800"
SURROGATE = re.compile("[\ud800-\udfff]")


class Encoder:
    """A wrapper around a tokenizer that encodes the pieces of a row separately. Each `Template` makes one.

    It adds no special tokens unless asked, and can keep a user's text from being read as one.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._reserved = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.reserve(tokenizer.all_special_tokens)
        wrapped = tokenizer.encode("a")  # this call also clears any truncation saved with the tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        bare = self._ids("a")
        start = next(at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare)
        # The tokens that the tokenizer adds before and after every text, such as BOS.
        self.opening: list[int] = wrapped[:start]
        self.closing: list[int] = wrapped[start + len(bare) :]
        # Read once, as transformers looks an id up on every access. GPT-2 has one token for unknown, EOS and BOS.
        self.bos_id: int | None = tokenizer.bos_token_id
        is_shared = tokenizer.unk_token_id in (tokenizer.eos_token_id, self.bos_id)
        self.unknown_id: int | None = None if is_shared else tokenizer.unk_token_id
        # SentencePiece adds a space before every text. To avoid it, we encode after a line feed and drop these ids.
        self._guard = self._ids("\n") if tokenizer.convert_ids_to_tokens(bare)[0] != "a" else []

    def reserve(self, tokens: Iterable[str]) -> None:
        """Adds `tokens` to those that count as special, which the pattern `special` matches."""
        self._reserved.update(tokens)
        self.special = re.compile("|".join(map(re.escape, sorted(self._reserved, key=len, reverse=True))) or "(?!)")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer's vocabulary, rules and special tokens. It is part of cache names."""
        rules = self._backend.to_str() if self._backend else json.dumps(self.tokenizer.get_vocab(), sort_keys=True)
        roles = json.dumps(self.tokenizer.special_tokens_map, sort_keys=True, default=str)
        return hashlib.sha256((rules + roles).encode()).hexdigest()

    def quoted(self, value: Any, specials_are_meant: bool = False) -> Any:
        """Escapes the special tokens that a text spells, by putting a `CUT` into each, so that they stay plain text.

        `value` may be a text, or lists and dicts of texts. With `specials_are_meant`, texts are only checked.
        """
        if isinstance(value, str):
            if not value.isascii() and SURROGATE.search(value):
                raise Malformed("its text holds half of a surrogate pair, which is not a character. Remove it.")
            return value if specials_are_meant else self.special.sub(_with_cut, value)
        if isinstance(value, dict):
            return {
                self.quoted(key, specials_are_meant): self.quoted(inner, specials_are_meant)
                for key, inner in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.quoted(inner, specials_are_meant) for inner in value]
        return value

    def quoted_strictly(self, text: str) -> str:
        """`quoted`, for a text that nobody vouches for. It also escapes tags such as `</tool_response>`.

        Those are the added tokens that the chat template writes, which a tokenizer may not call special.
        """
        return self._tags.sub(_with_cut, self.quoted(text))

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        source = str(self.tokenizer.chat_template)
        added = [token for token in self.tokenizer.get_added_vocab() if token[0] in "<[" and token[1:]]
        tags = [token for token in added if token in source or "tool" in token]
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """The ids of a text, with a token boundary at each `CUT` and no BOS or EOS added.

        With `continues`, the text follows other tokens, so SentencePiece must not add its leading space.
        """
        first, *rest = text.split(CUT)
        ids = self._continuation(first) if continues else self._ids(first)
        return ids + [token for piece in rest for token in self._continuation(piece)]

    def opened(self, ids: list[int]) -> list[int]:
        """The ids with the tokenizer's `opening` in front, unless they start with it already."""
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def decode(self, ids: list[int], shown: Collection[int] = ()) -> str:
        """The text of some ids, without special tokens other than those that are `shown`."""
        if shown:
            ids = [token for token in ids if token in shown or token not in self.special_ids]
        return self.tokenizer.decode(ids, skip_special_tokens=not shown, clean_up_tokenization_spaces=False)

    def spelled(self, ids: list[int]) -> str:
        """The text of some ids, with every special token."""
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def special_ids(self) -> set[int]:
        """The tokens that the tokenizer leaves out of a decoded text."""
        marked = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return marked | set(self.tokenizer.all_special_ids)

    def _continuation(self, text: str) -> list[int]:
        if self._guard and (ids := self._ids("\n" + text))[: len(self._guard)] == self._guard:
            return ids[len(self._guard) :]
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        if self._backend:  # several times as fast as transformers' wrapper on a short text
            return self._backend.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False)


def _with_cut(match: re.Match[str]) -> str:
    return match[0][0] + CUT + match[0][1:]
