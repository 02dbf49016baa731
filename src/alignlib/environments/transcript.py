"""An episode's messages and its tokens, which grow side by side.

A reply's ids are never tokenised again. After each turn the chat is rendered anew. If that still starts with the text
which the model has read and written, the tokens grow by the rest. Otherwise the template has rewritten an earlier
turn, and the next reply starts a new sequence from the whole rendering.
"""

import copy
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace

from alignlib.core.batch import Message, Record
from alignlib.data.chat.adapter import OBSERVED
from alignlib.data.encoder import CUT
from alignlib.data.messages import as_text
from alignlib.data.template import Template
from alignlib.environments.session import Schema

_VISIBLE = re.compile(rf"[^\s{CUT}]")


class Transcript:
    """One episode so far. Call `prefix`, `add_reply` and `add_observations` in turn.

    Attributes:
        tokens: The first prompt, and then all that a `Row` has as its response. They end with a reply.
        prompt_text: The text that the next reply follows, or else that the last one did.
        begun: The start of the first reply, if the prompt holds one.
    """

    def __init__(self, template: Template, record: Record, tools: Sequence[Schema] = (), added: str = "") -> None:
        """`added` follows the text of the prompt's last turn. `tools` take the place of the row's own."""
        self.template, self.tools = template, list(tools or record.tools)
        self.messages: list[Message] = copy.deepcopy(record.conversation)
        self.begun = ""
        self.first_reply = len(self.messages)
        if self.messages[-1].get("prefix"):
            self.begun = self.messages[-1]["content"]
            self.first_reply -= 1
        if added:
            last = self.messages[self.first_reply - 1]
            last |= {"content": last["content"] + added, OBSERVED: len(last["content"])}
            last.pop("instruction", None)  # or Alpaca's template would write that, and not the content
        self._record = replace(record, prompt=as_text(self.messages)) if added else record
        self.tokens: list[int] = []
        self.ignored: list[tuple[int, int]] = []
        self.restarts: list[int] = []
        self.turn_lengths: list[int] = []
        self.prompt_length = 0
        self.prompt_text = ""
        self._start = 0  # of the sequence that the model reads, within `tokens`
        self._read: list[int] = []  # what `prefix` has put before the next reply
        self._is_restart = False

    def prefix(self) -> list[int]:
        """The ids that the next reply follows. Raises `Malformed` if the template refuses the chat."""
        record = replace(self._record, messages=self.messages, tools=self.tools)
        text = self.template.prompt_text(record)
        following = self._after_last_reply(text) if self.turn_lengths else None
        self.prompt_text, self._is_restart = text, following is None
        if following is None:
            self._read = self.template.prompt_ids(text, record)
            return self._read
        self._read = following
        return self.tokens[self._start :] + following

    def add_reply(self, tokens: list[int], message: Message) -> None:
        """Records what was sampled after the last `prefix`."""
        if not self.turn_lengths:
            self.prompt_length = len(self._read)
            del self.messages[self.first_reply :]  # a begun reply is part of this one
        else:
            place = len(self.tokens) - self.prompt_length
            self.ignored.append((place, place + len(self._read)))
            if self._is_restart:
                self.restarts.append(place)
                self._start = len(self.tokens)
        self.tokens += self._read + tokens
        self.turn_lengths.append(len(tokens))
        self.messages.append(message)
        self.begun = ""

    def add_observations(self, messages: Sequence[Message]) -> None:
        self.messages += [message | {OBSERVED: 0} for message in messages]

    def as_json(self) -> str:
        messages = [{key: value for key, value in each.items() if key != OBSERVED} for each in self.messages]
        return json.dumps({"messages": messages, "tools": self.tools}, default=str)

    def _after_last_reply(self, text: str) -> list[int] | None:
        """The ids of what a rendering has after the last reply, or None if it does not show all before as it was."""
        encoder, reply = self.template.encoder, self.tokens[-self.turn_lengths[-1] :]
        if not text.startswith(self.prompt_text):
            return None
        rest = _after(encoder.spelled(reply), text[len(self.prompt_text) :])
        if rest is None:
            return None
        if reply[-1] in encoder.special_ids:  # it may swallow the white space after it
            return encoder.encode(encoder.spelled(reply[-1:]) + rest)[1:]
        return encoder.encode(rest, continues=True)


def _after(start: str, text: str) -> str | None:
    """What follows `start` in a text that begins with it. White space aside, since templates trim and respace."""
    if text.startswith(start):
        return text[len(start) :]
    wanted = _VISIBLE.findall(start)
    found = list(itertools.islice(_VISIBLE.finditer(text), len(wanted)))
    if [each[0] for each in found] != wanted:
        return None
    return text[found[-1].end() :] if found else text
