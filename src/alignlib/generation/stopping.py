"""Where a response ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from alignlib.core.errors import UserError
from alignlib.models.settings import SamplingSettings


def extra_stop_tokens(settings: SamplingSettings, tokenizer: Any) -> list[int]:
    """The ids of `sampling.stop_tokens`. Refuses one that is not a single token of the model."""
    ids = []
    for token in settings.stop_tokens:
        if isinstance(token, int):
            found = [token] if 0 <= token < len(tokenizer) else []
        else:  # as the vocabulary spells it, or as it reads
            known = tokenizer.get_vocab().get(token)
            found = tokenizer.encode(token, add_special_tokens=False) if known is None else [known]
            found = [] if known is None and tokenizer.unk_token_id in found else found
        if len(found) != 1:
            raise UserError(
                f"sampling.stop_tokens: {token!r} is not one token of the model. Put text in sampling.stop."
            )
        ids += found
    return ids


@dataclass(frozen=True)
class StopStrings:
    """Finds the strings of `sampling.stop` in a response as it grows."""

    strings: Sequence[str]
    tokenizer: Any

    @property
    def reach(self) -> int:
        """The most tokens that a stop string can span."""
        return max(len(string.encode()) for string in self.strings) + 1

    def found(self, before: int, tail: list[int]) -> bool:
        """Whether the last tokens of a response hold a stop string.

        They are decoded after the token `before`, since SentencePiece drops a text's first space.
        """
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = decode([before, *tail]).removeprefix(decode([before]))
        return any(string in text for string in self.strings)
