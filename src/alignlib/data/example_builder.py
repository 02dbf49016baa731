"""From raw rows to the tokenised examples that one kind of algorithm learns from."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from alignlib.core.batch import Record, Row
from alignlib.core.errors import UserError
from alignlib.core.hashing import hash_of
from alignlib.data.examples import Example, as_blocks, with_mismatches
from alignlib.data.files import Malformed, Passage, RepeatedHeader
from alignlib.data.image_files import ImageFiles
from alignlib.data.image_places import with_images
from alignlib.data.images import UnusableImage
from alignlib.data.limits import Limits
from alignlib.data.messages import Unusable, is_blank, said
from alignlib.data.prefixes import shared_start
from alignlib.data.schemas import Item, Reply
from alignlib.data.settings import Columns, DataSettings, Kind, Stage, cache_folder
from alignlib.data.stats import DataStats, count
from alignlib.data.template import Template

SPELLS_SPECIALS = "that spell a special token, which is read as plain text (data.formatted=true makes it the token)"
_PRINTED_VALUE = re.compile(r"nan|\['.*'\]", re.DOTALL)  # as pandas writes these into a table's cell


class _Elsewhere(Exception):
    """Raised for a row that belongs to another stage under `data.shares`."""


@dataclass(frozen=True)
class ExampleBuilder:
    """Turns raw rows into examples: it reads each row's schema, applies the template and enforces the length limits.

    A run makes one when it is planned. The loader copies it for each source, with that source's `columns`.
    """

    kind: Kind  # what the algorithm takes from a row
    template: Template
    limits: Limits
    settings: DataSettings
    columns: Columns = field(default_factory=Columns)
    stage: Stage | None = None  # under `data.shares`, the stage whose rows are taken; None takes all
    image_token: int | None = None  # the id that stands for a part of an image, if the model takes any
    image_settings: str = ""  # all that its image processor depends on

    @property
    def model_takes_images(self) -> bool:
        return self.image_token is not None

    def __call__(self, rows: Sequence[tuple[str, Any]]) -> tuple[list[Example], DataStats]:
        """The examples of some consecutive `(origin, raw row)` pairs, and the counts of what was kept and dropped."""
        examples, stats = [], DataStats(read=len(rows))
        schemas: dict[str, None] = {}
        columns: dict[str, None] = {}
        for origin, row in rows:
            try:
                made, notes, schema = self._convert(origin, row)
            except _Elsewhere:
                stats.elsewhere += 1
            except Unusable as reason:
                count(stats.dropped, str(reason), origin)
            except RepeatedHeader:
                count(stats.dropped, "as repeating the table's header, which then names the columns below it", origin)
            except Malformed as error:
                if not self.settings.skip_malformed:
                    raise UserError(f"{origin}: {error} (data.skip_malformed=true drops such rows.)") from error
                count(stats.dropped, "as malformed", f"{origin}: {error}")
                if isinstance(error, UnusableImage):
                    stats.unusable_images += error.files
            else:
                examples += made
                stats.kept += 1
                schemas[schema] = None
                columns |= dict.fromkeys(made[0].rows[0].record.columns)
                for note, detail in notes.items():
                    count(stats.noted, note, f"{origin}: {detail}" if detail else origin)
        if self.kind == "text":
            examples = as_blocks(examples, int(self.limits.row), self.template)
        stats.examples, stats.schemas, stats.columns = len(examples), list(schemas), list(columns)
        stats.tokens = sum(example.tokens for example in examples)
        if self.kind != "whole pairs":  # a reward model has no targets
            stats.targets = sum(len(row.trained) for example in examples for row in example.rows)
        if self.kind == "labelled replies":
            examples = with_mismatches(examples, self.limits)
        return examples, stats

    def _convert(self, origin: str, row: Any) -> tuple[list[Example], dict[str, str], str]:
        """One row's examples, the warnings about it with their details, and the name of its schema."""
        notes: list[str] = []
        detailed: dict[str, str] = {}
        if isinstance(row, Passage):
            record, schema, turns = Record(row.text, origin=origin), "plain text", [said("user", row.text)]
            made = [self._document(record, row.opens, row.closes)]
        else:
            item = self._item(origin, row)
            record, schema = item.record, item.schema
            made = self._examples(item, notes)
            notes += self._warnings(item)
            detailed = item.warnings(with_replies=self.kind != "prompts")
            replies = [] if self.kind == "prompts" else [message for reply in item.replies for message in reply]
            turns = [*record.conversation, *replies]
        if self.kind != "text":
            made, cut = self._fitted(made)
            notes += cut
        if not self.settings.formatted and any(map(self.template.spells_special, turns)):
            notes.append(SPELLS_SPECIALS)
        if self._has_unknown_tokens(made):
            notes.append("with characters that the tokenizer lacks, and reads as unknown")
        return made, detailed | dict.fromkeys(notes, ""), schema

    def _item(self, origin: str, row: Any) -> Item:
        """A row as its schema reads it, with any images found and checked."""
        settings = self.settings
        item = Item(origin, row, self.columns, settings.reads_as_written, settings.system)
        if not (item.has_images or item.has_image_parts):
            return item
        if not self.model_takes_images:
            if item.has_image_parts:
                raise Malformed(
                    "a message has an image, and the model takes none. data.columns.images=false takes the text alone."
                )
            return item
        if self.kind == "text":
            raise Malformed("blocks of text cannot hold images. Use algorithm=sft, or data.columns.images=false.")
        files = ImageFiles(cache_folder(settings) / "images-v1")
        # The row is read again, so that neither its record's columns nor its messages hold an image's bytes.
        row = files.without_bytes(row, item.names.get("images"))
        item = Item(origin, row, self.columns, settings.reads_as_written, settings.system)
        item.record = with_images(item.record, item.listed_images, files, settings.formatted)
        return item

    def _has_unknown_tokens(self, examples: list[Example]) -> bool:
        if (unknown := self.template.encoder.unknown_id) is None:
            return False
        return any(unknown in row.prompt or unknown in row.response for example in examples for row in example.rows)

    def _warnings(self, item: Item) -> list[str]:
        """Signs that a row is not read as its author meant. Each completes the sentence "Kept 3 rows ..."."""
        warnings, prompt = [], item.record.prompt
        replies = [] if self.kind == "prompts" else [reply[0]["content"] for reply in item.replies if reply]
        if item.schema != "chats" and any(map(_PRINTED_VALUE.fullmatch, (prompt, *replies))):
            warnings.append("whose prompt or reply looks like a printed list or a missing value, and is read as text")
        if item.has_images and not self.model_takes_images:
            warnings.append("whose images are not read, as the model takes none (data.columns.images=false says so)")
        if self.template.name == "plain" and self.settings.template == "auto" and len(item.record.messages) == 1:
            warnings.append("with nothing between prompt and reply, as the template is plain (see data.template)")
        if self.kind == "replies" and str(item.value("label")).strip().lower() in ("0", "no"):
            warnings.append("whose label is 0 or no (data.columns.label=label drops them)")
        if len(prompt) > 8 and any(reply.startswith(prompt) for reply in replies):
            warnings.append("whose reply repeats the prompt")
        return warnings

    def _key(self, record: Record) -> int:
        """The hash of the prompt's text and images. It decides the row's share: another stage's raises `_Elsewhere`."""
        key = hash_of(record.prompt + "".join(image.digest for image in record.images))
        if self.stage and (shares := self.settings.shares):
            place = key / 2**64 * sum(shares)
            index = sum(place >= edge for edge in itertools.accumulate(shares[:2]))
            if get_args(Stage)[index] != self.stage:
                raise _Elsewhere
        return key

    def _examples(self, item: Item, notes: list[str]) -> list[Example]:
        """What this kind of algorithm takes from one row, before the length limits apply. Warnings go to `notes`."""
        record, template = item.record, self.template
        if self.kind == "text" and item.is_text:
            if not record.prompt.strip():
                raise Unusable("with no text")
            return [self._document(replace(record, columns={}), opens=True, closes=True)]
        key = self._key(record)
        if self.kind != "prompts":
            self._check_schema(item)
        if self.settings.system and self.settings.formatted and item.schema != "chats":
            raise Malformed("data.system cannot go into a text that is in its template already. Remove that key.")
        if all(is_blank(turn) for turn in record.conversation if turn["role"] != "system"):
            raise Unusable("with an empty prompt")
        if self.kind == "prompts":
            return [Example([Row(template.prompt(record, notes), record=record)], key)]
        if self.kind in ("replies", "text"):
            return [Example([row], key) for row in self._imitated_rows(item, notes)]
        replies = [self._non_empty(reply) for reply in item.replies]
        if self.kind == "whole pairs":
            return [Example(self._whole_pair(record, replies, notes), key, {"margin": _or_nan(item.margin)})]
        thinking = any(map(template.thinks, replies))
        labels = [True, False] if len(replies) == 2 else [item.label]
        rows = [
            self._one_row(record, reply, thinking, label, notes) for reply, label in zip(replies, labels, strict=True)
        ]
        if rows[0].prompt != rows[-1].prompt:
            raise Malformed("the two sides do not reply to the same turns. Let each start with the assistant's turn.")
        _check_sides_differ(rows)
        if self.kind == "pairs":
            return [Example(rows, key)]
        return [Example([row], key, {"label": label}) for row, label in zip(rows, labels, strict=True)]

    def _imitated_rows(self, item: Item, notes: list[str]) -> list[Row]:
        """The rows that train every turn of the assistant, or for language modelling the whole chat as one text."""
        if item.is_labelled_bad:
            raise Unusable("labelled bad")
        record = item.record
        # A chat may end with the user's turn, and still have replies to learn.
        reply = self._non_empty(item.replies[0]) if item.replies[0] else []
        rows = self.template.rows(record, reply, every_turn=True, notes=notes)
        if not rows:
            raise Unusable("with no reply")
        if self.kind != "text":
            return rows
        if len(rows) > 1 and self.template.thinks(record.conversation):
            notes.append("whose earlier reasoning the template leaves out (algorithm=sft trains it)")
        return [Row(rows[-1].prompt + rows[-1].response, record=record)]

    def _check_schema(self, item: Item) -> None:
        """Refuses a row that lacks the replies or the label that this kind of algorithm needs."""
        if item.is_text:
            raise Malformed(
                "this is plain text, with no reply. Use algorithm=lm, or name the columns of the prompt and the "
                "reply with data.columns.prompt and data.columns.completion."
            )
        if self.kind in ("pairs", "whole pairs") and len(item.replies) < 2:
            role = "rejected" if item.is_pair else "chosen"
            raise item.missing(f"{role} replies", role)
        if not item.replies and self.kind == "text":
            raise Malformed("it has a prompt and no reply. Name the column to train on with data.columns.text.")
        if not item.replies:
            raise item.missing("replies", "completion")
        if self.kind == "labelled replies" and len(item.replies) < 2 and "label" not in item.names:
            raise item.missing("labels", "label")

    def _non_empty(self, reply: Reply) -> Reply:
        """Returns the reply, or drops its row if the assistant says nothing."""
        turns = [turn | {"content": self.template.unended(turn["content"])} for turn in reply]
        if all(is_blank(turn) for turn in turns if turn["role"] == "assistant"):
            raise Unusable("with an empty reply")
        return reply

    def _one_row(self, record: Record, reply: Reply, thinking: bool, is_good: bool, notes: list[str]) -> Row:
        """A reply as a single row, as each side of a pair must be."""
        rows = self.template.rows(record, reply, thinking=thinking, imitated=is_good, notes=notes)
        if not rows:
            raise Unusable("with no reply")
        if len(rows) > 1:
            raise Malformed("a side has several replies, which this model and template cannot score as one. Keep one.")
        return rows[0]

    def _whole_pair(self, record: Record, replies: list[Reply], notes: list[str]) -> list[Row]:
        """A pair for a reward model. Each side is tokenised whole, and their common start serves as the prompt."""
        sides = [self.template.whole(record, reply, notes) for reply in replies]
        if sides[0] == sides[1]:
            raise Unusable("with identical sides")
        shared = min(shared_start(sides), min(map(len, sides)) - 1)
        if self.limits.prompt < shared:  # words that open both replies must not count against the prompt's limit
            shared = min(shared, len(self.template.prompt(record)))
        return [Row(side[:shared], side[shared:], stopped=True, record=record) for side in sides]

    def _document(self, record: Record, opens: bool, closes: bool) -> Example:
        """Plain text as one row, for `as_blocks` to cut. `opens` and `closes` say whether it gets BOS and EOS."""
        key, template, encoder = self._key(record), self.template, self.template.encoder
        text = record.prompt.removesuffix(template.tokenizer.eos_token) if closes else record.prompt
        ids = encoder.encode(encoder.quoted(text, self.settings.formatted), continues=not opens)
        if opens:
            ids = encoder.opened(ids)
        if closes:
            ids = [*ids, template.tokenizer.eos_token_id]
        return Example([Row(ids, record=record)], key)

    def _fitted(self, examples: list[Example]) -> tuple[list[Example], list[str]]:
        """Drops or cuts a row that is too long, as `data.too_long` says. Returns its examples and any warning."""
        if any(not row.prompt for example in examples for row in example.rows):
            raise Unusable("with an empty prompt")
        reason = self.limits.exceeded([row for example in examples for row in example.rows])
        if not reason:
            return examples, []
        if self.settings.too_long == "drop":
            raise Unusable(reason)
        examples = [
            replace(example, rows=self.limits.cut(example.rows, self.template, self.image_token))
            for example in examples
        ]
        if self.kind != "replies":  # there, two rows are two turns of a chat and not a pair
            _check_sides_differ([row for example in examples for row in example.rows], " once cut")
        return examples, [f"{reason} by cutting them"]


def _check_sides_differ(rows: list[Row], when: str = "") -> None:
    if len(rows) == 2 and (rows[0].prompt, rows[0].response) == (rows[1].prompt, rows[1].response):
        raise Unusable(f"with identical sides{when}")


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value
