"""Row schemas: recognising from its fields what kind of row this is, and reading its prompt and its replies."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from alignlib.core.batch import Message, Record
from alignlib.data import messages, unread
from alignlib.data.columns import RawRow
from alignlib.data.files import Malformed
from alignlib.data.message_reader import MessageReader, holds_messages, read_tools
from alignlib.data.messages import ASSISTANT, is_blank, is_transcript, read_transcript, said
from alignlib.data.prefixes import shared_start
from alignlib.data.settings import Columns

Reply = list[Message]  # usually one turn of the assistant, but tool calls and their results may precede it

LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad"), False),
}


class Item(RawRow):
    """One raw row, read according to its schema. `ExampleBuilder` makes one for each row.

    Parts are parsed on demand, so a row is `Malformed` only if a part that the algorithm reads is.
    """

    def __init__(self, origin: str, row: Any, columns: Columns, as_written: bool, system: str | None = None) -> None:
        """`columns` are the user's names. With `as_written`, a prompt that looks like a transcript stays one text.

        `system` is the system text for a row that has none.
        """
        super().__init__(row, columns)
        self.origin, self.as_written, self._default_system = origin, as_written, system
        self._read_messages = MessageReader(skips_images=columns.images is False)
        self._chat_roles: dict[str, bool] = {}  # whether each role that was asked about holds messages
        self._last_turn: Reply = []  # the reply that ends the row's `messages`, once they are read

    def warnings(self, with_replies: bool) -> dict[str, str]:
        """Signs that the parts of the row that were asked for so far are not read as its author meant.

        Each key completes the sentence "Kept 3 rows ...", and its value is any detail about this row.
        """
        warnings = []
        if not unread.NAMES.isdisjoint(self._values):
            read = [name.lower() for name in self.names.values()]
            read += ["history"] if self.schema == "instructions" else []
            warnings += unread.unread_columns(self._values, read, with_replies)
        if (system := self.text("system")) and all(turn["content"] != system for turn in self.record.conversation):
            warnings.append(f"whose {self.names['system']} is not read, as the chat has a system turn of its own")
        if with_replies and self._last_turn:
            warnings += self._rival_replies()
        context = self._values.get(self._unread_context or "")
        if isinstance(context, str) and context.strip() and context not in self.record.prompt:
            warnings.append(f"whose {self._unread_context} is not read (data.columns.context adds it to the prompt)")
        return dict.fromkeys(warnings, "") | self._read_messages.warnings

    def _rival_replies(self) -> list[str]:
        """A warning for a chat that ends in one reply, while a column holds another. Only one of them is read."""
        last = self._last_turn[0]["content"].strip()
        if self.is_pair or self.mapped.completion:
            if last and all(turn["content"].strip() != last for reply in self.replies for turn in reply):
                return ["whose chat ends in a reply that is not read, as a column holds another"]
        elif isinstance(completion := self._values.get("completion"), str) and completion.strip() not in ("", last):
            return ["whose completion is not read, as the chat ends in a reply of its own"]
        return []

    @property
    def has_images(self) -> bool:
        """Whether the row's column of images has any."""
        return "images" in self.names and unread.is_filled(self.value("images"))

    @property
    def listed_images(self) -> list[Any]:
        """The entries of the row's column of images."""
        if not self.has_images:
            return []
        value = messages.parsed_cell(self.value("images"), self.names["images"])
        return value if isinstance(value, list) else [value]

    @property
    def has_image_parts(self) -> bool:
        """Whether a turn of the prompt has an image among its content parts."""
        return any(messages.IMAGES in turn for turn in self.record.messages)

    @property
    def is_pair(self) -> bool:
        """Whether the row has a chosen reply, and so is meant as a preference pair."""
        return "chosen" in self.names

    @property
    def is_text(self) -> bool:
        """Whether the row is plain text, with no division into a prompt and a reply."""
        return "text" in self.names and not self.names.keys() & {"prompt", "messages", "chosen"}

    @cached_property
    def schema(self) -> str:
        """The schema's name: "plain text", "transcripts", "chats", "instructions" or "prompts"."""
        if self.is_text:
            return "plain text"
        if self._is_transcript_pair or self._prompt_is_transcript:
            return "transcripts"
        if "messages" in self.names or any(map(self._holds_messages, ("prompt", "chosen"))):
            return "chats"
        return "instructions" if self.names.get("prompt") == "instruction" else "prompts"

    def _holds_messages(self, role: str) -> bool:
        if role not in self._chat_roles:
            self._chat_roles[role] = holds_messages(self.value(role), may_be_one=role in ("chosen", "rejected"))
        return self._chat_roles[role]

    @cached_property
    def _is_transcript_pair(self) -> bool:
        return is_transcript(self.value("chosen"))

    @cached_property
    def _prompt_is_transcript(self) -> bool:
        prompt = self.value("prompt")
        return not self.as_written and is_transcript(prompt) and prompt.rstrip(" ").endswith(ASSISTANT)

    @cached_property
    def record(self) -> Record:
        """The row's prompt, with its system text and its tools, and its reference answers."""
        turns = self._split[0]
        if self.schema == "transcripts":
            text = messages.as_text([said("system", ""), *turns])
        else:
            text = messages.as_text(turns)
        system = self.text("system") or self._default_system
        if system and not any(turn["role"] == "system" for turn in turns):
            turns = [said("system", system), *turns]
        tools = read_tools(self.value("tools"), self.names.get("tools", ""))
        is_text = self.schema in ("prompts", "plain text") and len(turns) == 1
        references = References(self.row, self.mapped, self.as_written)
        return Record(text, self.row, self.origin, () if is_text else turns, tools, references)

    @cached_property
    def replies(self) -> list[Reply]:
        """The chosen and the rejected reply of a pair, or else the row's only reply, or none."""
        if self._split[1] is not None:
            return self._split[1]
        return [self._reply(role) for role in self._sides or ["completion"] if role in self.names]

    @property
    def references(self) -> list[str]:
        """The texts of the replies that the row gives as right. Other code reads them as `Record.references`."""
        listed = self.value("completion")
        if not self.is_pair and isinstance(listed, list) and all(isinstance(each, str) for each in listed):
            return [each for each in listed if each.strip()]
        texts = [] if self.is_labelled_bad else [reply[-1]["content"] for reply in self.replies[:1] if reply]
        return [each for each in texts if each.strip()]

    @property
    def _sides(self) -> list[str]:
        """The roles of a pair that the row has, chosen first."""
        return [role for role in ("chosen", "rejected") if self.is_pair and role in self.names]

    def _reply(self, role: str) -> Reply:
        if self._holds_messages(role):
            return self._read_messages(self.value(role), self.names[role])
        text = self.text(role)
        return [said("assistant", text.removeprefix(" ") if self._prompt_is_transcript else text)]

    @cached_property
    def _split(self) -> tuple[list[Message], list[Reply] | None]:
        """The prompt's turns, and the replies if they share its column. None means that they have their own."""
        if self._is_transcript_pair:
            sides = [self.text(role) for role in self._sides]
            # A reply may itself spell the marker, so the prompt ends at the last one that both sides share.
            if (end := sides[0].rfind(ASSISTANT, 0, shared_start(sides))) < 0:
                raise Malformed("chosen and rejected differ before the first reply, so they share no prompt.")
            replies = [side[end + len(ASSISTANT) :].removeprefix(" ") for side in sides]
            return read_transcript(sides[0][:end]), [[said("assistant", reply)] for reply in replies]
        if self._holds_messages("chosen"):
            chats = [self._reply(role) for role in self._sides]
            if any(chat and chat[0]["role"] != "assistant" for chat in chats):
                return _split_chats(chats)
        if "messages" in self.names:
            chat = self._read_messages(self.value("messages"), self.names["messages"])
            if self.mapped.context:
                raise Malformed("a chat has no place for data.columns.context. Put the context into its messages.")
            replied = chat and chat[-1]["role"] == "assistant" and not chat[-1].get("prefix")
            prompt, reply = (chat[:-1], chat[-1:]) if replied else (_with_begun_reply(chat), [])
            elsewhere = self.is_pair or self.mapped.completion or (not reply and "completion" in self.names)
            self._last_turn = reply
            return prompt, None if elsewhere else [reply]
        if len(self._sides) == 2 and "prompt" not in self.names and not self._holds_messages("chosen"):
            # Two whole texts, whose prompt is the words that both start with.
            sides = [self.text(role) for role in self._sides]
            if (end := sides[0].rfind(" ", 0, shared_start(sides))) > 0:
                return [said("user", sides[0][:end])], [[said("assistant", side[end:])] for side in sides]
        return self._prompt_turns(), None

    def _prompt_turns(self) -> list[Message]:
        """The turns of a prompt that has a column of its own."""
        if self.is_text:
            return [said("user", self.text("text"))]
        if "prompt" not in self.names:
            raise self.missing("prompts", "prompt")
        if self._holds_messages("prompt"):
            return _with_begun_reply(self._read_messages(self.value("prompt"), self.names["prompt"]))
        prompt, context = self.text("prompt"), self.text("context")
        if self._prompt_is_transcript:
            return read_transcript(prompt)[:-1]
        turn = said("user", prompt)
        if context.strip():  # Alpaca's template keeps the two apart
            turn = said("user", f"{prompt}\n\n{context}") | {"instruction": prompt, "input": context}
        return [*self._history(), turn]

    def _history(self) -> list[Message]:
        """The earlier turns that an Alpaca row lists under `history`."""
        if self.schema != "instructions" or not self._values.get("history"):
            return []
        history = messages.nested(self._values["history"], "history")
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise Malformed(f"history must list pairs of an instruction and its answer, not {history!r:.60}.")
        turns = [said(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
        return self._read_messages(turns, "history")

    @property
    def label(self) -> bool:
        """Whether the reply is labelled good, for KTO."""
        if (label := LABELS.get(str(self.value("label")).strip().lower())) is None:
            raise Malformed(f"{self.names['label']} must be true or false, or 1 or 0, not {self.value('label')!r:.40}.")
        return label

    @property
    def is_labelled_bad(self) -> bool:
        """Whether the row's label says that its reply should not be imitated.

        A `label` of 0 or "no" may be a class in a classification set, so it counts only if the user named the column.
        """
        return not self.label if self.mapped.label else str(self.value("label")).strip().lower() in ("false", "bad")

    @property
    def margin(self) -> float | None:
        """How much better the chosen reply is, if the row says."""
        value = self.value("margin")
        if value in (None, ""):
            return None
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(margin := float(value)):
                return margin
        raise Malformed(f"{self.names['margin']} must be a number such as 0.5, not {value!r:.40}.")


class References(Sequence[str]):
    """The value of `Record.references`: a raw row's right answers, read with the column names of its own source.

    They are parsed on first use, because most algorithms never ask for them, and the token cache does not store them.
    """

    def __init__(self, row: Mapping[str, Any], columns: Columns, as_written: bool) -> None:
        self._row, self._columns, self._as_written = row, columns, as_written

    @cached_property
    def _texts(self) -> list[str]:
        try:
            return Item("", self._row, self._columns, self._as_written).references
        except Malformed:  # an algorithm that takes only the prompt accepts a row whose reply is malformed
            return []

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return self._texts[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, References | list | tuple) and self._texts == list(other)

    def __repr__(self) -> str:
        return repr(self._texts)


def _with_begun_reply(prompt: list[Message]) -> list[Message]:
    """A prompt's turns. If the last is the assistant's text, it is marked as a reply that the model continues."""
    if len(prompt) < 2 or prompt[-1]["role"] != "assistant" or "tool_calls" in prompt[-1]:
        return prompt
    if is_blank(prompt[-1]) and not any(map(prompt[-1].get, messages.REASONING)):
        return prompt[:-1]
    return [*prompt[:-1], prompt[-1] | {"prefix": True}]


def _split_chats(chats: list[list[Message]]) -> tuple[list[Message], list[Reply]]:
    """Splits whole chats into their shared prompt and their replies.

    The replies start at the last turn of the assistant before which the chats still agree.
    """
    alike = min(shared_start(chats), min(map(len, chats)) - 1)
    starts = [at for at in range(1, alike + 1) if all(chat[at]["role"] == "assistant" for chat in chats)]
    if not starts:
        raise Malformed("chosen and rejected do not both reply to one prompt. Give them the same opening turns.")
    return chats[0][: starts[-1]], [chat[starts[-1] :] for chat in chats]
