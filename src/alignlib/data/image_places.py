"""Where a row's images stand among its turns."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from alignlib.core.batch import Image, Message, Record
from alignlib.data.files import Malformed
from alignlib.data.image_files import ImageFiles
from alignlib.data.messages import IMAGES, without

TAG = "<image>"  # marks an image's place in a text, in LLaVA's format and others after it
MOST_IMAGES = 256  # in a row


def with_images(record: Record, listed: Sequence[Any], files: ImageFiles, is_formatted: bool) -> Record:
    """The record with its images, and with their offsets in its messages. `listed` is from its column of images.

    Those take the places of the content parts that have no image of their own, or else of each `<image>` in the
    text. A row with neither has them at the start of the user's first turn.
    """
    if is_formatted and not record.messages:  # its text has the model's own placeholders
        return replace(record, images=_found(listed, record.origin, files))
    turns, prompt = record.conversation, record.prompt
    if not any(IMAGES in turn for turn in turns):
        if any(map(_has_tags, turns)):
            turns = [_with_tags_as_places(turn) if _has_tags(turn) else turn for turn in turns]
            prompt = prompt.replace(TAG, "")
        else:
            turns = _with_opening_places(turns, len(listed))
    images = _found(_sources(turns, listed), record.origin, files)
    messages = [turn | {IMAGES: [offset for offset, _ in turn[IMAGES]]} if IMAGES in turn else turn for turn in turns]
    return replace(record, prompt=prompt, messages=messages, images=images)


def _sources(turns: list[Message], listed: Sequence[Any]) -> list[Any]:
    """The source of each place's image: its content part's own, or else the next of `listed`."""
    sources = [source for turn in turns for _, source in turn.get(IMAGES, ())]
    if (places := sources.count(None)) != len(listed):
        raise Malformed(f"the row lists {len(listed)} images, and its turns have places for {places}. Fix the row.")
    remaining = iter(listed)
    return [next(remaining) if source is None else source for source in sources]


def _found(sources: Sequence[Any], origin: str, files: ImageFiles) -> tuple[Image, ...]:
    if len(sources) > MOST_IMAGES:
        raise Malformed(f"a row may have {MOST_IMAGES} images, and this one has {len(sources):,}. Split it.")
    return tuple(files.find(source, origin) for source in sources)


def _has_tags(turn: Message) -> bool:
    return turn["role"] in ("user", "tool") and TAG in turn["content"]


def _with_tags_as_places(turn: Message) -> Message:
    texts = turn["content"].split(TAG)
    offsets = list(itertools.accumulate(map(len, texts[:-1])))
    return _with_places(turn | {"content": "".join(texts)}, offsets)


def _with_opening_places(turns: list[Message], count: int) -> list[Message]:
    first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), None)
    return [_with_places(turn, [0] * count) if at == first else turn for at, turn in enumerate(turns)]


def _with_places(turn: Message, offsets: list[int]) -> Message:
    """A turn with a place for one of the column's images at each offset."""
    # Alpaca's template would write these two keys instead of the content, and so lose the images.
    return without(turn, "instruction", "input") | {IMAGES: [[offset, None] for offset in offsets]}
