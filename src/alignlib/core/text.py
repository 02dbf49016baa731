"""Measures of texts."""

import functools
import string
from collections.abc import Sequence
from typing import Any


@functools.cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], use_stemmer=True)


def rouge_l(response: str, references: Sequence[str]) -> float:
    return 100 * max(_scorer().score(reference, response)["rougeL"].fmeasure for reference in references)


def rouge_can_read(text: str) -> bool:
    """It sees only a to z and digits."""
    letters = [character for character in text if character.isalnum()]
    return sum(map(str.isascii, letters)) > len(letters) / 2


def exact_match(response: str, references: Sequence[str]) -> float:
    return 100.0 * (_normalised(response) in map(_normalised, references))


def _normalised(text: str) -> list[str]:
    return text.lower().translate(str.maketrans("", "", string.punctuation)).split()


def distinct(responses: Sequence[str], n: int) -> float:
    grams = [tuple(words[at : at + n]) for words in map(str.split, responses) for at in range(len(words) - n + 1)]
    return len(set(grams)) / max(len(grams), 1)
