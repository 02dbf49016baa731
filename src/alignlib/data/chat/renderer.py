"""Calling a chat template through transformers, with a fixed date and with messages in the form that it reads."""

import datetime
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from alignlib.core.batch import Message
from alignlib.core.errors import first_line
from alignlib.data.files import Malformed
from alignlib.data.messages import IMAGE, REASONING

# Some templates write today's date. They get a fixed one, or a resumed run would see different tokens.
TODAY = datetime.date(2025, 1, 1)


@dataclass(frozen=True)
class Chat:
    """All that one rendering reads. A message's content is a text, and any reasoning is its `reasoning_content`."""

    messages: Sequence[Message]
    tools: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # the row's own variables for the template

    def with_messages(self, *messages: Message) -> "Chat":
        return Chat(messages, self.tools, self.kwargs)

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "Chat":
        return Chat(self.messages, self.tools, {**self.kwargs, **kwargs})


@dataclass(frozen=True)
class Renderer:
    """A tokenizer's chat template as a function from a `Chat` to text. `Traits` finds the last three fields."""

    tokenizer: Any
    source: str
    source_for_tools: str  # a few tokenizers have a second template for chats with tools
    kwargs: Mapping[str, Any]  # variables for every chat
    content_as_parts: bool = False
    reasoning_as_part: bool = False
    arguments_as_text: bool = False

    @classmethod
    def of(cls, tokenizer: Any, kwargs: Mapping[str, Any]) -> "Renderer":
        sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
        return cls(tokenizer, _dated(sources[0]), _dated(sources[1]), kwargs)

    def __call__(self, chat: Chat, generating: bool = False) -> str:
        """The template's text for a chat. With `generating`, it ends with the opening of a new reply."""
        try:
            return self.tokenizer.apply_chat_template(
                [self._shaped(message) for message in chat.messages],
                tools=list(chat.tools) or None,
                chat_template=self.source_for_tools if chat.tools else self.source,
                tokenize=False,
                add_generation_prompt=generating,
                **{**self.kwargs, **chat.kwargs},
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise Malformed(f"the template refuses the chat: {first_line(error)}") from error

    def attempt(self, chat: Chat, generating: bool = False) -> str:
        """The text for a probe, which is empty if the template refuses it."""
        try:
            return self(chat, generating)
        except Malformed:
            return ""

    def content(self, text: str) -> Any:
        """A text in the form that the template takes as a message's content."""
        return [{"type": "text", "text": text}] if self.content_as_parts else text

    def may_read(self, name: str) -> bool:
        """False if the template certainly has no variable of this name."""
        return name in self.source or name in self.source_for_tools

    def is_variable(self, name: str) -> bool:
        """Whether a name can be given to the template, and is not one that steers the rendering itself."""
        arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        return name.isidentifier() and name not in arguments | {"self", "messages", "conversations", "strftime_now"}

    def _shaped(self, message: Message) -> Message:
        if thought := message.get("reasoning_content"):
            if self.reasoning_as_part:
                parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
                message = message | {"content": parts}
            else:
                message = message | dict.fromkeys(REASONING, thought)  # each template reads one of these names
        if isinstance(message["content"], str) and IMAGE in message["content"]:
            message = message | {"content": _with_image_parts(message["content"])}
        if self.content_as_parts and isinstance(message["content"], str):
            message = message | {"content": self.content(message["content"])}
        if self.arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
        return message


def _with_image_parts(content: str) -> list[dict[str, str]]:
    """A text as a list of content parts, with an image part for each `IMAGE` in it."""
    parts = []
    for number, text in enumerate(content.split(IMAGE)):
        if number:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _dated(source: str) -> str:
    """A template that has its own `strftime_now`, for `TODAY`. transformers lets no function in as a variable."""
    if "strftime_now" not in source:
        return source
    directives = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace({each!r}, {TODAY.strftime(each)!r})" for each in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
