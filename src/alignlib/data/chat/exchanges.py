"""Finding an exchange in a template's text: the prompt that sampling sees before a reply, and that reply."""

from dataclasses import dataclass
from typing import NamedTuple

from alignlib.core.batch import Message
from alignlib.data.chat import probes
from alignlib.data.chat.adapter import CONTINUED, Adapter
from alignlib.data.chat.reasoning import Block
from alignlib.data.chat.renderer import Chat
from alignlib.data.files import Malformed
from alignlib.data.messages import Unusable, without

UNCLOSED = "with reasoning that does not close"


class Exchange(NamedTuple):
    """All the text before a reply, and the reply with its stop."""

    prompt: str
    reply: str


@dataclass
class Exchanges:
    """Finds the exchanges of chats that `adapter` has made. Each `Template` makes one."""

    adapter: Adapter

    def __post_init__(self) -> None:
        self.render, self.markers = self.adapter.traits.render, self.adapter.traits.markers

    def prompt(self, chat: Chat) -> str:
        """The text from which the model goes on: to a new reply, or with the one that the chat has begun."""
        if "begun" in chat.messages[-1]:
            return self._begun_prompt(chat)
        return self.render(chat, generating=True)

    def last(self, chat: Chat) -> Exchange:
        """The exchange that ends with the chat's last message, which is the assistant's."""
        message = chat.messages[-1]
        if any(markers.is_unclosed(message["content"]) for markers in self.adapter.known_markers):
            raise Unusable(UNCLOSED)
        if "begun" in message:
            prompt, whole = self._begun_prompt(chat), self._whole(chat, bool(self.thought_of(message["begun"])))
            if not whole.startswith(prompt):
                raise Malformed("the reply does not continue the one that its prompt begins. Close that turn's text.")
            reply = whole[len(prompt) :]
        else:
            prompt, reply = self._new_reply(chat)
        if message.get("breaks_off"):
            reply = reply.rpartition(CONTINUED)[0]
        return Exchange(prompt, self.adapter.stops.cut(reply, "tool_calls" in message))

    def thought_of(self, message: Message) -> str:
        """An adapted message's reasoning, which is empty if it has none."""
        return self._block(message).thought

    def _block(self, message: Message) -> Block:
        """A message's reasoning, with the markers that its own text has around it, if any."""
        if "reasoning_content" in message:
            return Block("", message["reasoning_content"].strip(), "", message["content"])
        found = self.adapter.block_in(message)
        return found[1] if found else Block("", "", "", message["content"])

    def _begun_prompt(self, chat: Chat) -> str:
        """The text up to the end of a begun reply, as transformers' `continue_final_message` gives it."""
        marked = chat.messages[-1]["begun"]
        thinks = bool(self.thought_of(marked))
        prompt, found, rest = self._whole(chat.with_messages(*chat.messages[:-1], marked), thinks).rpartition(CONTINUED)
        if not found:
            raise Malformed("the template would lose the reply that the prompt begins. Remove that turn.")
        return prompt if thinks or rest.startswith(" ") else prompt.rstrip()

    def _whole(self, chat: Chat, thinks: bool) -> str:
        return "".join(self._new_reply(chat)) if thinks else self.render(chat)

    def _new_reply(self, chat: Chat) -> tuple[str, str]:
        """The prompt for the last message, and the text that follows it, which may go on past the stop."""
        *history, message = chat.messages
        block = self._block(message)
        if block.thought:
            chat = chat.with_kwargs(probes.THINKING)
        prompt = self.render(chat.with_messages(*history), generating=True)
        whole = self.render(chat)
        if whole.startswith(prompt) and self._follows(prompt, whole[len(prompt) :], block):
            return prompt, whole[len(prompt) :]
        if reply := self._without_history(chat, prompt, message):
            return prompt, reply
        if self.markers and self.markers.is_open(prompt) and not block.thought:
            # The template knows best how to close the block, so it gets some reasoning, which is taken out again.
            thoughtful = message | {"content": block.answer, "reasoning_content": probes.THOUGHT}
            if reply := self._without_history(chat, prompt, thoughtful):
                return prompt, reply.replace(probes.THOUGHT, "", 1)
        # It opens a past reply in another way than a new one, or drops its reasoning. The prompt's way wins.
        return prompt, self._reasoning_after(prompt, block) + self._body(chat, message, block)

    def _without_history(self, chat: Chat, prompt: str, message: Message) -> str | None:
        """A reply's text as it follows a probe's question, if that also suits `prompt`.

        This finds a reply for whose sake the template rewrites the turns before it.
        """
        question = self.render(chat.with_messages(probes.ASKED), generating=True)
        whole = self.render.attempt(chat.with_messages(probes.ASKED, message))
        if markers := self.markers:
            places = {(markers.is_open(each), markers.is_closed(each)) for each in (prompt, question)}
            if len(places) > 1:
                return None
        reply = whole[len(question) :]
        return reply if whole.startswith(question) and self._follows(prompt, reply, self._block(message)) else None

    def _follows(self, prompt: str, reply: str, block: Block) -> bool:
        """Whether a rendered reply has all of its reasoning, in one block that closes."""
        markers = self.markers
        if not markers:
            return block.thought in reply or not self.adapter.traits.thinks
        if markers.is_open(prompt) and (markers.starts(reply) or markers.closer not in reply):
            return False
        if markers.is_closed(prompt) and (block.thought or markers.starts(reply)):
            return False
        if reply.count(markers.closer) > 1:
            return False
        if block.thought and not (markers.is_open(prompt) or (markers.opener in reply and markers.closer in reply)):
            return False
        return block.thought in reply

    def _reasoning_after(self, prompt: str, block: Block) -> str:
        """The text that takes the model from the end of a prompt, through any reasoning, to the start of its answer."""
        markers = self.markers
        if not markers:
            if block.thought and not block.closing:
                raise Malformed("the template would lose this reply's reasoning. Remove it, or use another template.")
            return block.opening + block.thought + block.closing
        closed = block.thought + (block.closing or markers.closing)
        if markers.is_open(prompt):
            space = "" if prompt[-1].isspace() else block.opening.partition(markers.opener)[2]
            return space + closed
        if not block.thought:
            return ""
        if markers.is_closed(prompt):
            raise Malformed(
                "the reply has reasoning, but the template's prompt says not to think, even with enable_thinking=true. "
                "Remove the reasoning, or switch thinking on in the template's own way."
            )
        return (block.opening.lstrip() or markers.opening) + closed

    def _body(self, chat: Chat, message: Message, block: Block) -> str:
        """A reply as the template writes it, from after its header and its reasoning."""
        plain = without(message, "reasoning_content") | {"content": block.answer}
        whole = self.render(chat.with_messages(probes.ASKED, plain))
        header = self.render(chat.with_messages(probes.ASKED, probes.ANSWERED)).rpartition(probes.ANSWER)[0]
        headers = [header]
        if self.markers and (self.markers.is_closed(header) or self.markers.is_open(header)):  # not before every reply
            headers.append(header.rpartition(self.markers.opener)[0] or header.rpartition(self.markers.closer)[0])
        for each in headers:
            if whole.startswith(each):
                return whole[len(each) :]
        raise Malformed("the template's reply does not continue its prompt. Use data.template=chatml.")
