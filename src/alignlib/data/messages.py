"""Messages in the one form that the rest of the code takes, and chats that are written as transcripts."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from alignlib.core.batch import Message
from alignlib.data.cells import looks_nested, parse_nested
from alignlib.data.files import Malformed

MOST_MESSAGES = 1000  # finding each reply renders the chat up to it, which takes quadratic time
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")  # the keys under which a message may hold its reasoning
# A message's key for the offsets in its content at which images stand. Until `image_places.with_images` has found the
# files, each entry is a pair of the offset and the image's source.
IMAGES = "images"
IMAGE = "\ud801"  # marks such an offset on the way to a template. It is a lone surrogate, which no accepted text has.
ASSISTANT = "\n\nAssistant:"  # opens a reply in a transcript


class Unusable(Exception):
    """A well-formed row that must not be trained, or has nothing to learn from. It is dropped and counted.

    The text completes the sentence "Dropped 3 rows ...".
    """


def said(role: str, content: str) -> Message:
    """A message with a role and a text."""
    return {"role": role, "content": content}


def without(message: Message, *keys: str) -> Message:
    """A copy of a message that lacks these keys."""
    return {key: value for key, value in message.items() if key not in keys}


def is_blank(message: Message) -> bool:
    """Whether a message has no text, image or tool call."""
    return not (message["content"].strip() or message.get("tool_calls") or message.get(IMAGES))


def is_text_alone(message: Message) -> bool:
    """Whether a reply is nothing but its content, and is trained."""
    return message.get("weight") != 0 and not any(map(message.get, ("tool_calls", *REASONING)))


def shown_text(message: Message) -> str:
    """A message's content and any tool calls, for people to read."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return " ".join(filter(None, (message["content"], *calls)))


def shown_turns(messages: Sequence[Message]) -> str:
    """An episode's turns for people or a judge to read. Further lines are indented, so no text can pose as a turn."""
    lines = []
    for message in messages:
        thought = message.get("reasoning_content")
        text = (f"<think>{thought}</think> " if thought else "") + shown_text(message)
        lines.append(f"[{message['role']}] " + "\n  ".join(text.splitlines()))
    return "\n".join(lines)


def nested(value: Any, name: str) -> Any:
    """Parses `value` if it is text. CSV cells, and some JSON files, hold lists and objects that way."""
    try:
        return parse_nested(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Malformed(f"{name} must be JSON, not {value!r:.60}: {error}. Fix the row.") from error


def parsed_cell(value: Any, name: str) -> Any:
    """Parses `value` if it is a list or an object written as text. A file name such as `[1] a.png` stays as it is."""
    if not isinstance(value, str):
        return value
    is_list = value.startswith("[") and value.rstrip().endswith("]")
    return nested(value, name) if is_list or looks_nested(value) else value


def template_kwargs_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """The variables that a raw row gives to the chat template."""
    value = next((row[name] for name in row if str(name).strip().lower() == "chat_template_kwargs"), None)
    if not value:
        return {}
    kwargs = nested(value, "chat_template_kwargs")
    if not isinstance(kwargs, Mapping):
        raise Malformed(
            f'chat_template_kwargs must be an object such as {{"enable_thinking": false}}, not {value!r:.60}.'
        )
    return {str(name): each for name, each in kwargs.items() if each is not None}


def within_limit(messages: list[Any]) -> list[Any]:
    """Returns a chat, or refuses it if it has too many messages."""
    if len(messages) > MOST_MESSAGES:
        raise Malformed(f"a chat may have {MOST_MESSAGES:,} messages, and this one has {len(messages):,}. Split it.")
    return messages


def is_transcript(text: Any) -> bool:
    """Whether a value is a chat written as one text, with `Human:` and `Assistant:` before the turns."""
    return isinstance(text, str) and text.lstrip().startswith("Human:") and ASSISTANT in text


def read_transcript(text: str) -> list[Message]:
    """The turns of a transcript, as hh-rlhf writes them. A spreadsheet may have trimmed its opening line feeds."""
    parts = re.split(r"\n\n(Human|Assistant):(?: |\Z)", "\n\n" + re.sub(r"^\s*Human: ?", "Human: ", text))
    return within_limit([said(ROLES[role.lower()], turn) for role, turn in zip(parts[1::2], parts[2::2], strict=True)])


def as_text(messages: Sequence[Message]) -> str:
    """A prompt as one text, for `Record.prompt`: a single turn as it is, and a longer chat as a transcript."""
    if len(messages) <= 1:
        return "".join(message["content"] for message in messages)
    names = {"system": "", "assistant": f"{ASSISTANT} "}
    return "".join(names.get(each["role"], "\n\nHuman: ") + each["content"] for each in messages) + ASSISTANT
