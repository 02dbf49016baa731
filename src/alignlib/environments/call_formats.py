"""How families of models write a tool call, as fields of a response template for transformers' `parse_response`.

No code names a model: `ReplyReader` takes the first format that reads back a call which the chat template wrote.
"""

from typing import Any, NamedTuple


class CallFormat(NamedTuple):
    """One way to write calls."""

    fields: dict[str, Any]  # `tool_calls`, and any others that are not the usual ones
    marker: str | None  # left in a reply's text, it shows a call that could not be read


def _calls(**field: Any) -> dict[str, Any]:
    """The field of calls whose opening has the group `name`, and whose content is the arguments."""
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    return {"tool_calls": {"repeats": True, "content": "json", "transform": call} | field}


def _tags(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, "close": "</tool_call>"}


_NEW_MESSAGE = r"(?:<\|start\|>assistant)?"
_CHANNELS = {
    name: {
        "open_pattern": rf"{_NEW_MESSAGE}<\|channel\|>(?:{channels})<\|message\|>",
        "close": "<|end|>",
        "repeats": True,
        "join": "\n",
    }
    for name, channels in (("reasoning_content", "analysis"), ("content", "final|commentary"))
}

FORMATS = {
    # Also our own text, for a template that knows no tools.
    "hermes": CallFormat(
        _calls(open="<tool_call>", close="</tool_call>", transform={"type": "function", "function": "{content}"}),
        "</tool_call>",
    ),
    "qwen-xml": CallFormat(
        _calls(
            open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\n]*)>",
            **_tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
        ),
        "<tool_call>",
    ),
    "glm": CallFormat(
        _calls(
            open_pattern=r"<tool_call>\s*(?P<name>[\w.-]+)",
            **_tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        ),
        "<tool_call>",
    ),
    "harmony": CallFormat(
        _CHANNELS
        | _calls(open_pattern=rf"{_NEW_MESSAGE}(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+).*?<\|message\|>"),
        " to=functions.",
    ),
    "deepseek": CallFormat(
        _calls(
            open_pattern=r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>\S+)\s*```json",
            close_pattern=r"```\s*<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?",
        ),
        "<｜tool▁call▁begin｜>",
    ),
    "gemma": CallFormat(
        _calls(
            open_pattern=r"<\|tool_call>call:(?P<name>[\w.-]+)",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        "<|tool_call>",
    ),
    "mistral": CallFormat(
        _calls(
            open_pattern=r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
            close_pattern=r"(?=\[TOOL_CALLS\])",
        ),
        "[TOOL_CALLS]",
    ),
    "llama": CallFormat(
        _calls(
            open_pattern=r'(?:<\|python_tag\|>\s*)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)",\s*'
            r'"(?:parameters|arguments)":',
            close_pattern=r'\}\s*(?:;?\s*(?=\{\s*"name")|\Z)',
        ),
        "<|python_tag|>",
    ),
}
