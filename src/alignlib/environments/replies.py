"""From the sampled ids of a reply to a message, with its reasoning and its tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from alignlib.core.batch import Message, Record
from alignlib.core.errors import Problem, first_line
from alignlib.data.chat import probes
from alignlib.data.files import Malformed
from alignlib.data.messages import REASONING, Unusable, said
from alignlib.data.template import Template
from alignlib.environments.call_formats import FORMATS, CallFormat
from alignlib.environments.session import Schema

_CONTENT = {"repeats": True, "join": "", "content_args": {"strip": False}}
_NO_ANCHOR = "(?!)"  # the prefix that the parser is given has nothing but the start of the reply


@dataclass(frozen=True)
class Reply:
    """A reply as the chat will hold it."""

    message: Message
    fault: str = ""  # why a call in it cannot be read; its text is then the message's content

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])


class ReplyReader:
    """Reads the replies that are sampled under one template."""

    def __init__(self, template: Template) -> None:
        self.template, self._markers = template, template.traits.markers
        encoder = template.encoder
        self._stop_ids = encoder.special_ids | {encoder.encode(stop)[-1] for stop in template.stops.all}

    def check_reads_calls(self) -> None:
        if not self._format:
            raise Problem(
                "data.template",
                "This chat template writes tool calls in a way that alignlib cannot read. Give the tokenizer a "
                "`response_template`, as transformers describes it, or use data.template=chatml.",
            )

    def __call__(self, tokens: list[int], stopped: bool, prompt: str, begun: str, tools: Sequence[Schema]) -> Reply:
        """`prompt` is the text that the reply follows, which may hold its start, `begun`."""
        body = tokens[:-1] if stopped and tokens[-1] in self._stop_ids else tokens
        prefix, fault = begun or self._opened_by(prompt), ""
        fields = self._format.fields if self._format else {}
        if tools and self._format:
            try:
                message = self._parsed(fields, body, prefix, tools)
                _check_calls(message, self._format.marker, stopped)
                json.dumps(message, ensure_ascii=False, allow_nan=False).encode()  # no NaN, and no half of a character
                return Reply(message)
            except (ValueError, KeyError, OverflowError, RecursionError) as error:
                cause = error.__cause__ or error
                fault = first_line(cause) if stopped else "it was cut off"
        without_calls = {name: field for name, field in fields.items() if name != "tool_calls"}
        return Reply(self._parsed(without_calls, body, prefix, ()), fault)

    def _opened_by(self, prompt: str) -> str:
        return self._markers.opener if self._markers and self._markers.is_open(prompt) else ""

    def _parsed(self, fields: dict[str, Any], body: list[int], prefix: str, tools: Sequence[Schema]) -> Message:
        fields = {"content": _CONTENT} | fields
        if self._markers and fields.keys().isdisjoint(REASONING):
            fields["reasoning_content"] = {"open": self._markers.opener, "close": self._markers.closer}
        schema = {"start_anchor_pattern": _NO_ANCHOR, "fields": fields}
        parsed = self.template.tokenizer.parse_response(body or "", schema, prefix=prefix, tools=list(tools))
        whole = prefix + self.template.encoder.spelled(body)
        if not parsed and not (self._markers and self._markers.starts(whole)):  # it has used no channel
            parsed = {"content": whole}
        content = parsed.get("content", "")
        message = said("assistant", content.removeprefix(self.template.lead) if content == whole else content.strip())
        if thought := next(filter(None, map(parsed.get, REASONING)), None):
            message["reasoning_content"] = thought
        if calls := parsed.get("tool_calls"):
            message["tool_calls"] = calls if isinstance(calls, list) else [calls]
        return message

    @cached_property
    def _format(self) -> CallFormat | None:
        """The tokenizer's own format or else one of ours, whichever first reads back a call of the template's."""
        own = getattr(self.template.tokenizer, "response_template", None)
        call, record = probes.call("listed_tool"), Record(probes.QUESTION, tools=probes.TOOLS)
        try:
            row = self.template.rows(record, [probes.calling(call)])[-1]
        except (Malformed, Unusable):
            return None
        prefix = self._opened_by(self.template.prompt_text(record))
        candidates = list(FORMATS.values())
        if own:
            candidates.insert(0, CallFormat(own["fields"], None))
        for candidate in candidates:
            try:
                message = self._parsed(candidate.fields, row.response[:-1], prefix, probes.TOOLS)
            except (ValueError, KeyError):
                continue
            found = [each.get("function") for each in message.get("tool_calls", ())]
            if found == [call["function"]] and not message["content"]:
                return candidate
        return None


def _check_calls(message: Message, marker: str | None, stopped: bool) -> None:
    """Raises `ValueError` unless each call is whole, and leaves each with a name and arguments alone."""
    if marker and marker in message["content"]:
        raise ValueError("it does not have the form of a call")
    for call in message.get("tool_calls", ()):
        function = call.get("function")
        if not stopped:  # some formats would take the arguments that it had got to
            raise ValueError("it was cut off")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]):
            raise ValueError("it needs a name")
        if function.keys() - {"name", "arguments"} or not isinstance(function.get("arguments", {}), dict):
            raise ValueError('it must have "name" and "arguments", which is an object')
        function.setdefault("arguments", {})


def numbered(reply: Reply, first: int) -> Reply:
    """The reply with an id for each call, counting from `first`. Some templates insist on nine characters."""
    if not reply.calls:
        return reply
    calls = [{"id": f"call{number % 10**5:05}"} | call for number, call in enumerate(reply.calls, first)]
    return replace(reply, message=reply.message | {"tool_calls": calls})
