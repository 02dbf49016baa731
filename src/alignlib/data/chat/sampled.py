"""Reasoning in what a model has sampled: which special tokens mark it, and what the reply says after it."""

from collections.abc import Sequence

from alignlib.data.chat.probes import ANSWER, ANSWERED, ASKED, QUESTION, THOUGHT
from alignlib.data.chat.reasoning import REASONING_TAG, THINK, Markers, render_thought
from alignlib.data.chat.renderer import Chat
from alignlib.data.chat.traits import Traits
from alignlib.data.encoder import Encoder


class SampledReasoning:
    """Reads reasoning in a template's own markers, and in `<think>` tags, which a prompt may ask any model for.

    Attributes:
        special_ids: The markers' tokens that decoding would drop, because the tokenizer calls them special.
    """

    def __init__(self, traits: Traits, encoder: Encoder) -> None:
        own, self._answer_header = (traits.markers, "") if traits.markers else _channels(traits)
        self._markers = [THINK] if own in (None, THINK) else [own, THINK]
        spelled = "".join(f"{each.opening} {each.closing} " for each in self._markers)
        tokens = {index: encoder.tokenizer.convert_ids_to_tokens(index) for index in encoder.special_ids}
        self.special_ids = {
            index
            for index, token in tokens.items()
            if token.strip() and (token in spelled or REASONING_TAG.match(token))
        }

    def answer(self, response: str, prompt_ending: str = "", begun: str = "") -> str | None:
        """The text after a response's reasoning, or None if that is never closed.

        `begun` is the start of the reply that the prompt holds, and that the response goes on from.
        """
        before_reply = prompt_ending.rstrip().removesuffix(begun.strip())
        opened_by_prompt = any(each.is_open(before_reply) for each in self._markers)
        is_open = after_reasoning(begun, self._markers, opened_by_prompt) is None
        answer = after_reasoning(response, self._markers, is_open)
        return answer and answer.removeprefix(self._answer_header)


def after_reasoning(text: str, markers: Sequence[Markers] = (THINK,), is_open: bool = False) -> str | None:
    """What follows the last block of reasoning, or None if the text ends inside one. `is_open`: it starts inside."""
    for each in markers:
        _, closer, text = text.rpartition(each.closer)
        is_open = is_open and not closer
    if is_open or any(each.opener in text for each in markers):
        return None
    return text


def _channels(traits: Traits) -> tuple[Markers | None, str]:
    """The markers of a template that writes reasoning as a message of its own, and what it writes before an answer."""
    before_reply = traits.prompt.rpartition(QUESTION)[2]

    def reply_in(text: str) -> str:
        return text.rpartition(QUESTION)[2].removeprefix(before_reply)

    opening, _, rest = reply_in(render_thought(traits.render) or "").partition(THOUGHT)
    closing, answer, _ = rest.partition(ANSWER)
    if not (answer and opening.strip() and closing.strip()):
        return None, ""
    return Markers(opening, closing), reply_in(traits.render(Chat([ASKED, ANSWERED]))).partition(ANSWER)[0]
