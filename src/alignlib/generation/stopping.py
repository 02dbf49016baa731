"""Where a response ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from alignlib.core.errors import UserError
from alignlib.models.settings import DecodingSettings, SamplingSettings


def extra_stop_tokens(settings: SamplingSettings, tokenizer: Any) -> list[int]:
    """The ids of `sampling.stop_tokens`. Refuses one that is not a single token of the model."""
    ids = []
    for token in settings.stop_tokens:
        found = _ids_of(token, tokenizer)
        if len(found) != 1:
            raise UserError(
                f"sampling.stop_tokens: {token!r} is not one token of the model. Put text in sampling.stop."
            )
        ids += found
    return ids


def _ids_of(token: int | str, tokenizer: Any) -> list[int]:
    """The ids of a token that is given by its id, as the vocabulary spells it, or as it reads. Empty if unknown."""
    if isinstance(token, int):
        return [token] if 0 <= token < len(tokenizer) else []
    if (known := tokenizer.get_vocab().get(token)) is not None:
        return [known]
    ids = tokenizer.encode(token, add_special_tokens=False)
    return [] if tokenizer.unk_token_id in ids else ids


@dataclass(frozen=True)
class Stopping:
    """The three things that end a response: a stop token, a string of `sampling.stop`, and the limit."""

    settings: SamplingSettings
    tokens: Sequence[int]
    tokenizer: Any
    is_causal: bool

    def limit(self, prompt_length: int) -> int:
        """The most tokens in the response to a prompt."""
        if not isinstance(self.settings, DecodingSettings):
            return self.settings.max_new_tokens
        used = prompt_length if self.is_causal else 0
        if used >= self.settings.max_length:
            raise UserError(f"A prompt has {used} tokens, which leaves no room in max_length. Raise it.")
        return min(self.settings.max_new_tokens, self.settings.max_length - used)

    def end_in(self, before: int, response: list[int], drawn: list[int]) -> int | None:
        """How many of the tokens `drawn` complete a response, which follows the token `before`. None if it goes on."""
        end = next((count for count, token in enumerate(drawn, 1) if token in self.tokens), None)
        if not self.settings.stop:
            return end
        reach = max(len(string.encode()) for string in self.settings.stop) + 1  # the most tokens that a string spans
        earlier, drawn = response[-reach:], drawn[:end]
        if len(drawn) > 1 and not self._has_string(before, earlier + drawn):  # one look spares one for each token
            return end
        counts = range(1, len(drawn) + 1)
        return next((count for count in counts if self._has_string(before, (earlier + drawn[:count])[-reach:])), end)

    def _has_string(self, before: int, tail: list[int]) -> bool:
        """The tokens are decoded after the token `before`, since SentencePiece drops a text's first space."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = decode([before, *tail]).removeprefix(decode([before]))
        return any(string in text for string in self.settings.stop)
