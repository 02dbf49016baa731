"""Examples, their conversion to a batch, and those that are made from several rows of data."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from alignlib.core.batch import Batch, Record, Row
from alignlib.core.hashing import hash_of
from alignlib.core.lazy import torch
from alignlib.core.streams import Key
from alignlib.data.limits import Limits
from alignlib.data.template import Template


@dataclass(frozen=True)
class Example:
    """The unit that `train.batch_size` counts: one row, or two that share a prompt. `ExampleBuilder` makes it.

    Two rows are a chosen and a rejected one, or for KTO a row and its mismatched row.
    """

    rows: Sequence[Row]
    key: int  # a hash of the prompt's text, the same under every tokenizer and algorithm
    values: dict[str, float] = field(default_factory=dict)  # KTO's `label`, or a reward model's `margin`

    @property
    def tokens(self) -> int:
        """The number of tokens, counting the shared prompt once."""
        return len(self.rows[0].prompt) + sum(len(row.response) for row in self.rows)


def as_batch(examples: Sequence[Example], key: Key = ()) -> Batch:
    """The examples' rows as a batch. Each example is a group, and its `values` become per-row tensors `[rows]`."""
    values = {
        name: torch.tensor([example.values[name] for example in examples for _ in example.rows])
        for name in examples[0].values
    }
    return Batch([row for each in examples for row in each.rows], key, per_row=values, group=len(examples[0].rows))


def as_blocks(documents: list[Example], size: int, template: Template) -> list[Example]:
    """Joins documents end to end, and cuts them into blocks of `size` tokens.

    A block's first token is its prompt, as there is nothing to predict it from.
    """
    rows = [document.rows[0] for document in documents]
    tokens = [token for row in rows for token in row.prompt]
    origins = [row.record.origin for row in rows for _ in row.prompt]
    blocks = [(tokens[start : start + size], origins[start]) for start in range(0, len(tokens) - 1, size)]
    return [Example([_continuing(ids, Record("", origin=at), template)], hash_of(ids)) for ids, at in blocks]


def _continuing(ids: list[int], record: Record, template: Template) -> Row:
    if template.encoder_decoder:  # the encoder reads the first half, and the decoder predicts the second
        return Row(ids[: len(ids) // 2] + template.encoder.closing, ids[len(ids) // 2 :], record=record)
    return Row(ids[:1], ids[1:], record=record)


def with_mismatches(examples: list[Example], limits: Limits) -> list[Example]:
    """Adds KTO's mismatched row to each example: its own prompt, with a response to the next different prompt.

    The pairing is fixed, not drawn for each batch, so that the reference's log-probabilities of it can be stored.
    """
    runs = [list(run) for _, run in itertools.groupby(examples, lambda example: example.key)]
    paired = []
    for run, following in zip(runs, runs[1:] + runs[:1], strict=True):
        for number, example in enumerate(run):
            own, other = example.rows[0], following[number % len(following)].rows[0]
            mismatched = limits.cut_response(replace(other, prompt=own.prompt, record=own.record))
            paired.append(replace(example, rows=[own, mismatched]))
    return paired
