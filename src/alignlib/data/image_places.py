"""Where a row's images stand among its turns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from alignlib.core.batch import Message, Record
from alignlib.data.files import Malformed
from alignlib.data.images import ImageFiles
from alignlib.data.messages import IMAGES, as_text

WRITTEN = "<image>"  # by which LLaVA's format, and others after it, mark an image's place in a text
MOST_IMAGES = 256  # in a row


def with_images(record: Record, listed: Sequence[Any], files: ImageFiles, is_formatted: bool) -> Record:
    """The record with its images, and with their places in its messages. `listed` is from its column of images.

    Those take the places of the content parts that have no image of their own, or else of each `<image>` in the
    text. A row with neither has them at the start of the user's first turn.
    """
    turns, waiting = record.conversation, list(listed)
    if is_formatted and not record.messages:  # its text has the model's own placeholders
        return replace(record, images=_found(waiting, record, files))
    if not any(IMAGES in turn for turn in turns):
        turns = _with_written_places(turns) or _with_opening_places(turns, len(waiting))
    sources = [source for turn in turns for _, source in turn.get(IMAGES, ())]
    if (places := sources.count(None)) != len(waiting):
        raise Malformed(f"the row lists {len(waiting)} images, and its turns have places for {places}. Fix the row.")
    images = _found([waiting.pop(0) if source is None else source for source in sources], record, files)
    placed = [turn | {IMAGES: [at for at, _ in turn[IMAGES]]} if IMAGES in turn else turn for turn in turns]
    prompt = as_text(placed) if WRITTEN in record.prompt else record.prompt
    return replace(record, prompt=prompt, messages=placed, images=images)


def _found(sources: Sequence[Any], record: Record, files: ImageFiles) -> tuple[Any, ...]:
    if len(sources) > MOST_IMAGES:
        raise Malformed(f"a row may have {MOST_IMAGES} images, and this one has {len(sources):,}. Split it.")
    return tuple(files.find(source, record.origin) for source in sources)


def _with_written_places(turns: list[Message]) -> list[Message]:
    """The turns with each `<image>` of a user or a tool as a place, or none at all if they have no such mark."""
    marked = []
    for turn in turns:
        first, *rest = turn["content"].split(WRITTEN) if turn["role"] in ("user", "tool") else [turn["content"]]
        places = []
        for text in rest:
            places.append([len(first), None])
            first += text
        others = {key: value for key, value in turn.items() if key not in ("instruction", "input")}
        marked.append(others | {"content": first, IMAGES: places} if places else turn)
    return marked if any(IMAGES in turn for turn in marked) else []


def _with_opening_places(turns: list[Message], count: int) -> list[Message]:
    first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), None)
    return [turn | {IMAGES: [[0, None]] * count} if at == first else turn for at, turn in enumerate(turns)]
