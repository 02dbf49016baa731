"""Token tables of the first release. Each is used as long as today's code would surely make the same tokens.

That release made wrong tokens of some chats and files. A table with anything of those kinds in it is made again.
"""

import json
from collections.abc import Iterator
from typing import Any

from alignlib.core.batch import Record
from alignlib.data.chat.probes import ANSWER, ANSWERED, ASKED, QUESTION
from alignlib.data.chat.renderer import Chat
from alignlib.data.example_builder import ExampleBuilder
from alignlib.data.files import Malformed, Passage, suffix_of
from alignlib.data.message_reader import holds_messages
from alignlib.data.messages import template_kwargs_of
from alignlib.data.schemas import Item
from alignlib.data.sources import Reader
from alignlib.data.stats import DataStats
from alignlib.data.template import TRANSCRIPTS, Template

BUILDER_VERSION = 3
_PLAIN_KEYS = {"role", "content", "instruction", "input"}
_ONCE_READ_AS_EMPTY = ("0", "0.0", "false")


def has_same_settings(reader: Reader, builder: ExampleBuilder) -> bool:
    """Whether the settings and the template treat a plain chat as they did in the release. This check is quick."""
    if builder.kind == "text" and any(suffix_of(file) in (".csv", ".tsv") for file in reader.files):
        return False  # blocks of text do not keep the rows that they were read from, so nothing can be compared
    if builder.settings.system or builder.template.kwargs or builder.columns.images is not None:
        return False
    return _writes_as_released(builder.template)


def has_same_rows(reader: Reader, builder: ExampleBuilder, stored: Iterator[Record], stats: DataStats) -> bool:
    """Whether all rows are plain, and are read as they were. `stored` has each example's record, in order.

    This check reads the whole source, but tokenises nothing.
    """
    if "as malformed" in stats.dropped:
        return False
    template = builder.template
    marks = [mark for markers in template.adapter.known_markers for mark in (markers.opener, markers.closer)]
    marks += set(template.stops.all) - {template.end, template.tokenizer.eos_token}
    record, count = None if builder.kind == "text" else next(stored, None), 0
    for origin, row in reader.rows():
        count += 1
        if isinstance(row, Passage):
            continue
        try:
            item = Item(origin, row, builder.columns, builder.settings.reads_as_written)
            if not _is_plain(item, marks):
                return False
        except Malformed:
            return False
        while record and record.origin == origin:
            if _as_json(record) != _as_json(item.record):
                return False
            record = next(stored, None)
    return record is None and count == stats.read


def _writes_as_released(template: Template) -> bool:
    """Whether a reply is as the template renders it, and ends with the first special token after it in every turn."""
    render, exchange = template.traits.render, Chat([ASKED, ANSWERED])
    whole, found = render(exchange), "".join(template.exchanges.last(exchange))
    first = template.encoder.special.search(whole.rpartition(ANSWER)[2])
    if template.end != (first[0] if first else template.tokenizer.eos_token):
        return False
    past = render.attempt(Chat([ASKED, ANSWERED, ASKED]), generating=True).rpartition(ANSWER)[2].partition(QUESTION)[0]
    return whole.startswith(found.removesuffix(template.end)) and (template.end in past or template.name in TRANSCRIPTS)


def _is_plain(item: Item, marks: list[str]) -> bool:
    """Whether a row is a chat of bare texts, with no tools, reasoning, marks, images or variables."""
    for turn in (*item.record.conversation, *(turn for reply in item.replies for turn in reply)):
        if turn.keys() - _PLAIN_KEYS or turn["role"] == "tool":
            return False
        if item.schema == "chats" and turn["content"] in _ONCE_READ_AS_EMPTY:
            return False
        if turn["role"] == "assistant" and any(mark in turn["content"] for mark in marks):
            return False
    if any(isinstance(value, str) and holds_messages(value, may_be_one=True) for value in item.row.values()):
        return False
    return not (item.record.tools or item.has_images or template_kwargs_of(item.row) or item.warnings(True))


def _as_json(record: Record) -> str:
    parts: list[Any] = [record.prompt, record.columns, record.messages]
    return json.dumps(parts, default=str)
