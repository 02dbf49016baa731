"""Reasoning blocks: the markers that a template puts around them, and finding them in a message or a prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from alignlib.data.chat.probes import ANSWER, ANSWERED, ASKED, CALLED, QUESTION, THINKING, THOUGHT, TOOLS
from alignlib.data.chat.renderer import Chat, Renderer

_TAG = r"(?:<[^<>\s]+>|\[/?[A-Z_]+\])"
_LAST_TAG = re.compile(rf"{_TAG}\w*\s*\Z")  # a word may follow, as in Gemma's <|channel>thought
_FIRST_TAG = re.compile(rf"\s*{_TAG}\s*")
REASONING_TAG = re.compile(r"([<\[])/?([\w:]*(?:think|thought|reason)\w*[>\]])\s*\Z", re.IGNORECASE)
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Block(NamedTuple):
    """A reply's text in four pieces, which join to give it back. `opening` is empty if the text starts inside."""

    opening: str
    thought: str
    closing: str
    answer: str


@dataclass(frozen=True)
class Markers:
    """The texts before and after reasoning, with the white space that the template puts beside them."""

    opening: str
    closing: str

    @property
    def opener(self) -> str:
        return self.opening.strip()

    @property
    def closer(self) -> str:
        return self.closing.strip()

    def split(self, text: str) -> Block | None:
        """The pieces of a reply whose reasoning is in its text, or None if it closes no block."""
        before, closer, after = text.partition(self.closer)
        if not closer:
            return None
        inside = before.lstrip().removeprefix(self.opener).lstrip() if self.starts(text) else before
        thought, answer = inside.rstrip(), after.lstrip()
        closing = inside[len(thought) :] + closer + after[: len(after) - len(answer)]
        return Block(before[: len(before) - len(inside)], thought, closing, answer)

    def starts(self, text: str) -> bool:
        """Whether a reply's text opens a block."""
        return text.lstrip().startswith(self.opener)

    def starts_inside(self, text: str) -> bool:
        """Whether a text closes a block that its prompt opened. A mention of the tag follows a space or a quote."""
        before, closer, _ = text.partition(self.closer)
        return bool(closer) and self.opener not in before and not before.endswith((" ", "`", "'", '"'))

    def is_unclosed(self, text: str) -> bool:
        """Whether a reply's text opens a block that it never closes."""
        return self.starts(text) and self.closer not in text

    def is_open(self, prompt: str) -> bool:
        """Whether a prompt leaves the model at the start of its reasoning."""
        return prompt.rstrip().endswith(self.opener)

    def is_closed(self, prompt: str) -> bool:
        """Whether a prompt ends with a closed block, which tells the model not to think."""
        return prompt.rstrip().endswith(self.closer)


THINK = Markers("<think>\n", "\n</think>\n\n")  # how data usually spells reasoning, whichever model it is for


def with_switches_read(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A template's variables, with a switch for thinking as true or false. To Jinja, the text "false" is true."""
    return {
        name: _SWITCHES.get(str(value).strip().lower(), value) if name in THINKING else value
        for name, value in kwargs.items()
    }


def render_thought(render: Renderer) -> str | None:
    """A rendering that has a probe's reasoning in it, or None if the template writes none."""
    for reply, tools in ((ANSWERED, []), (CALLED, TOOLS)):  # some templates write reasoning only before a call
        text = render.attempt(Chat([ASKED, reply | {"reasoning_content": THOUGHT}], tools, THINKING))
        if THOUGHT in text:
            return text
    return None


def find_markers(render: Renderer) -> Markers | None:
    """The markers of a template that writes reasoning, prompts for it or removes it, if it has tags for that alone."""
    before_answer = render.attempt(Chat([ASKED, ANSWERED])).partition(ANSWER)[0]
    if text := render_thought(render):
        before, _, after = text.partition(THOUGHT)
        opening, closing = _LAST_TAG.search(before), _FIRST_TAG.match(after)
        if opening and closing:
            markers = Markers(opening[0], closing[0])
            # Tags that also open an answer or close a question belong to any message, and say nothing of reasoning.
            closes_question = before_answer.partition(QUESTION)[2].lstrip().startswith(markers.closer)
            if not (markers.is_open(before_answer) or closes_question):
                return markers
    modes = THINKING, dict.fromkeys(THINKING, False)
    for text in (*(render.attempt(Chat([ASKED], kwargs=mode), generating=True) for mode in modes), before_answer):
        if tag := REASONING_TAG.search(text):
            return Markers(f"{tag[1]}{tag[2]}\n", f"\n{tag[1]}/{tag[2]}\n\n")
    inline = ANSWERED | {"content": f"{THINK.opening}{THOUGHT}{THINK.closing}{ANSWER}"}
    text = render.attempt(Chat([ASKED, inline, ASKED]), generating=True)
    return THINK if ANSWER in text and THOUGHT not in text else None
