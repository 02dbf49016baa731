"""Small chats with marked texts. Where the marks land in a rendering shows what a template does."""

from typing import Any

from alignlib.core.batch import Message
from alignlib.data.messages import said

QUESTION, ANSWER, THOUGHT, SYSTEM = "@asked@", "@answered@", "@thought@", "@system@"
ARGUMENT, RESULT, DESCRIPTION = "@argument@", "@result@", "@described@"
# The variables by which templates are switched into the mode that thinks.
THINKING = {"enable_thinking": True, "thinking": True}


def call(name: str = "called_tool", call_id: str = "call00001") -> dict[str, Any]:
    """A tool call whose last text is `ARGUMENT`. Some templates insist on an id of nine characters."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"a": ARGUMENT}}}


def calling(*calls: dict[str, Any]) -> Message:
    """A reply that only calls tools."""
    return said("assistant", "") | {"tool_calls": list(calls)}


ASKED, ANSWERED, CALLED = said("user", QUESTION), said("assistant", ANSWER), calling(call())
RETURNED = said("tool", RESULT) | {"tool_call_id": call()["id"]}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A text."}}, "required": ["a"]}
TOOLS = [
    {"type": "function", "function": {"name": "listed_tool", "description": DESCRIPTION, "parameters": _PARAMETERS}}
]
