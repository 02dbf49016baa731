"""Lines of text that show a run's data."""

import itertools
from collections.abc import Iterator

import numpy

from alignlib.core.batch import Row
from alignlib.data.examples import Example
from alignlib.data.loading import Data
from alignlib.data.settings import Kind
from alignlib.data.template import Template

BINS, BAR = 10, 40
OPEN, CLOSE = "[[", "]]"


def preview(data: Data, template: Template, kind: Kind, count: int) -> Iterator[str]:
    yield from histogram(data.train.lengths())
    marks = {"prompts": "Responses will be sampled.", "whole pairs": "The score is read at the last token."}
    yield f"\nTemplate: {template.name}. {marks.get(kind, f'Trained tokens stand {OPEN}like this{CLOSE}.')}"
    for example in data.train.take(1, count) if count > 0 else ():
        for name, row in zip(_names(example, kind), example.rows, strict=False):
            trained = f", {len(row.trained)} trained" * (kind not in marks)
            yield f"\n--- {row.record.origin}{name}: {len(row)} tokens{trained}"
            yield _text(row, template, marked=kind not in marks)


def histogram(lengths: numpy.ndarray) -> Iterator[str]:
    median, most, longest = numpy.percentile(lengths, [50, 95, 100], method="higher").astype(int)
    yield f"\nTokens per row: median {median:,}, 95% within {most:,}, longest {longest:,}"
    width = -(-longest // BINS)
    counts = numpy.bincount((lengths.astype(int) - 1) // width)
    for number, rows in enumerate(counts):
        bar = "#" * -(-rows * BAR // counts.max())
        yield f"{number * width + 1:>7,} to {(number + 1) * width:<7,}{rows:>10,}  {bar}".rstrip()


def _names(example: Example, kind: Kind) -> list[str]:
    if kind == "labelled replies":
        return [", good" if example.values["label"] else ", bad"]
    return [", chosen", ", rejected"] if len(example.rows) == 2 else [""]


def _text(row: Row, template: Template, marked: bool) -> str:
    def decode(ids: list[int]) -> str:
        return template.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    targets = {len(row.prompt) + place for place in row.trained} if marked else set()
    tokens, shown = row.prompt + row.response, []
    for trained, run in itertools.groupby(range(len(tokens)), targets.__contains__):
        places = list(run)
        # After the tokens before it, or SentencePiece would hide a space at its start.
        context, ids = tokens[: places[0]][-4:], [tokens[place] for place in places]
        before, both = decode(context), decode(context + ids)
        text = both[len(before) :] if both.startswith(before) else decode(ids)
        shown.append(f"{OPEN}{text}{CLOSE}" if trained else text)
    return "".join(shown)
