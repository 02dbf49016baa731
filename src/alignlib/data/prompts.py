"""The prompts of a run: which rows are kept, which are held out, and which a step takes."""

import hashlib
import itertools
import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from alignlib.core.batch import Batch, Record, Row
from alignlib.core.errors import UserError
from alignlib.core.streams import stream
from alignlib.data.settings import DEMO, DataSettings
from alignlib.data.sources import read_records
from alignlib.data.template import Template

logger = logging.getLogger(__name__)

TOKENISED_AT_ONCE = 1024


@dataclass
class Prompts:
    train: list[Row]
    held_out: list[Row]
    seed: int
    shuffle: bool
    _order: tuple[int, list[int]] = field(default=(-1, []), init=False)

    def steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self.train) / batch_size)

    def batch(self, step: int, batch_size: int) -> Batch:
        """The rows of a step, counted from 1. An epoch's last step takes the rows that remain."""
        epoch, position = divmod(step - 1, self.steps_per_epoch(batch_size))
        if self._order[0] != epoch:
            order = list(range(len(self.train)))
            if self.shuffle:
                stream(self.seed, "order", epoch).shuffle(order)
            self._order = epoch, order
        chosen = self._order[1][position * batch_size : (position + 1) * batch_size]
        return Batch([self.train[index] for index in chosen], key=(self.seed, "train", step))

    def held_out_batch(self) -> Batch:
        """Its key has no step in it, so evaluations differ by the model and not by luck."""
        return Batch(self.held_out, key=(self.seed, "eval"))


def fingerprint(rows: list[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps([row.prompt, row.record.columns], sort_keys=True, default=str).encode())
    return digest.hexdigest()


def load_prompts(settings: DataSettings, template: Template, longest: float, seed: int) -> Prompts:
    """Reads and tokenises the prompts. Those of more than `longest` tokens are dropped and counted."""
    records = itertools.islice(read_records(settings, settings.path, settings.split, "data.path"), settings.limit)
    train = _usable_rows(records, template, longest, "data.path")
    held_out: list[Row] = []
    if settings.eval_fraction:
        train, held_out = _hold_out(train, settings.eval_fraction, seed)
    elif settings.eval_path or settings.eval_split or settings.path == DEMO:
        path = settings.eval_path or settings.path
        split = settings.eval_split or ("eval" if path == DEMO else None)
        held_out = _usable_rows(
            read_records(settings, path, split, "data.eval_path"), template, longest, "data.eval_path"
        )
    logger.info(f"Data: {len(train):,} prompts to train on, {len(held_out):,} held out")
    return Prompts(train, held_out, seed, settings.shuffle)


def _usable_rows(records: Iterator[Record], template: Template, longest: float, key: str) -> list[Row]:
    rows: list[Row] = []
    dropped: Counter[str] = Counter()
    first: dict[str, str] = {}
    too_long = f"longer than {longest} tokens (see data.max_prompt_length and data.max_length)"
    while chunk := list(itertools.islice(records, TOKENISED_AT_ONCE)):
        for record, ids in zip(chunk, template.prompts([record.prompt for record in chunk]), strict=True):
            if reason := "empty" if not (ids and record.prompt.strip()) else too_long if len(ids) > longest else None:
                dropped[reason] += 1
                first.setdefault(reason, record.origin)
            else:
                rows.append(Row(ids, record=record))
    account = "; ".join(f"{count:,} {reason}, the first at {first[reason]}" for reason, count in dropped.items())
    if not rows:
        raise UserError(f"{key} has no usable prompt: {account or 'it has no rows'}.")
    if dropped:
        logger.warning(
            f"Dropped {dropped.total():,} of the {len(rows) + dropped.total():,} prompts of {key}: {account}."
        )
    return rows


def _hold_out(rows: list[Row], fraction: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Splits by distinct prompt, so that a repeated one never stands on both sides."""
    distinct = list(dict.fromkeys(row.record.prompt for row in rows))
    count = max(1, round(fraction * len(distinct)))
    if count >= len(distinct):
        raise UserError(f"data.eval_fraction={fraction} leaves none of {len(distinct)} prompts to train on. Lower it.")
    held = {distinct[index] for index in stream(seed, "hold-out").permutation(len(distinct))[:count]}
    return [row for row in rows if row.record.prompt not in held], [row for row in rows if row.record.prompt in held]
