"""Reading chats, in OpenAI's form, in ShareGPT's or as transcripts, into the messages that chat templates take."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from alignlib.core.batch import Message
from alignlib.core.errors import suggest
from alignlib.data.files import Malformed

MOST_MESSAGES = 1000  # finding each reply renders the chat up to it, which takes quadratic time
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")  # the keys under which a message may hold its reasoning
ASSISTANT = "\n\nAssistant:"  # opens a reply in a transcript


def said(role: str, content: str) -> Message:
    """A message with a role and a text."""
    return {"role": role, "content": content}


def is_blank(message: Message) -> bool:
    """Whether a message has neither text nor tool calls."""
    return not (message["content"].strip() or message.get("tool_calls"))


def from_json(value: Any, name: str) -> Any:
    """Parses `value` as JSON if it is text. CSV cells, and some JSON files, hold nested values that way."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{name} must be JSON, not {value!r:.60}. Fix the row.") from error


def read_messages(value: Any, column: str) -> list[Message]:
    """The messages in the value of `column`: a list of them or a single one, perhaps as JSON text."""
    value = from_json(value or [], column)
    listed = [value] if isinstance(value, Mapping) else value
    if not isinstance(listed, list) or not all(isinstance(each, Mapping) for each in listed):
        raise Malformed(f"{column} must be a list of messages, not {value!r:.60}. Fix the row.")
    return [_message(each, f"message {number} of {column}") for number, each in enumerate(_within_limit(listed), 1)]


def _within_limit(messages: list[Any]) -> list[Any]:
    if len(messages) > MOST_MESSAGES:
        raise Malformed(f"a chat may have {MOST_MESSAGES:,} messages, and this one has {len(messages):,}. Split it.")
    return messages


def _message(given: Mapping[str, Any], name: str) -> Message:
    """One message with a standard role and standard keys. `name` says which it is, for errors."""
    fields = {key.strip().lower(): value for key, value in given.items()}
    role = str(fields.get("role") or fields.get("from")).strip().lower()
    if role not in ROLES:
        raise Malformed(f"{name} has the role {role!r:.40}. {suggest(role, ('system', 'user', 'assistant', 'tool'))}")
    content = fields.get("content") or fields.get("value") or ""
    calls = fields.get("tool_calls") or fields.get("function_call")
    if not (calls or fields.keys() & {"content", "value"}):
        raise Malformed(f"{name} has neither content nor tool_calls, only {', '.join(fields)}. Fix the row.")
    if role == "function_call":
        content, calls = "", content
    message = said(ROLES[role], _text(content, name))
    if calls := from_json(calls, name):
        message["tool_calls"] = [_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    others = ("name", "tool_call_id", "weight", *REASONING)
    return message | {key: fields[key] for key in others if fields.get(key) is not None}


def _text(content: Any, name: str) -> str:
    """A message's content, which may be a list of parts, as one text."""
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise Malformed(f"{name} must hold text alone, not {content!r:.60}. Fix the row.")
    return "".join(texts)


def _call(call: Any, name: str) -> dict[str, Any]:
    """A tool call in the form that chat templates expect, where the arguments are an object and not JSON text."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise Malformed(f"{name} has a tool call with no name: {call!r:.60}. Fix the row.")
    arguments = from_json(function.get("arguments") or {}, f"the arguments in {name}")
    known = {"id": call["id"]} if call.get("id") else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any, column: str) -> list[Any]:
    """The tools in the value of `column`, each in OpenAI's form."""
    tools = from_json(value or [], column)
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise Malformed(f"{column} must be a list of tools, not {value!r:.60}. Fix the row.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def holds_messages(value: Any) -> bool:
    """Whether a column's value is a message or a list of them, perhaps as JSON text."""
    if isinstance(value, str):
        return bool(re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:', value))
    return isinstance(value, Mapping) or (isinstance(value, list) and any(isinstance(each, Mapping) for each in value))


def is_transcript(text: Any) -> bool:
    """Whether a value is a chat written as one text, with `Human:` and `Assistant:` before the turns."""
    return isinstance(text, str) and text.lstrip().startswith("Human:") and ASSISTANT in text


def read_transcript(text: str) -> list[Message]:
    """The turns of a transcript, as hh-rlhf writes them. A spreadsheet may have trimmed its opening line feeds."""
    parts = re.split(r"\n\n(Human|Assistant):(?: |\Z)", "\n\n" + re.sub(r"^\s*Human: ?", "Human: ", text))
    return _within_limit([said(ROLES[role.lower()], turn) for role, turn in zip(parts[1::2], parts[2::2], strict=True)])


def as_text(messages: Sequence[Message]) -> str:
    """A prompt as one text, for `Record.prompt`: a single turn as it is, and a longer chat as a transcript."""
    if len(messages) <= 1:
        return "".join(message["content"] for message in messages)
    names = {"system": "", "assistant": f"{ASSISTANT} "}
    return "".join(names.get(each["role"], "\n\nHuman: ") + each["content"] for each in messages) + ASSISTANT


def without_tools(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """Rewrites a chat for a template without tool support: tools, calls and results become text in ordinary turns."""
    plain: list[Message] = []
    if tools:
        listed = "\n".join(
            ["<tools>", *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools), "</tools>"]
        )
        own = [message["content"] for message in messages[:1] if message["role"] == "system"]
        plain, messages = [said("system", "\n\n".join([*own, listed]))], messages[len(own) :]
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before and before["role"] == "tool":
                result = f"{plain.pop()['content']}\n{result}"
            plain.append(said("user", result))
            continue
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(kept | {"content": "\n".join(filter(None, texts))})
    return plain


def without_system(messages: Sequence[Message]) -> list[Message]:
    """Rewrites a chat for a template without system turns: the system text moves to the start of the next turn."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return list(messages)
    return [said(messages[1]["role"], f"{messages[0]['content']}\n\n{messages[1]['content']}"), *messages[2:]]
