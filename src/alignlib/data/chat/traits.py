"""What a chat template writes and what it leaves out, learnt by rendering probes."""

import re
from dataclasses import replace

from alignlib.data.chat import probes
from alignlib.data.chat.probes import ANSWER, ANSWERED, ASKED, CALLED, RETURNED, THINKING, TOOLS
from alignlib.data.chat.reasoning import find_markers, render_thought
from alignlib.data.chat.renderer import Chat, Renderer
from alignlib.data.files import Malformed
from alignlib.data.messages import said

# What a template writes for a part that it does not understand.
_PRINTED_PART = re.compile(r"""["']type["']: ["'](text|thinking)["']""")


class Traits:
    """The ways of one template. Each `Template` makes one.

    Attributes:
        render: The renderer, set to give messages in the form that the template reads.
        prompt: The text before a reply to a probe's question.
        lead: The space that the template puts between the prompt and a reply, if it has one.
        thinks: Whether the template has a place for reasoning.
        markers: The tags around reasoning, if it has some. gpt-oss has a channel instead.
    """

    def __init__(self, render: Renderer) -> None:
        """Raises `Malformed` for a template that cannot write a question and its answer."""
        exchange = Chat([ASKED, ANSWERED])
        self.render = render
        self._adopt_if_needed("content_as_parts", exchange, ANSWER)
        self.prompt, whole = self.render(Chat([ASKED]), generating=True), self.render(exchange)
        if probes.QUESTION not in self.prompt or ANSWER not in whole:
            raise Malformed("the template must write the `content` of each of its `messages`.")
        self.lead = " " if whole.startswith(f"{self.prompt} {ANSWER}") else ""

        system = said("system", probes.SYSTEM)
        self.writes_system = self._writes(probes.SYSTEM, Chat([system, ASKED]))
        self.writes_later_system = self._writes(probes.SYSTEM, Chat([ASKED, ANSWERED, system, ASKED]))
        self._probe_tools()

        thoughtful = Chat([ASKED, ANSWERED | {"reasoning_content": probes.THOUGHT}], kwargs=THINKING)
        self._adopt_if_needed("reasoning_as_part", thoughtful, probes.THOUGHT)
        self.markers = find_markers(self.render)
        self.thinks = bool(self.markers or render_thought(self.render))
        self.reads_inline = self._reads_inline()

    def thinks_unasked(self, chat: Chat) -> bool:
        """Whether a chat's variables already select the mode that thinks. A template with one mode always does."""
        question = Chat([ASKED], kwargs=chat.kwargs)
        return self.render(question, generating=True) == self.render(question.with_kwargs(THINKING), generating=True)

    def _reads_inline(self) -> bool:
        """Whether the template finds its tags in a reply's text, where others would add an empty block before them."""
        if not (markers := self.markers):
            return False
        inline = ANSWERED | {"content": markers.opening + probes.THOUGHT + markers.closing + ANSWER}
        text = self.render.attempt(Chat([ASKED, inline], kwargs=THINKING))
        return text.rpartition(probes.QUESTION)[2].count(markers.closer) <= 1

    def _probe_tools(self) -> None:
        self.lists_tools = self._writes("listed_tool", Chat([ASKED], TOOLS))
        used = Chat([ASKED, CALLED, RETURNED], TOOLS)
        self._adopt_if_needed("arguments_as_text", used, "called_tool")
        # A template that knows nothing of tools may still write a turn of any role, which its model has never seen.
        self.writes_results = self._writes(probes.RESULT, used)
        self.writes_calls = self.writes_results and self._writes("called_tool", used)
        self.writes_results = self.writes_results and (self.writes_calls or self.lists_tools)
        unasked = Chat([ASKED, ANSWERED, said("tool", probes.RESULT)], TOOLS)  # as after a call that cannot be read
        self.takes_unasked_results = not self.writes_results or self._writes(probes.RESULT, unasked)
        # A template that refuses these chats loses nothing, so only a silent omission counts.
        both = probes.calling(probes.call(), probes.call("second_tool", "call00002"))
        self.omits_later_calls = self._omits("second_tool", Chat([ASKED, both], TOOLS))
        self.omits_text_beside_calls = self._omits(ANSWER, Chat([ASKED, CALLED | {"content": ANSWER}], TOOLS))

    def _adopt_if_needed(self, form: str, chat: Chat, text: str) -> None:
        """Switches the renderer to another form of message, if only that gets `text` written."""
        if text in self.render.attempt(chat):
            return
        other = replace(self.render, **{form: True})  # type: ignore[arg-type]
        rendered = other.attempt(chat)
        if text in rendered and not _PRINTED_PART.search(rendered):
            self.render = other

    def _writes(self, text: str, chat: Chat) -> bool:
        """Whether the template accepts a probe and writes `text`, both as a prompt and with a reply."""
        answered = chat.with_messages(*chat.messages, ANSWERED)
        return text in self.render.attempt(chat, generating=True) and text in self.render.attempt(answered)

    def _omits(self, text: str, chat: Chat) -> bool:
        rendered = self.render.attempt(chat) if self.writes_calls else ""
        return bool(rendered) and text not in rendered
