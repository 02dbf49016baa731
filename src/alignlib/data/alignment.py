"""Cutting two tokenisations of one text into chunks, at the byte offsets that they share."""

import itertools
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

_CHARACTER = rb"[\xc0-\xff][\x80-\xbf]*|[\x00-\xff]"
_WORD = rb" ?[0-9A-Za-z]+|" + _CHARACTER
MOST_COMPARED = 10**6  # pairs of characters in a stretch that differs; beyond that none of it is matched


class Chunk(NamedTuple):
    """Some tokens of the student and some of the teacher that spell the same bytes."""

    student: range
    teacher: range


def chunks_of(student: Sequence[bytes], teacher: Sequence[bytes]) -> list[Chunk]:
    """The shortest chunks, in order, from each side's tokens as bytes.

    A token is in none if the other side spells its bytes in another way, as where they are no valid text, or the
    teacher's tokenizer has normalised them. One with no bytes joins the chunk that follows it.
    """
    own, theirs = _boundaries(student), _boundaries(teacher)
    found = []
    for start, their_start, size in _alike(b"".join(student), b"".join(teacher)):
        shared = [
            (own[start + at], theirs[their_start + at])
            for at in range(size + 1)
            if start + at in own and their_start + at in theirs
        ]
        found += [Chunk(range(a, b), range(c, d)) for (a, c), (b, d) in itertools.pairwise(shared)]
    return found


def _offsets(pieces: Sequence[bytes]) -> list[int]:
    """The offset at which each piece starts, and that of the end."""
    return list(itertools.accumulate(map(len, pieces), initial=0))


def _boundaries(tokens: Sequence[bytes]) -> dict[int, int]:
    """For each offset at which a token starts or the text ends, the number of tokens before it."""
    return {offset: count for count, offset in reversed(list(enumerate(_offsets(tokens))))}


def _alike(own: bytes, theirs: bytes) -> list[tuple[int, int, int]]:
    """The stretches in which two texts agree, each as its start in both and its size."""
    if own == theirs:
        return [(0, 0, len(own))]
    joined: list[tuple[int, int, int]] = []
    for start, their_start, size in _matches(own, theirs, _WORD, 0, 0):
        if joined and (joined[-1][0] + joined[-1][2], joined[-1][1] + joined[-1][2]) == (start, their_start):
            start, their_start, before = joined.pop()
            size += before
        joined.append((start, their_start, size))
    return joined


def _matches(own: bytes, theirs: bytes, unit: bytes, at: int, their_at: int) -> Iterator[tuple[int, int, int]]:
    """Yields stretches as `_alike` does. It compares by words, which is quick, and by characters where those differ."""
    own_units = re.findall(unit, own)
    their_units = re.findall(unit, theirs)
    own_offsets, their_offsets = _offsets(own_units), _offsets(their_units)
    matcher = SequenceMatcher(None, own_units, their_units, autojunk=len(their_units) ** 2 > 25 * MOST_COMPARED)
    for kind, first, last, their_first, their_last in matcher.get_opcodes():
        start = at + own_offsets[first]
        their_start = their_at + their_offsets[their_first]
        text = own[own_offsets[first] : own_offsets[last]]
        their_text = theirs[their_offsets[their_first] : their_offsets[their_last]]
        if kind == "equal":
            yield start, their_start, len(text)
        elif kind == "replace" and unit == _WORD and len(text) * len(their_text) <= MOST_COMPARED:
            yield from _matches(text, their_text, _CHARACTER, start, their_start)
