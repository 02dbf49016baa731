"""Having a teacher, with any tokens and template, grade each token that the student sampled."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy
import torch

from alignlib.core.batch import Batch, Record, Row
from alignlib.core.errors import UserError
from alignlib.data.alignment import Chunk, chunks_of
from alignlib.data.files import Malformed
from alignlib.data.messages import as_text
from alignlib.data.template import Template
from alignlib.data.token_bytes import token_bytes
from alignlib.distributed.arrays import gather_rows, own_rows, split_rows
from alignlib.distributed.ranks import Ranks
from alignlib.engines.role import Role
from alignlib.losses.sampled_kl import shared_out
from alignlib.training.teachers import Teacher, Teachers, stop_ids_of


class Reading(NamedTuple):
    """A row as a teacher reads it, and which of its targets grade which of the student's."""

    row: Row
    chunks: list[Chunk]  # the student's side counts the targets of the whole sampled row


@dataclass
class Grader:
    """Implements `TrainerContext.with_teacher`. Each rank aligns its own share of the rows, and asks any server."""

    teachers: Teachers
    student: Template
    ranks: Ranks
    role: Role | None = field(default=None, repr=False)  # the teacher, unless it is served

    def __call__(self, rollout: Batch) -> Batch:
        """Adds `teacher_log_probs`, `chunk_sizes` and `token_bytes`, each [targets]."""
        readings: dict[int, list[Reading]] = {}
        own = own_rows(self.ranks, len(rollout))
        self.ranks.on_each(lambda: readings.update({index: self._readings(rollout.rows[index]) for index in own}))
        with self.ranks.clock.phase("scoring"):
            scores = self._local(readings, rollout) if self.role else self._served(readings, rollout)
        sampled = split_rows(rollout["old_log_probs"].numpy(), rollout.lengths)
        columns: dict[str, dict[int, numpy.ndarray]] = defaultdict(dict)
        for index, parts in readings.items():
            shares, sizes = sampled[index].copy(), numpy.zeros(len(sampled[index]))
            for reading, log_probs in zip(parts, scores[index], strict=True):
                for mine, theirs in reading.chunks:
                    total = float(log_probs[theirs.start : theirs.stop].sum())
                    shares[mine.start : mine.stop] = shared_out(sampled[index][mine.start : mine.stop].tolist(), total)
                    sizes[mine.start : mine.stop] = max(len(mine), len(theirs))
            spelled = map(self._spelled, rollout.rows[index].targets)
            columns["teacher_log_probs"][index] = shares
            columns["chunk_sizes"][index] = sizes
            columns["token_bytes"][index] = numpy.array(list(map(len, spelled)))
        names = ("teacher_log_probs", "chunk_sizes", "token_bytes")
        gathered = {name: gather_rows(self.ranks, columns[name], rollout.lengths, numpy.float32) for name in names}
        return rollout.with_tokens(**{name: torch.from_numpy(values) for name, values in gathered.items()})

    def _local(self, readings: dict[int, list[Reading]], rollout: Batch) -> dict[int, list[numpy.ndarray]]:
        assert self.role
        plain = {index: [each.row.to_dict(as_array=True) for each in parts] for index, parts in readings.items()}
        rows = [list(map(Row.from_dict, parts)) for parts in self.ranks.merge(plain)]
        batch = Batch([row for parts in rows for row in parts], temperature=rollout.temperature)
        log_probs = iter(split_rows(self.role.log_probs(batch).numpy(), batch.lengths) if batch else ())
        return {index: [next(log_probs) for _ in parts] for index, parts in enumerate(rows)}

    def _served(self, readings: dict[int, list[Reading]], rollout: Batch) -> dict[int, list[numpy.ndarray]]:
        asked: dict[Teacher, list[tuple[int, Row]]] = defaultdict(list)
        for index, parts in readings.items():
            asked[self.teachers.of(rollout.rows[index].record)] += [(index, each.row) for each in parts]
        scores: dict[int, list[numpy.ndarray]] = defaultdict(list)

        def ask() -> None:
            for teacher, rows in asked.items():
                assert teacher.server
                answers = teacher.server.log_probs([row.prompt + row.response for _, row in rows])
                for (index, row), answer in zip(rows, answers, strict=True):
                    scores[index].append(numpy.array(answer)[len(row.prompt) - 1 :][list(row.trained)])

        self.ranks.on_each(ask)
        return scores

    def _readings(self, row: Row) -> list[Reading]:
        teacher = self.teachers.of(row.record)
        try:
            found = self._as_it_is(teacher, row) if teacher.template is self.student else self._retold(teacher, row)
        except Malformed as error:
            raise UserError(f"{row.record.origin}, for the teacher: {error}") from error
        room = teacher.source.context
        if teacher.server:
            room -= 1  # it must write one token
        return [fitted for each in found if (fitted := _within(each, room)).chunks]

    def _as_it_is(self, teacher: Teacher, row: Row) -> list[Reading]:
        """For a teacher with the student's tokens and template, each token is a chunk."""
        known, size = len(self._bytes), teacher.source.config.get_text_config().vocab_size
        found, first = [], 0
        for part in row.sequences:
            chunks = [
                Chunk(range(first + at, first + at + 1), range(at, at + 1))
                for at, token in enumerate(part.targets)
                if token < known
            ]
            readable = [token if token < size else 0 for token in part.response]
            found.append(Reading(replace(part, response=readable), chunks))
            first += part.target_count
        return found

    def _retold(self, teacher: Teacher, row: Row) -> list[Reading]:
        """Each reply in the teacher's own tokens, after its own rendering of the turns before it."""
        records, targets, found = _before_each_reply(row), row.targets, []
        edges = list(itertools.accumulate(row.episode.turn_lengths if row.episode else [len(targets)], initial=0))
        for record, (start, end) in zip(records, itertools.pairwise(edges), strict=False):
            is_stop = self._is_stop(targets[end - 1]) and (end < len(targets) or (row.stopped and not row.keeps_end))
            ids, chunks = self._reply(teacher, record, targets[start : end - 1 if is_stop else end])
            if is_stop:
                stop = teacher.template.encoder.encode(teacher.template.end, continues=True)
                chunks.append(Chunk(range(end - start - 1, end - start), range(len(ids), len(ids) + len(stop))))
                ids += stop
            moved = [Chunk(range(start + mine.start, start + mine.stop), theirs) for mine, theirs in chunks]
            seen = record if teacher.source.takes_images else replace(record, images=())
            found.append(Reading(Row(teacher.template.prompt(record), ids, record=seen), moved))
        return found

    def _reply(self, teacher: Teacher, record: Record, tokens: list[int]) -> tuple[list[int], list[Chunk]]:
        """The teacher's ids for the text of some tokens, and the chunks. Each template's opening space is its own."""
        template, is_begun = teacher.template, record.conversation[-1].get("prefix")
        places = [at for at, token in enumerate(tokens) if token < len(self._bytes)]
        mine = [self._bytes[tokens[at]] for at in places]
        own_lead, lead = self.student.lead, template.lead
        if is_begun or own_lead == lead:
            own_lead = lead = ""
        mine[:1] = [each.removeprefix(own_lead.encode()) for each in mine[:1]]
        text = b"".join(mine).decode(errors="replace")
        ids = []
        if text:
            ids = template.encoder.encode(template.encoder.quoted(lead + text), continues=not template.encoder_decoder)
        theirs = [teacher.token_bytes[token] for token in ids]
        theirs[:1] = [each.removeprefix(lead.encode()) for each in theirs[:1]]
        chunks = [Chunk(range(places[own[0]], places[own[-1]] + 1), other) for own, other in chunks_of(mine, theirs)]
        # An id that the tokenizer lacks has no text, and a chunk that it stands in was sampled with it.
        return ids, [each for each in chunks if all(tokens[at] < len(self._bytes) for at in each.student)]

    @cached_property
    def _bytes(self) -> list[bytes]:
        return token_bytes(self.student.tokenizer)

    def _spelled(self, token: int) -> bytes:
        return self._bytes[token] if token < len(self._bytes) and not self._is_stop(token) else b""

    def _is_stop(self, token: int) -> bool:
        return token in self._stops

    @cached_property
    def _stops(self) -> set[int]:
        return stop_ids_of(self.student)


def _before_each_reply(row: Row) -> list[Record]:
    if not (episode := row.episode):
        return [row.record]
    messages = episode.messages
    replies = [at for at in range(episode.first_reply, len(messages)) if messages[at]["role"] == "assistant"]
    return [
        replace(row.record, prompt=as_text(messages[:at]), messages=messages[:at], tools=episode.tools)
        for at in replies
    ]


def _within(reading: Reading, room: float) -> Reading:
    """A reading without what lies past the teacher's context, which is then not graded."""
    row = reading.row
    if len(row) <= room:
        return reading
    end = max(int(room) - len(row.prompt), 0)
    ignored = [(start, min(stop, end)) for start, stop in row.ignored if start < end]
    row = replace(row, response=row.response[:end], ignored=ignored)
    return Reading(row, [each for each in reading.chunks if each.teacher.stop <= row.target_count])
