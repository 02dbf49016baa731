"""From a prompt and its reply to tokens. Special tokens are added here and nowhere else."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from alignlib.core.batch import Message, Record, Row
from alignlib.core.errors import UserError, first_line
from alignlib.data.encoder import Encoder
from alignlib.data.files import Malformed
from alignlib.data.messages import REASONING, is_blank, said, without_system, without_tools
from alignlib.data.tokenizer_changes import NAMED, PLAIN

# Some templates write today's date, which would make a run differ from its resume.
TODAY = datetime.date(2025, 1, 1)
_ASKED, _ANSWERED = said("user", "@asked@"), said("assistant", "@answered@")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "called_tool", "arguments": {"a": 1}}}
_TOOL = {"name": "listed_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}


@dataclass
class Template:
    """The tokenizer's chat template, with what must be known of it to find the replies in its text."""

    tokenizer: Any
    formatted: bool = False
    encoder_decoder: bool = False
    key: str = "data.template"

    def __post_init__(self) -> None:
        self.encoder = Encoder(self.tokenizer)
        self.source: str = self.tokenizer.get_chat_template()
        self.name = next((name for name, text in NAMED.items() if self.source.endswith(text)), "the chat template")
        try:
            prompt, whole = self._render([_ASKED], generating=True), self._render([_ASKED, _ANSWERED])
        except Malformed as error:
            raise UserError(f"{self.key}: {error}") from error
        if "@asked@" not in prompt or "@answered@" not in whole:
            raise UserError(f"{self.key}: the template must write the `content` of each of its `messages`.")
        before, _, after = whole.rpartition("@answered@")
        self.lead = " " if before == f"{prompt} " else ""  # a space that the model writes before its reply
        # Some tokenizers do not mark their role markers as special. Tags for reasoning are the user's to write.
        self.encoder.reserve(
            token
            for token in self.tokenizer.get_added_vocab()
            if token in prompt and token.strip() and "think" not in token
        )
        written = self.encoder.special.search(after)
        self.end: str = written[0] if written else self.tokenizer.eos_token
        if not self.end:
            raise UserError(f"{self.tokenizer.name_or_path} has no token that ends a reply. Set data.end_of_turn.")
        system = said("system", "@system@")
        self._knows_system = self._writes(["@system@"], [system, _ASKED])
        self._knows_later_system = self._writes(["@system@"], [_ASKED, _ANSWERED, system, _ASKED])
        result = said("tool", "@result@") | {"tool_call_id": _CALL["id"]}
        chat = [_ASKED, said("assistant", "") | {"tool_calls": [_CALL]}, result]
        tools = [{"type": "function", "function": _TOOL}]
        self._knows_tools = self._writes(["listed_tool", "called_tool", "@result@"], chat, tools)

    def prompt(self, record: Record) -> list[int]:
        """What a model continues."""
        if self._is_bare(record):
            return self._opening(self._quoted(record.prompt), bare=True)
        return self._opening(self._render(*self._adapted(record, []), generating=True), bare=False)

    def rows(self, record: Record, reply: Sequence[Message], every_turn: bool = False) -> list[Row]:
        """One row whose targets are the reply, or each of the assistant's turns.

        A turn gets a row of its own where the whole chat does not show it as it was written, as when a template
        drops earlier reasoning, and where a decoder cannot read the turns between.
        """
        if text := self._bare_reply(record, reply):
            return [self._row([self._quoted(record.prompt), text], record, bare=True)]
        messages, tools = self._adapted(record, reply, every_turn)
        turns = [
            at
            for at, message in enumerate(messages)
            if at and message["role"] == "assistant" and message.get("weight") != 0 and not is_blank(message)
        ]
        return [self._row(pieces, record, bare=False) for pieces in self._pieces(messages, tools, turns)]

    def whole(self, record: Record, reply: Sequence[Message]) -> list[int]:
        """What a reward model reads: the template's whole text, tokenised as transformers would."""
        if text := self._bare_reply(record, reply):
            return self._opening(self._quoted(record.prompt) + text, bare=True)
        return self._opening(self._render(*self._adapted(record, reply)), bare=False)

    def response_text(self, row: Row) -> str:
        """Decoded after the prompt's end, because SentencePiece drops the space that starts a text."""
        context = [] if self.encoder_decoder else row.prompt[-8:]
        response = row.response[:-1] if row.stopped and not row.keeps_end else row.response
        before, both = self.encoder.decode(context), self.encoder.decode(context + response)
        return both[len(before) :] if both.startswith(before) else self.encoder.decode(response)

    def unended(self, text: str) -> str:
        """A reply that spells its end gets no second one."""
        ends = (end for end in (self.end, self.tokenizer.eos_token) if end and text.rstrip().endswith(end))
        return text.rstrip().removesuffix(end) if (end := next(ends, None)) else text

    def _is_bare(self, record: Record) -> bool:
        """Whether the prompt goes to the tokenizer as it is."""
        if record.tools or len(record.messages) > 1:
            return False
        if self.source.endswith(PLAIN):
            return record.conversation[0]["content"] == record.prompt
        return self.formatted and not record.messages

    def _bare_reply(self, record: Record, reply: Sequence[Message]) -> str | None:
        if self._is_bare(record) and len(reply) == 1 and not reply[0].get("tool_calls"):
            return self._quoted(self.unended(reply[0]["content"])) + self.end
        return None

    def _adapted(
        self, record: Record, reply: Sequence[Message], every_turn: bool = True
    ) -> tuple[list[Message], list[Any]]:
        """The chat and its tools, in a form of which the template loses nothing."""
        prompt: list[Message] = [message if every_turn else message | {"weight": 0} for message in record.conversation]
        messages = [
            message | {"content": self.unended(message["content"])} if message["role"] == "assistant" else message
            for message in (*prompt, *reply)
        ]
        tools = record.tools
        if not self._knows_tools:
            messages, tools = without_tools(messages, tools), []
        for name in REASONING:
            if name not in self.source and any(message.get(name) for message in messages):
                raise Malformed(f"the template would lose a message's {name}. Put the reasoning into its content.")
        if not self._knows_later_system and any(message["role"] == "system" for message in messages[1:]):
            raise Malformed("the template would lose a system turn that does not come first. Move it.")
        return self._quoted(messages if self._knows_system else without_system(messages)), self._quoted(tools)

    def _pieces(self, messages: list[Message], tools: list[Any], turns: list[int]) -> Iterator[list[str]]:
        """For each row, texts that are in turn read and trained."""
        if not turns:
            return
        last_prompt, last_answer = self._exchange(messages[: turns[-1] + 1], tools)
        pieces, done = [], 0
        for turn in turns[:-1]:
            prompt, answer = self._exchange(messages[: turn + 1], tools)
            shown = [each for each in (answer, answer.removesuffix(self.end)) if last_prompt.startswith(prompt + each)]
            if shown and len(prompt) >= done and not self.encoder_decoder:
                pieces += [prompt[done:], shown[0]]
                done = len(prompt) + len(shown[0])
            else:
                yield [prompt, answer]
        yield [*pieces, last_prompt[done:], last_answer]

    def _exchange(self, messages: list[Message], tools: list[Any]) -> tuple[str, str]:
        """The prompt that sampling would see before the last message, and that message up to its stop token."""
        prompt, whole = self._render(messages[:-1], tools, generating=True), self._render(messages, tools)
        if not whole.startswith(prompt):  # the template opens a new reply in another way than a past one
            if any(map(messages[-1].get, ("tool_calls", *REASONING))):
                raise Malformed("the template's reply does not continue its prompt. Use data.template=chatml.")
            content = messages[-1]["content"]
            opened = next((size for size in range(32, 3, -1) if prompt.endswith(content[:size])), 0)  # such as <think>
            whole = prompt + self.lead + content[opened * content.startswith("<") :]
        answer = whole[len(prompt) :]
        return prompt, (answer.rpartition(self.end)[0] if self.end in answer else answer) + self.end

    def _row(self, pieces: list[str], record: Record, bare: bool) -> Row:
        response: list[int] = []
        ignored = []
        for number, piece in enumerate(pieces[1:]):
            start = len(response)
            # A decoder starts a text of its own.
            text = piece.removeprefix(self.lead) if self.encoder_decoder else piece
            if number % 2 and pieces[number].endswith(self.end):  # a token may swallow the white space after it
                response += self.encoder.encode(self.end + text)[1:]
            else:
                response += self.encoder.encode(text, continues=not self.encoder_decoder)
            if number % 2:
                ignored.append((start, len(response)))
        return Row(self._opening(pieces[0], bare), response, stopped=True, record=record, ignored=ignored)

    def _opening(self, text: str, bare: bool) -> list[int]:
        """A chat template writes its own BOS. Only an encoder's text is closed: a causal one goes on."""
        ids = self.encoder.encode(text)
        if self.encoder_decoder:
            return self.encoder.opened(ids) + self.encoder.closing
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            return ids[1:]
        return self.encoder.opened(ids) if bare else ids

    def _quoted(self, value: Any) -> Any:
        return self.encoder.quoted(value, specials_are_meant=self.formatted)

    def _render(self, messages: list[Message], tools: Sequence[Any] = (), generating: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=generating,
                strftime_now=TODAY.strftime,
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise Malformed(f"the template refuses the chat: {first_line(error)}") from error

    def _writes(self, texts: list[str], messages: list[Message], tools: Sequence[Any] = ()) -> bool:
        try:
            both = self._render(messages, tools, generating=True), self._render([*messages, _ANSWERED], tools)
        except Malformed:
            return False
        return all(text in rendered for text in texts for rendered in both)
