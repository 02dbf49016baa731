"""Fitting a row's chat to a template, so that the template loses nothing and the user's text stays text."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alignlib.core.batch import Message, Record
from alignlib.data.chat.reasoning import THINK, Block, Markers, with_switches_read
from alignlib.data.chat.renderer import Chat
from alignlib.data.chat.stops import Stops
from alignlib.data.chat.traits import Traits
from alignlib.data.encoder import CUT, Encoder
from alignlib.data.files import Malformed
from alignlib.data.messages import IMAGE, IMAGES, REASONING, said, template_kwargs_of, without

CONTINUED = "@continued here@"  # marks where a begun reply ends
OBSERVED = "observed_from"  # in a message: where the part of its content starts that an environment gave


@dataclass
class Adapter:
    """Makes the `Chat` that is rendered for a record and its reply. Each `Template` makes one."""

    traits: Traits
    stops: Stops
    encoder: Encoder
    formatted: bool
    default_system: str | None  # the text that an earlier run wrote into the template

    def chat(self, record: Record, reply: Sequence[Message], every_turn: bool, notes: list[str]) -> Chat:
        """The prompt's turns and then the reply's. Warnings about the row are added to `notes`.

        Without `every_turn`, the prompt's turns get a weight of 0, which marks them as not trained. A reply that the
        prompt has begun becomes one message. Its `begun` is the same message with `CONTINUED` in place of the rest.
        """
        prompt, begun = record.conversation, None
        if prompt[-1].get("prefix") and (not reply or reply[0]["role"] == "assistant"):
            begun = prompt.pop()
        if not every_turn:
            prompt = [message | {"weight": 0} for message in prompt]
        if begun:
            reply = [self._continued(begun, reply[0] if reply else said("assistant", "")), *reply[1:]]
        messages = [self._message(message, notes) for message in (*prompt, *reply)]
        messages, tools = self._with_tools_fitted(messages, self.quoted(record.tools), notes)
        return Chat(self._with_system_fitted(messages), tools, self._kwargs(record, notes))

    @property
    def known_markers(self) -> list[Markers]:
        """The tags that are understood around reasoning in a reply's text."""
        return [self.traits.markers, THINK] if self.traits.markers else [THINK]

    def quoted(self, value: Any) -> Any:
        """A value with the special tokens that it spells escaped, unless `data.formatted` says that they are meant."""
        return self.encoder.quoted(value, specials_are_meant=self.formatted)

    def unended(self, text: str) -> str:
        """A reply's text without a stop token spelled at its end, so that it does not get a second one."""
        stripped = text.rstrip()
        for stop in self.stops.all:
            if stripped.endswith(stop):
                return stripped.removesuffix(stop)
        return text

    def block_in(self, message: Message) -> tuple[Markers, Block] | None:
        """The reasoning that a reply's text holds, in `<think>` tags or in the template's own markers."""
        text = self.unended(message["content"])
        for markers in self.known_markers:
            if markers.starts(text) and (block := markers.split(text)):
                return markers, block
        if self.traits.thinks and not _thoughts(message) and THINK.starts_inside(text) and (block := THINK.split(text)):
            return THINK, block
        return None

    def has_reasoning(self, message: Message) -> bool:
        """Whether a reply has reasoning, under any of its names."""
        found = self.block_in(self.with_reasoning_closed(message))
        return bool(_thoughts(message) or (found and found[1].thought))

    def with_reasoning_closed(self, message: Message) -> Message:
        """A reply that can be rendered even if it breaks off in its reasoning. `CONTINUED` then marks that place."""
        for markers in self.known_markers:
            if markers.is_unclosed(message["content"]):
                content = self.unended(message["content"]) + CONTINUED + markers.closing + "."
                return message | {"content": content, "breaks_off": True}
        return message

    def _continued(self, begun: Message, rest: Message) -> Message:
        start = without(begun, "prefix", "weight")
        marked = start["content"] + CONTINUED + " "  # the space shows whether the template trims the content
        for markers in self.known_markers:
            if markers.is_unclosed(marked):
                marked += markers.closing
        joined = start | rest | {"content": start["content"] + rest["content"]}
        return joined | {"begun": start | {"content": marked}}

    def _message(self, message: Message, notes: list[str]) -> Message:
        """One message, quoted, with its reasoning where the template looks for it."""
        text = message["content"]
        if OBSERVED in message:
            start = message[OBSERVED]
            content = self.quoted(text[:start]) + self.encoder.quoted_strictly(text[start:])
            return self.quoted(without(message, OBSERVED, "content")) | {"content": content}
        if IMAGES in message:
            pieces = [text[start:end] for start, end in itertools.pairwise([0, *message[IMAGES], len(text)])]
            return self.quoted(without(message, IMAGES, "content")) | {"content": IMAGE.join(self.quoted(pieces))}
        if message["role"] != "assistant":
            return self.quoted(message)
        content, thought = self._content_and_thought(message, notes)
        fitted = self.quoted(without(message, *REASONING, "content", "begun")) | {"content": content}
        if thought and self.traits.thinks:
            fitted["reasoning_content"] = thought
        elif thought and message.get("weight") != 0:
            raise Malformed(
                "the template would lose a reply's reasoning. Put it at the start of the content, between <think> and "
                "</think>, or use a template that writes reasoning."
            )
        elif thought:
            notes.append("with reasoning in a turn that is not trained, which the template leaves out")
        if "begun" in message:
            fitted["begun"] = self._message(message["begun"], notes)
        return fitted

    def _content_and_thought(self, message: Message, notes: list[str]) -> tuple[str, str]:
        """A reply's quoted content, and the reasoning that is not in it.

        Reasoning stays in the content if the template spells it the same way, or has no place for it. Its tags are then
        meant as tags, even for a tokenizer that calls them special.
        """
        content, thoughts = self.unended(message["content"]), _thoughts(message)
        if found := self.block_in(message):
            markers, block = found
            is_native = self.traits.reads_inline and markers.opener == self.known_markers[0].opener
            if not thoughts and (is_native or not self.traits.thinks):
                reasoning = block.opening + self.quoted(block.thought) + block.closing
                return reasoning + self._answer(block.answer, notes), ""
            content = block.answer
            thoughts = {each.strip() for each in (*thoughts, block.thought)} - {""}
        if len(thoughts) > 1:
            raise Malformed("a message holds two different texts as its reasoning. Keep one.")
        thought = self.quoted("".join(thoughts))
        for markers in self.known_markers:
            if markers.is_unclosed(content):  # left visible, so that it is never trained
                return markers.opener.join(self.quoted(content.split(markers.opener, 1))), thought
        return self._answer(content, notes), thought

    def _answer(self, text: str, notes: list[str]) -> str:
        """The quoted text after any reasoning. Tags in it are escaped, or the template would cut the text at them."""
        text, markers = self.quoted(text), self.traits.markers
        if not markers or markers.closer not in text:
            return text
        notes.append("with a reasoning tag in the middle of a reply, which is read as plain text")
        for tag in (markers.opener, markers.closer):
            text = text.replace(tag, tag[0] + CUT + tag[1:])
        return text

    def _with_tools_fitted(
        self, messages: list[Message], tools: list[Any], notes: list[str]
    ) -> tuple[list[Message], list[Any]]:
        """The chat and its tools, with whatever the template does not write of tools turned into text."""
        traits = self.traits
        calling = [message for message in messages if "tool_calls" in message]
        if traits.omits_later_calls and any(len(message["tool_calls"]) > 1 for message in calling):
            raise Malformed("the template writes only the first tool call of a turn. Give each call a turn of its own.")
        if traits.omits_text_beside_calls and any(message["content"].strip() for message in calling):
            notes.append("with text beside a tool call, which the template leaves out")
        if calling and not traits.writes_calls:
            messages = [_with_calls_as_text(message) for message in messages]
        if not traits.writes_results:
            messages = _with_results_as_text(messages)
        if tools and not traits.lists_tools:
            return _with_tools_as_text(messages, tools, self.quoted(self.default_system)), []
        return messages, tools

    def _with_system_fitted(self, messages: list[Message]) -> list[Message]:
        """The chat, with its system text moved to the start of the next turn if the template has no system turns."""
        if not self.traits.writes_later_system and any(message["role"] == "system" for message in messages[1:]):
            raise Malformed("the template would lose a system turn that does not come first. Move it.")
        if self.traits.writes_system or len(messages) < 2 or messages[0]["role"] != "system":
            return messages
        return [said(messages[1]["role"], f"{messages[0]['content']}\n\n{messages[1]['content']}"), *messages[2:]]

    def _kwargs(self, record: Record, notes: list[str]) -> dict[str, Any]:
        kwargs = template_kwargs_of(record.columns)
        for name in kwargs:
            if not self.traits.render.is_variable(name):
                raise Malformed(f"chat_template_kwargs cannot set {name!r:.40}, which is not a template's to take.")
            if not self.traits.render.may_read(name):
                notes.append("with chat_template_kwargs that the template does not read")
        return self.quoted(with_switches_read(kwargs))


def _thoughts(message: Message) -> set[str]:
    return {message[name] for name in REASONING if message.get(name) and message[name].strip()}


def _with_calls_as_text(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return without(message, "tool_calls") | {"content": "\n".join(filter(None, texts))}


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """The chat with each run of tool results as one turn of the user."""
    plain: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] != "tool":
            plain.append(message)
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if before and before["role"] == "tool":
            result = f"{plain.pop()['content']}\n{result}"
        plain.append(said("user", result))
    return plain


def _with_tools_as_text(messages: Sequence[Message], tools: Sequence[Any], default: str | None) -> list[Message]:
    """The chat with the tools listed at the end of its system text, which is `default` if it has none."""
    listed = "\n".join(["<tools>", *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools), "</tools>"])
    if messages[0]["role"] == "system":
        return [said("system", f"{messages[0]['content']}\n\n{listed}"), *messages[1:]]
    return [said("system", f"{default}\n\n{listed}" if default else listed), *messages]
