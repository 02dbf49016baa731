"""What `alignlib inspect` prints about a run's data, as text or as JSON."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy

from alignlib.core.batch import Row
from alignlib.data.examples import Example
from alignlib.data.loading import Data
from alignlib.data.settings import Kind
from alignlib.data.streamed import StreamedRows
from alignlib.data.template import Template

BINS, BAR = 10, 40  # the histogram's number of bars, and the characters in its longest
OPEN, CLOSE = "[[", "]]"  # around trained tokens
WITHOUT_TARGETS = {"prompts": "Responses will be sampled.", "whole pairs": "The score is read at the last token."}


def preview(data: Data, template: Template, kind: Kind, count: int | None) -> Iterator[str]:
    """Yields the lines of a histogram of lengths, then `count` examples, or all, as the model will see them."""
    yield from histogram(data.train.lengths())
    has_targets = kind not in WITHOUT_TARGETS
    legend = f"Trained tokens are marked {OPEN}like this{CLOSE}." if has_targets else WITHOUT_TARGETS[kind]
    yield f"\nTemplate: {template.name}. {legend}"
    for split, example in _examples(data, count):
        for side, row in zip(_sides(example, kind), example.rows, strict=False):
            name = (f", {side}" if side else "") + (", held out" if split == "held_out" else "")
            trained = f", {len(row.trained)} trained" if has_targets else ""
            yield f"\n--- {row.record.origin}{name}: {len(row)} tokens{trained}"
            yield _text(row, template, marked=has_targets)


def as_objects(data: Data, template: Template, kind: Kind, count: int | None) -> Iterator[dict[str, Any]]:
    """Yields an object for each row of `count` examples, or of all. docs/workflow.md lists the fields."""
    for number, (split, example) in enumerate(_examples(data, count)):
        for side, row in zip(_sides(example, kind), example.rows, strict=False):
            ids, mask = row.prompt + row.response, [0] * len(row)
            if kind not in WITHOUT_TARGETS:
                for place in row.trained:
                    mask[len(row.prompt) + place] = 1
            yield {
                "origin": row.record.origin,
                "split": split,
                "example": number,
                "side": side,
                "ids": ids,
                "mask": mask,
                "prompt_length": len(row.prompt),
                "text": _text(row, template, marked=False),
            }


def _examples(data: Data, count: int | None) -> Iterator[tuple[str, Example]]:
    """The first `count` examples of training, or else all in their sources' order, each after its split."""
    if count is not None:
        training = iter(data.train.take(1, count) if count > 0 else [])
    elif isinstance(data.train, StreamedRows):
        training = itertools.chain.from_iterable(cursor.one_pass() for cursor in data.train.cursors)
    else:
        training = data.train.examples()
    yield from (("train", example) for example in training)
    if count is None:
        yield from (("held_out", example) for example in data.held_out)


def histogram(lengths: numpy.ndarray) -> Iterator[str]:
    """Yields the lines of a histogram of `lengths`, which has a token count for each example."""
    median, most, longest = numpy.percentile(lengths, [50, 95, 100], method="higher").astype(int)
    yield f"\nTokens per row: median {median:,}, 95% within {most:,}, longest {longest:,}"
    width = math.ceil(longest / BINS)
    counts = numpy.bincount((lengths.astype(int) - 1) // width)
    for number, rows in enumerate(counts):
        bar = "#" * math.ceil(rows * BAR / counts.max())
        yield f"{number * width + 1:>7,} to {(number + 1) * width:<7,}{rows:>10,}  {bar}".rstrip()


def _sides(example: Example, kind: Kind) -> list[str | None]:
    """The side of each row that is shown, if it has one. KTO's mismatched row is left out."""
    if kind == "labelled replies":
        return ["good" if example.values["label"] else "bad"]
    return ["chosen", "rejected"] if len(example.rows) == 2 else [None]


def _text(row: Row, template: Template, marked: bool) -> str:
    """A row decoded with its special tokens. With `marked`, brackets enclose its targets."""
    decode = template.encoder.spelled
    targets = {len(row.prompt) + place for place in row.trained} if marked else set()
    tokens, shown = row.prompt + row.response, []
    for trained, run in itertools.groupby(range(len(tokens)), targets.__contains__):
        places = list(run)
        # Decoded after a few earlier tokens, because SentencePiece drops the space that starts a text.
        context, ids = tokens[: places[0]][-4:], [tokens[place] for place in places]
        before, both = decode(context), decode(context + ids)
        text = both[len(before) :] if both.startswith(before) else decode(ids)
        shown.append(f"{OPEN}{text}{CLOSE}" if trained else text)
    return "".join(shown)
