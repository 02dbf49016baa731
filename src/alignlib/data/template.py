"""From text to tokens. Special tokens are added here and nowhere else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alignlib.core.batch import Row
from alignlib.core.errors import UserError


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    chat: bool

    @classmethod
    def named(cls, name: str, tokenizer: Any, key: str) -> "Template":
        if name == "chat" and not tokenizer.chat_template:
            raise UserError(f"{key}=chat, but {tokenizer.name_or_path} has no chat template. Set {key}=plain.")
        return cls(tokenizer, chat=name != "plain" and bool(tokenizer.chat_template))

    def prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """What a model continues."""
        if self.chat:
            return self._encode([self._render(user=prompt) for prompt in prompts])
        # A tokenizer that closes every text with EOS would end the prompt before the response starts.
        closes = self._encode(["a"])[0][-1] == self.tokenizer.eos_token_id
        return [ids[:-1] if closes else ids for ids in self._encode(prompts)]

    def exchanges(self, prompts: Sequence[str], responses: Sequence[str]) -> list[list[int]]:
        """What a reward model reads."""
        pairs = zip(prompts, responses, strict=True)
        return self._encode([self._render(user=p, assistant=r) if self.chat else p + r for p, r in pairs])

    def response_text(self, row: Row) -> str:
        """Decoded after the prompt's end, because SentencePiece drops the space that starts a text."""
        context = row.prompt[-8:]
        response = row.response[:-1] if row.stopped else row.response
        before, both = self._decode(context), self._decode(context + response)
        return both[len(before) :] if both.startswith(before) else self._decode(response)

    def _render(self, **turns: str) -> str:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=len(turns) == 1)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(list(texts), add_special_tokens=not self.chat, verbose=False)["input_ids"]
        bos = self.tokenizer.bos_token_id
        return [ids[1:] if ids[:2] == [bos, bos] else ids for ids in encoded]

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
