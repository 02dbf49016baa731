"""The tokens with which a template ends a reply and a tool call."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from alignlib.data.chat import probes
from alignlib.data.chat.probes import ANSWERED, ASKED, CALLED, RETURNED, TOOLS
from alignlib.data.chat.renderer import Chat
from alignlib.data.chat.traits import Traits
from alignlib.data.prefixes import shared_start


@dataclass(frozen=True)
class Stops:
    """The stop tokens of one template and model, as texts. `find_stops` makes it."""

    reply: str
    call: str  # ends a reply that calls tools
    declared: tuple[str, ...]  # all at which the model says that it stops

    @cached_property
    def all(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.reply, self.call, *self.declared)))

    def cut(self, text: str, calls: bool) -> str:
        """A reply's rendered text up to and with its stop, which is added if the template has not written it."""
        expected = self.call if calls else self.reply
        stop = next((each for each in (expected, *self.declared) if each in text), None)
        if not stop:
            return text + expected
        text = text.rpartition(stop)[0]  # the same token may also close a part of the reply, such as its reasoning
        while text.rstrip().endswith(stop):  # or end the whole document once more
            text = text.rstrip().removesuffix(stop)
        return text + stop


def find_stops(traits: Traits, special: re.Pattern[str], eos: str | None, declared: Collection[str]) -> Stops | None:
    """The stops of a template, or None if it has none and the tokenizer has no EOS.

    `special` matches the tokenizer's special tokens, and `declared` are the model's stops besides `eos`.
    """
    known = tuple(sorted({*declared, eos} if eos else declared))

    def after(mark: str, *messages: dict, tools: list | None = None) -> str:
        return traits.render.attempt(Chat([ASKED, *messages], tools or ())).rpartition(mark)[2]

    def opening_stop(text: str) -> str | None:
        """GLM closes no turn. Its model stops by writing the token that opens the next one."""
        return next((stop for stop in known if text.lstrip().startswith(stop)), None)

    last, past = after(probes.ANSWER, ANSWERED), after(probes.ANSWER, ANSWERED, ASKED)
    # What follows only the last reply may end the whole document, and not the turn.
    closers = special.findall(last[: shared_start([last, past])]) or special.findall(last)
    reply = next((each for each in closers if each in known), None) or next(iter(closers), None)
    if not (reply := reply or opening_stop(past) or eos):
        return None
    if not traits.writes_calls:
        return Stops(reply, reply, known)

    last = after(probes.ARGUMENT, CALLED, tools=TOOLS)
    past = after(probes.ARGUMENT, CALLED, RETURNED, tools=TOOLS)
    closers = special.findall(last)
    call = next((each for each in closers if each == reply or each in known), None)
    call = call or opening_stop(past.removeprefix(last))
    if not call and closers and last.rstrip().endswith(closers[-1]) and past.startswith(last):
        call = closers[-1]
    return Stops(reply, call or reply, known)
