"""From a prompt and its reply to rows of tokens. `data.chat` finds their texts, and they are tokenised here."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from alignlib.core.batch import Message, Record, Row
from alignlib.core.errors import Problem, UserError
from alignlib.data.chat import probes
from alignlib.data.chat.adapter import Adapter
from alignlib.data.chat.defaults import default_system, has_defaults
from alignlib.data.chat.exchanges import UNCLOSED, Exchanges
from alignlib.data.chat.following import text_after_reply
from alignlib.data.chat.reasoning import THINK, with_switches_read
from alignlib.data.chat.renderer import Chat, Renderer
from alignlib.data.chat.sampled import SampledReasoning
from alignlib.data.chat.stops import find_stops
from alignlib.data.chat.traits import Traits
from alignlib.data.encoder import CUT, Encoder
from alignlib.data.files import Malformed
from alignlib.data.image_processor import ImageProcessor
from alignlib.data.messages import IMAGE, IMAGES, Unusable, is_blank, is_text_alone, said, shown_text, without
from alignlib.data.tokenizer_changes import NAMED

TRANSCRIPTS = ("hh", "plain")  # the templates that write a chat as `Human:` and `Assistant:`, with one final EOS
PROMPT_ENDING = 32  # enough tokens to hold the marker that opens reasoning
OTHER_MODE = (
    "with reasoning, in the mode that thinks, though sampling and the exported template use the other "
    "(see data.template_kwargs.enable_thinking)"
)


@dataclass
class Template:
    """A tokenizer's chat template, with which records and their replies become token ids.

    A run makes one for its policy, and one for each teacher or reward model that reads text differently. Methods that
    take `notes` add to that list their warnings, each of which completes the sentence "Kept 3 rows ...".

    Attributes:
        tokenizer: The tokenizer, with the run's `TokenizerChanges` applied.
        formatted: The value of `data.formatted`: texts already have their markup and their special tokens.
        encoder_decoder: Whether an encoder reads the prompt and a decoder writes the reply.
        key: The setting that error messages name.
        kwargs: The value of `data.template_kwargs`.
        stop_ids: The tokens at which the model's own config says that it stops.
        image_processor: Returns the model's processor. It is called only for a record that has images.
        source: The template's Jinja text.
        name: That of a built-in template, or "the chat template".
        lead: The space that the template puts between the prompt and a reply, if it has one.
        end: The token that ends a reply, as text. `stops` also has the one that ends a tool call.
    """

    tokenizer: Any
    formatted: bool = False
    encoder_decoder: bool = False
    key: str = "data.template"
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    stop_ids: Collection[int] = ()
    image_processor: Callable[[], ImageProcessor] | None = None

    def __post_init__(self) -> None:
        self.encoder = Encoder(self.tokenizer)
        self.source: str = self.tokenizer.get_chat_template()
        self.name = next((name for name, text in NAMED.items() if self.source.endswith(text)), "the chat template")
        self.traits = self._probe()
        self.lead = self.traits.lead
        # Some tokenizers do not mark their role markers as special, so we do. Users may still write reasoning tags.
        added = {token: index for token, index in self.tokenizer.get_added_vocab().items() if token.strip()}
        declared = [token for token, index in added.items() if index in self.stop_ids]
        self.encoder.reserve(
            [*declared, *(each for each in added if each in self.traits.prompt and "think" not in each)]
        )
        stops = find_stops(self.traits, self.encoder.special, self.tokenizer.eos_token, declared)
        if not stops:
            raise UserError(f"{self.tokenizer.name_or_path} has no token that ends a reply. Set data.end_of_turn.")
        self.stops, self.end = stops, stops.reply
        self.adapter = Adapter(self.traits, stops, self.encoder, self.formatted, default_system(self.source))
        self.exchanges = Exchanges(self.adapter)
        self._thinks_unasked = self.traits.thinks_unasked(Chat([]))

    def _probe(self) -> Traits:
        render = Renderer.of(self.tokenizer, with_switches_read(self.kwargs))
        for name in self.kwargs:
            if not render.is_variable(name):
                key = f"data.template_kwargs.{name}"
                raise Problem(key, f"{key} is not a variable that a chat template can be given. Remove it.")
        try:
            return Traits(render)
        except Malformed as error:
            raise UserError(f"{self.key}: {error}") from error

    @property
    def identity(self) -> str:
        """All that the template's text depends on besides a row. The names of stored responses hash it."""
        return self.source + (ascii(sorted(self.kwargs.items())) if self.kwargs else "")

    def prompt(self, record: Record, notes: list[str] | None = None) -> list[int]:
        """The ids of a prompt as sampling needs it, up to where the model starts to write."""
        return self.prompt_ids(self.prompt_text(record, notes), record)

    def prompt_ids(self, text: str, record: Record) -> list[int]:
        """`prompt`, for a caller that already has the record's `prompt_text`."""
        return self._as_prompt(text, record, self._is_bare(record))

    def prompt_text(self, record: Record, notes: list[str] | None = None) -> str:
        """The text of `prompt`, with its marks for the encoder."""
        if self._is_bare(record):
            return self.adapter.quoted(record.prompt)
        return self.exchanges.prompt(self._chat(record, [], False, notes))

    def rows(
        self,
        record: Record,
        reply: Sequence[Message],
        every_turn: bool = False,
        thinking: bool = False,
        imitated: bool = True,
        notes: list[str] | None = None,
    ) -> list[Row]:
        """The rows that train `reply`, and with `every_turn` the assistant's earlier turns too.

        Usually that is one row, in which the turns between replies are ignored spans. An earlier turn gets a row of its
        own if the whole chat does not show it as it was written, as when a template drops earlier reasoning. It also
        does for an encoder-decoder, whose decoder cannot read the turns between.

        A turn with reasoning follows the prompt of the mode that thinks. With `thinking` all turns do, which lets the
        two sides of a pair share their prompt. Only a reply that is not `imitated` may break off inside its reasoning.
        """
        if text := self._bare_reply(record, reply):
            if imitated and THINK.is_unclosed(reply[0]["content"]):
                raise Unusable(UNCLOSED)
            return [self._row([self.adapter.quoted(record.prompt), text], record, bare=True)]
        notes = [] if notes is None else notes
        if reply and not imitated:
            reply = [*reply[:-1], self.adapter.with_reasoning_closed(reply[-1])]
        chat = self._chat(record, reply, every_turn, notes)
        turns = self._trained_turns(chat, has_reply=bool(reply), notes=notes)
        if any(self.exchanges.thought_of(chat.messages[at]) for at in turns):
            thinks_unasked = self.traits.thinks_unasked(chat) if chat.kwargs else self._thinks_unasked
            if not thinks_unasked:
                notes.append(OTHER_MODE)
        if thinking:
            chat = chat.with_kwargs(probes.THINKING)
        return [self._row(pieces, record, bare=False) for pieces in self._pieces(chat, turns)]

    def thinks(self, reply: Sequence[Message]) -> bool:
        """Whether any turn of a reply has reasoning."""
        return any(self.adapter.has_reasoning(turn) for turn in reply if turn["role"] == "assistant")

    def whole(self, record: Record, reply: Sequence[Message], notes: list[str] | None = None) -> list[int]:
        """The ids that a reward model reads: the whole rendered chat, tokenised in one piece as transformers would."""
        if text := self._bare_reply(record, reply):
            return self._as_prompt(self.adapter.quoted(record.prompt) + text, record, bare=True)
        chat = self._chat(record, reply, False, notes)
        text = self.traits.render(chat)
        if notes is not None and self.exchanges.thought_of(chat.messages[-1]) not in text:
            notes.append("whose reasoning the template leaves out of what a reward model reads")
        return self._as_prompt(text, record, bare=False)

    def response(self, record: Record, text: str) -> list[int]:
        """The ids, with a stop, of a text that another model wrote in answer to a record's prompt.

        It accepts any text. One that is no well-formed reply to that prompt is tokenised as it is.
        """
        try:
            made = self.rows(record, [said("assistant", text)])
            if made and made[-1].prompt == self.prompt(record):
                return made[-1].response
        except (Malformed, Unusable):
            pass
        written = self.lead + self.adapter.quoted(text) if text.strip() else ""
        return self.encoder.encode(written + self.end, continues=not self.encoder_decoder)

    def after_reply(self, row: Row, added: Sequence[Message]) -> list[int]:
        """The ids that follow a sampled reply when tool results or a user's turn are added, up to the next reply.

        They extend the row, none of whose ids is tokenised again. So the model goes on reading its earlier reasoning,
        even under a template that would drop it. A tool's result should have the `name` of the tool.
        """
        if self.encoder_decoder or self._is_bare(row.record):
            raise UserError("Further turns need a decoder-only model and a chat template. Try data.template=chatml.")
        text, stop = text_after_reply(self.adapter, row.record, added)
        if text.startswith(stop) and row.response[-1:] == self.encoder.encode(stop):
            return self.encoder.encode(text)[1:]  # the stop token may swallow the white space after it
        return self.encoder.encode(text, continues=True)

    def response_text(self, row: Row, markers: bool = True) -> str:
        """A row's response as text. Its only special tokens are the markers of reasoning, unless `markers` is false.

        It is decoded after the prompt's last tokens, because SentencePiece drops the space that starts a text.
        Of an episode it is the last reply.
        """
        row = row.last_reply
        context = [] if self.encoder_decoder else row.prompt[-8:]
        response = row.response[:-1] if row.stopped and not row.keeps_end else row.response
        shown = self.reasoning.special_ids.intersection(response) if markers else ()
        before, both = self.encoder.decode(context, shown), self.encoder.decode(context + response, shown)
        return both[len(before) :] if both.startswith(before) else self.encoder.decode(response, shown)

    def after_reasoning(self, row: Row, response: str) -> str | None:
        """What a sampled reply says after any reasoning, or None if it ends inside its reasoning.

        `response` is the text of `row`. The reasoning may have been opened by the prompt, or by a begun reply.
        """
        last = row.record.conversation[-1]
        begun = last["content"] if last.get("prefix") and not (row.episode and row.ignored) else ""
        row = row.last_reply
        ending = [] if self.encoder_decoder else row.prompt[-PROMPT_ENDING:]
        return self.reasoning.answer(response, self.encoder.decode(ending, self.reasoning.special_ids), begun)

    @cached_property
    def reasoning(self) -> SampledReasoning:
        return SampledReasoning(self.traits, self.encoder)

    def reply_content(self, record: Record, response: str) -> str:
        """A response's text as the content of a message, without the space that the template puts before a reply."""
        return response if record.conversation[-1].get("prefix") else response.removeprefix(self.lead)

    def shown_prompt(self, record: Record) -> str:
        """A prompt as samples and reports show it. Several turns get their roles, unless they form a transcript."""
        turns = record.conversation
        if self.name in TRANSCRIPTS or record.prompt == turns[-1]["content"]:
            return record.prompt
        return "\n".join(f"[{turn['role']}] {shown_text(turn)}" for turn in turns)

    def unended(self, text: str) -> str:
        """A reply's text without a stop token spelled at its end, so that it does not get a second one."""
        return self.adapter.unended(text)

    def spells_special(self, message: Message) -> bool:
        """Whether a message's text spells a special token, which then stays text."""
        if not self.encoder.special.search(message["content"]):
            return False
        text = self.unended(message["content"])
        found = self.adapter.block_in(message) if message["role"] == "assistant" else None
        return CUT in self.adapter.quoted(found[1].thought + found[1].answer if found else text)

    def _chat(self, record: Record, reply: Sequence[Message], every_turn: bool, notes: list[str] | None) -> Chat:
        """The adapter's chat, with any images in the form that this template and its model take."""
        if any(IMAGES in turn for turn in reply):
            raise Malformed("an image comes after the start of the reply. Put it into the prompt.")
        if not self.image_processor and (record.images or any(IMAGES in turn for turn in record.messages)):
            # A teacher or a reward model that takes no images reads the text alone.
            record = replace(record, messages=[without(turn, IMAGES) for turn in record.messages], images=())
        chat = self.adapter.chat(record, reply, every_turn, [] if notes is None else notes)
        if not record.images:
            return chat
        if self._writes_images:
            self._check_shows_images(chat, len(record.images))
            return chat
        mark = f"{self._processor.placeholder}\n"
        return chat.with_messages(*(turn | {"content": turn["content"].replace(IMAGE, mark)} for turn in chat.messages))

    def _check_shows_images(self, chat: Chat, images: int) -> None:
        """Refuses a chat of which the template leaves an image out. Many write only those in a user's turn."""
        roles = [turn["role"] for turn in chat.messages if turn["role"] != "user" and IMAGE in turn["content"]]
        if roles and (text := self.traits.render.attempt(chat)) and text.count(self._processor.placeholder) < images:
            raise Malformed(f"the template leaves out an image in a turn of the {roles[0]}. Put it into the user's.")

    @property
    def _processor(self) -> ImageProcessor:
        assert self.image_processor
        return self.image_processor()

    @cached_property
    def _writes_images(self) -> bool:
        """Whether the template writes an image's placeholder itself. Any other is given it in the text."""
        return self._processor.placeholder in self.traits.render.attempt(Chat([said("user", f"{IMAGE}?")]), True)

    def _with_image_tokens(
        self, texts: list[str], record: Record, may_end_early: bool = False
    ) -> tuple[list[str], Record]:
        """A row's texts with the tokens of its images written out, and its record with those images alone.

        With `may_end_early`, the texts may be only the start of the chat, and so lack its later images.
        """
        if not (record.images and self.image_processor):
            return texts, record
        count = sum(text.count(self._processor.placeholder) for text in texts)
        if count > len(record.images) or (count < len(record.images) and not may_end_early):
            raise Malformed(
                f"the row has {len(record.images)} images, and its text has places for {count}. Fix the row."
            )
        images = record.images[:count]
        if images:
            texts = self._processor.expanded(texts, images)
        return texts, replace(record, images=images)

    def _is_bare(self, record: Record) -> bool:
        """Whether the prompt is *bare*: it goes to the tokenizer as it is, without being rendered."""
        if record.tools or len(record.messages) > 1 or (record.images and record.messages and self.image_processor):
            return False
        if self.name == "plain" and not has_defaults(self.source):
            return record.conversation[0]["content"] == record.prompt
        return self.formatted and not record.messages

    def _bare_reply(self, record: Record, reply: Sequence[Message]) -> str | None:
        """The text and stop token of a simple reply to a bare prompt, or None if the chat must be rendered."""
        if self._is_bare(record) and len(reply) == 1 and is_text_alone(reply[0]):
            return self.adapter.quoted(self.unended(reply[0]["content"])) + self.end
        return None

    def _trained_turns(self, chat: Chat, has_reply: bool, notes: list[str]) -> list[int]:
        """The indices of the messages that are trained."""
        turns, is_asked = [], False
        for at, message in enumerate(chat.messages):
            is_asked = is_asked or message["role"] == "user"
            if message["role"] != "assistant" or message.get("weight") == 0 or is_blank(message):
                continue
            if "begun" in message and not has_reply:  # nothing goes on from it
                continue
            before = chat.messages[:at]
            if is_asked or (before and self.traits.render.attempt(chat.with_messages(*before), generating=True)):
                turns.append(at)
            else:
                notes.append("that open with a turn of the assistant, which has no prompt and so is not trained")
        return turns

    def _pieces(self, chat: Chat, turns: list[int]) -> Iterator[list[str]]:
        """Yields each row's texts, which are read and trained by turns. `turns` indexes the trained messages."""
        if not turns:
            return
        last = self.exchanges.last(chat.with_messages(*chat.messages[: turns[-1] + 1]))
        pieces, done = [], 0
        for turn in turns[:-1]:
            prompt, reply = self.exchanges.last(chat.with_messages(*chat.messages[: turn + 1]))
            forms = [reply, reply.removesuffix(self.end)] if self.name in TRANSCRIPTS else [reply]
            shown = [each for each in forms if last.prompt.startswith(prompt + each)]
            if shown and len(prompt) >= done and not self.encoder_decoder:
                pieces += [prompt[done:], shown[0]]
                done = len(prompt) + len(shown[0])
            else:
                yield [prompt, reply]
        yield [*pieces, last.prompt[done:], last.reply]

    def _row(self, pieces: list[str], record: Record, bare: bool) -> Row:
        """Tokenises the alternating texts of `_pieces`. The first is the prompt, and the last is a reply."""
        pieces, record = self._with_image_tokens(pieces, record, may_end_early=not bare)
        row = Row(self._opening(pieces[0], bare), record=record)
        for number, (before, piece) in enumerate(itertools.pairwise(pieces)):
            trained = number % 2 == 0
            # An encoder-decoder's reply starts a text of its own, so it has no leading space.
            text = piece.removeprefix(self.lead) if self.encoder_decoder else piece
            stop = None if trained else next((stop for stop in self.stops.all if before.endswith(stop)), None)
            if stop:  # it may swallow the white space after it
                ids = self.encoder.encode(stop + text)[1:]
            else:
                ids = self.encoder.encode(text, continues=not self.encoder_decoder)
            row = row.extended(ids, trained=trained, stopped=trained)
        return row

    def _as_prompt(self, text: str, record: Record, bare: bool) -> list[int]:
        """Tokenises a text that starts a row and has a place for each of the record's images."""
        texts, _ = self._with_image_tokens([text], record)
        return self._opening(texts[0], bare)

    def _opening(self, text: str, bare: bool) -> list[int]:
        """Tokenises the text that starts a row.

        A chat template writes its own BOS, so only a bare prompt gets one added. Only an encoder's input gets the
        tokenizer's closing tokens, since a causal model's text goes on.
        """
        ids = self.encoder.encode(text)
        if self.encoder_decoder:
            return self.encoder.opened(ids) + self.encoder.closing
        if ids[:2] == [self.encoder.bos_id] * 2:
            return ids[1:]
        return self.encoder.opened(ids) if bare else ids
