"""Reading messages and tools as people's tools write them: OpenAI's form, ShareGPT's, and other trainers' variants."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from alignlib.core.batch import Message
from alignlib.core.errors import suggest
from alignlib.data.cells import looks_nested, parse_nested
from alignlib.data.files import Malformed
from alignlib.data.messages import IMAGES, REASONING, ROLES, nested, said, within_limit

# The keys by which trainers mark a turn, each with the value that means "do not train it".
TRAINING_MARKS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 0),
    **dict.fromkeys(("loss", "train", "training", "trainable"), 0),
    "masked": 1,
}
BEGUN_MARKS = ("prefix", "partial")  # with which APIs mark a last reply that the model is to continue
_KEPT = ("name", "tool_call_id", *REASONING)
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *_KEPT, *TRAINING_MARKS, *BEGUN_MARKS}
_WITHOUT_MEANING = {"id", "index", "timestamp", "created_at", "model", "finish_reason", "eot", "metadata"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "think", "reasoning_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_SOURCES = ("bytes", "path", "url", "image", "image_url", "base64", "data", "source")
_ARGUMENTS = ("arguments", "parameters", "params", "args", "input")
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}

_OPENS_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from)"\s*:')


def holds_messages(value: Any, may_be_one: bool = False) -> bool:
    """Whether a column's value is a message or a list of them, perhaps written out as text.

    Any other text that spells objects is a prompt or a reply like any other. With `may_be_one`, a single message in
    Python's notation counts too, as pandas writes a side of a pair.
    """
    if not isinstance(value, str):
        listed = value if isinstance(value, list) else [value]
        return value is not None and any(isinstance(each, Mapping) for each in listed)
    if not looks_nested(value):
        return False
    if _OPENS_JSON_MESSAGES.match(value):
        return True
    try:
        parsed = parse_nested(value)
    except ValueError:
        return value.startswith(("[{'role':", "[{'from':", "[{'content':"))  # and is then refused with the reason
    if isinstance(parsed, list):
        return all(map(_is_message, parsed))
    return may_be_one and value.startswith("{'") and _is_message(parsed)


def _is_message(value: Any) -> bool:
    fields = {str(key).lower(): inner for key, inner in value.items()} if isinstance(value, Mapping) else {}
    role = str(fields.get("role") or fields.get("from")).lower()
    return role in ROLES and not fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))


@dataclass
class MessageReader:
    """Reads the messages of one row, and gathers warnings about what it leaves unread."""

    skips_images: bool = False
    warnings: dict[str, str] = field(default_factory=dict)  # as `Item.warnings`

    def __call__(self, value: Any, column: str) -> list[Message]:
        """The messages in the value of `column`: a list of them or a single one, perhaps written out as text."""
        value = nested(value or [], column)
        listed = [value] if isinstance(value, Mapping) else value
        if not isinstance(listed, list) or not all(isinstance(each, Mapping) for each in listed):
            raise Malformed(f"{column} must be a list of messages, not {value!r:.60}. Fix the row.")
        numbered = enumerate(within_limit(listed), 1)
        return [self._message(each, f"message {number} of {column}") for number, each in numbered]

    def _message(self, given: Mapping[str, Any], name: str) -> Message:
        """One message with a standard role and standard keys. `name` says which it is, for errors."""
        fields = {str(key).strip().lower(): value for key, value in given.items()}
        role = str(fields.get("role") or fields.get("from")).strip().lower()
        if role not in ROLES:
            hint = suggest(role, ("system", "user", "assistant", "tool"))
            raise Malformed(f"{name} has the role {role!r:.40}. {hint}")
        content = fields.get("content")
        if content in (None, ""):
            content = fields.get("value")
        calls = fields.get("tool_calls") or fields.get("function_call")
        if not (calls or fields.keys() & {"content", "value"}):
            raise Malformed(f"{name} has neither content nor tool_calls, only {', '.join(fields)}. Fix the row.")
        if role == "function_call":
            content, calls = "", content
        images: list[list[Any]] = []
        text, thought = self._texts(content, ROLES[role], name, images)
        message = said(ROLES[role], text) | ({IMAGES: images} if images else {})
        if calls and (calls := nested(calls, name)):
            message["tool_calls"] = [_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
        if len(fields) > 2:
            message |= self._other_keys(fields, ROLES[role], name)
        if thought:
            if any(message.get(key) not in (None, "", thought) for key in REASONING):
                raise Malformed(f"{name} holds two different texts as its reasoning. Keep one.")
            message["reasoning_content"] = thought
        return message

    def _texts(self, content: Any, role: str, name: str, images: list[list[Any]]) -> tuple[str, str]:
        """A message's text and its reasoning, from a content that may be a number, an object or a list of parts.

        Each image is added to `images`, as its place in the text and its source, which is None if a column has it.
        """
        if content is None or isinstance(content, str):
            return content or "", ""
        parts = content if isinstance(content, list) else [content]
        if isinstance(content, int | float) or (role == "tool" and not _are_typed_parts(parts)):
            return json.dumps(content, ensure_ascii=False), ""  # a tool may return any JSON value
        texts, thoughts = [], []
        for part in parts:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if _is_text_part(part):
                texts.append(part if isinstance(part, str) else part["text"])
            elif kind in _REASONING_PARTS and role == "assistant":
                inner = next((part[key] for key in (kind, *REASONING, "text") if part.get(key) is not None), None)
                if inner is None:
                    raise Malformed(f"{name} has a {kind} part with no text: {part!r:.60}. Fix the row.")
                thoughts.append(self._texts(inner, "assistant", name, images)[0])
            elif kind not in IMAGE_PARTS:
                raise Malformed(f"{name} must hold text, images or reasoning alone, not {part!r:.60}. Fix the row.")
            elif not self.skips_images:
                if role not in ("user", "tool"):
                    raise Malformed(f"{name} has an image, which only a turn of the user or of a tool may. Move it.")
                source = {key: value for key, value in part.items() if key in IMAGE_SOURCES and value}
                images.append([sum(map(len, texts)), source or None])
        return "".join(texts), "\n\n".join(thoughts)

    def _other_keys(self, fields: dict[str, Any], role: str, name: str) -> Message:
        """What a message says besides its content. Stored fingerprints depend on the order of these keys."""
        present = {key: value for key, value in fields.items() if value is not None}
        kept = {key: present[key] for key in ("name", "tool_call_id", "weight", *REASONING) if key in present}
        for key in REASONING:
            if not isinstance(kept.get(key) or "", str):
                raise Malformed(f"the {key} of {name} must be text, not {kept[key]!r:.60}. Fix the row.")
        if role == "assistant":
            if self._is_untrained(present, name) and kept.get("weight") != 0:
                kept["weight"] = 0
            if any(present.get(key) is True for key in BEGUN_MARKS):
                kept["prefix"] = True
        unread = [key for key in present.keys() - _READ - _WITHOUT_MEANING if present[key] not in ("", [], {})]
        if role != "assistant":
            unread += [key for key in REASONING if kept.get(key)]
        if unread:
            self.warnings.setdefault("with keys in a message that are not read", f"{', '.join(sorted(unread)):.80}")
        return kept

    def _is_untrained(self, fields: dict[str, Any], name: str) -> bool:
        if "mask" in fields:
            raise Malformed(f"the mask of {name} could mean to train it or not to. Write weight: 0 or weight: 1.")
        untrained = False
        for key, value_for_untrained in TRAINING_MARKS.items():
            if key not in fields:
                continue
            spelled = str(fields[key]).strip().lower()
            try:
                value = _TRUTHS[spelled] if spelled in _TRUTHS else float(spelled)
            except ValueError:
                raise Malformed(f"the {key} of {name} must be 0 or 1, not {fields[key]!r:.40}. Fix the row.") from None
            if value not in (0, 1):
                self.warnings.setdefault("with a turn whose weight is neither 0 nor 1, and is read as 1", "")
            untrained = untrained or value == value_for_untrained
        return untrained


def _is_text_part(part: Any) -> bool:
    if isinstance(part, Mapping):
        return part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)
    return isinstance(part, str)


def _are_typed_parts(parts: list[Any]) -> bool:
    """Whether a tool's result is a list of parts, and not a JSON value that happens to hold texts."""
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    return bool(kinds) and all(kind and kind in (*_TEXT_PARTS, *IMAGE_PARTS) for kind in kinds)


def _call(call: Any, name: str) -> dict[str, Any]:
    """A tool call in the form that chat templates expect, where the arguments are an object and not JSON text."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise Malformed(f"{name} has a tool call with no name: {call!r:.60}. Fix the row.")
    given: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
    others = [key for key in function if key not in ("name", "id", "type", "index") and function[key]]
    if others and not given:
        raise Malformed(f"{name} has a tool call with {others[0]!r:.40} and no arguments. Call that key arguments.")
    known = {"id": call["id"]} if call.get("id") else {}
    arguments = nested(given, f"the arguments in {name}")
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any, column: str) -> list[Any]:
    """The tools in the value of `column`, each in OpenAI's form."""
    tools = nested(value or [], column)
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise Malformed(f"{column} must be a list of tools, not {value!r:.60}. Fix the row.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
