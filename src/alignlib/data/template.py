"""Chat templates: from a prompt and its reply to rows of tokens. A chat's special tokens are added only here."""

import datetime
import itertools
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

# Some templates write today's date. They get a fixed one, or a resumed run would see different tokens.
TODAY = datetime.date(2025, 1, 1)
# Probes, which are rendered to find out what a template writes.
_ASKED, _ANSWERED = said("user", "@asked@"), said("assistant", "@answered@")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "called_tool", "arguments": {"a": 1}}}
_TOOL = {"name": "listed_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}


@dataclass
class Template:
    """A tokenizer's chat template, and what we need to know about it to find the replies in its text.

    A run makes one for its policy, and one for each teacher or reward model that reads text differently. It learns what
    the template does by rendering probe messages.

    Attributes:
        tokenizer: The tokenizer, with the run's `TokenizerChanges` applied.
        formatted: The value of `data.formatted`: texts already have their markup and their special tokens.
        encoder_decoder: Whether an encoder reads the prompt and a decoder writes the reply.
        key: The setting that error messages name.
        source: The template's Jinja text.
        name: That of a built-in template, or "the chat template".
        lead: The space that the template puts between the prompt and a reply, if it has one.
        end: The token that ends a reply, as text.
    """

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
        # Some tokenizers do not mark their role markers as special, so we do. Users may still write reasoning tags.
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
        """The ids of a prompt as sampling needs it, up to where the reply starts."""
        if self._is_bare(record):
            return self._opening(self._quoted(record.prompt), bare=True)
        return self._opening(self._render(*self._adapted(record, []), generating=True), bare=False)

    def rows(self, record: Record, reply: Sequence[Message], every_turn: bool = False) -> list[Row]:
        """The rows that train `reply`, and with `every_turn` the assistant's earlier turns too.

        Usually that is one row, in which the turns between replies are ignored spans. An earlier turn gets a row of its
        own if the whole chat does not show it as it was written, as when a template drops earlier reasoning. It also
        does for an encoder-decoder, whose decoder cannot read the turns between.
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
        """The ids that a reward model reads: the whole rendered chat, tokenised in one piece as transformers would."""
        if text := self._bare_reply(record, reply):
            return self._opening(self._quoted(record.prompt) + text, bare=True)
        return self._opening(self._render(*self._adapted(record, reply)), bare=False)

    def response_text(self, row: Row) -> str:
        """A row's response as text, without its stop token.

        It is decoded after the prompt's last tokens, because SentencePiece drops the space that starts a text.
        """
        context = [] if self.encoder_decoder else row.prompt[-8:]
        response = row.response[:-1] if row.stopped and not row.keeps_end else row.response
        before, both = self.encoder.decode(context), self.encoder.decode(context + response)
        return both[len(before) :] if both.startswith(before) else self.encoder.decode(response)

    def unended(self, text: str) -> str:
        """A reply's text without a stop token spelled at its end, so that it does not get a second one."""
        ends = (end for end in (self.end, self.tokenizer.eos_token) if end and text.rstrip().endswith(end))
        return text.rstrip().removesuffix(end) if (end := next(ends, None)) else text

    def _is_bare(self, record: Record) -> bool:
        """Whether the prompt is *bare*: it goes to the tokenizer as it is, without being rendered."""
        if record.tools or len(record.messages) > 1:
            return False
        if self.source.endswith(PLAIN):
            return record.conversation[0]["content"] == record.prompt
        return self.formatted and not record.messages

    def _bare_reply(self, record: Record, reply: Sequence[Message]) -> str | None:
        """The text and stop token of a simple reply to a bare prompt, or None if the chat must be rendered."""
        if self._is_bare(record) and len(reply) == 1 and not reply[0].get("tool_calls"):
            return self._quoted(self.unended(reply[0]["content"])) + self.end
        return None

    def _adapted(
        self, record: Record, reply: Sequence[Message], every_turn: bool = True
    ) -> tuple[list[Message], list[Any]]:
        """The chat and its tools, rewritten so that the template drops nothing, and with special tokens escaped.

        Without `every_turn`, the prompt's turns get a weight of 0, which marks them as not trained.
        """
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
        """Yields each row's texts, which are read and trained by turns. `turns` indexes the trained messages."""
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
        if not whole.startswith(prompt):  # the template opens a new reply differently from a past one
            if any(map(messages[-1].get, ("tool_calls", *REASONING))):
                raise Malformed("the template's reply does not continue its prompt. Use data.template=chatml.")
            content = messages[-1]["content"]
            if content.startswith("<"):  # the prompt may already end with the reply's opening tag, such as <think>
                opened = next((size for size in range(32, 3, -1) if prompt.endswith(content[:size])), 0)
                content = content[opened:]
            whole = prompt + self.lead + content
        answer = whole[len(prompt) :]
        return prompt, (answer.rpartition(self.end)[0] if self.end in answer else answer) + self.end

    def _row(self, pieces: list[str], record: Record, bare: bool) -> Row:
        """Tokenises the alternating texts of `_pieces`. The first is the prompt, and the last is a reply."""
        row = Row(self._opening(pieces[0], bare), record=record)
        for number, (before, piece) in enumerate(itertools.pairwise(pieces)):
            trained = number % 2 == 0
            # An encoder-decoder's reply starts a text of its own, so it has no leading space.
            text = piece.removeprefix(self.lead) if self.encoder_decoder else piece
            if not trained and before.endswith(self.end):  # the stop token may swallow the white space after it
                ids = self.encoder.encode(self.end + text)[1:]
            else:
                ids = self.encoder.encode(text, continues=not self.encoder_decoder)
            row = row.extended(ids, trained=trained, stopped=trained)
        return row

    def _opening(self, text: str, bare: bool) -> list[int]:
        """Tokenises the text that starts a row.

        A chat template writes its own BOS, so only a bare prompt gets one added. Only an encoder's input gets the
        tokenizer's closing tokens, since a causal model's text goes on.
        """
        ids = self.encoder.encode(text)
        if self.encoder_decoder:
            return self.encoder.opened(ids) + self.encoder.closing
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            return ids[1:]
        return self.encoder.opened(ids) if bare else ids

    def _quoted(self, value: Any) -> Any:
        return self.encoder.quoted(value, specials_are_meant=self.formatted)

    def _render(self, messages: list[Message], tools: Sequence[Any] = (), generating: bool = False) -> str:
        """The template's text for a chat. With `generating`, it ends with the opening of a new reply."""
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
        """Whether the template accepts a probe chat and writes all of `texts`, both as a prompt and with a reply."""
        try:
            both = self._render(messages, tools, generating=True), self._render([*messages, _ANSWERED], tools)
        except Malformed:
            return False
        return all(text in rendered for text in texts for rendered in both)
