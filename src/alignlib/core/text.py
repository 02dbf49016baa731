"""Text metrics, which rewards and evaluation share."""

import functools
import string
from collections.abc import Sequence
from typing import Any


@functools.cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], use_stemmer=True)


def rouge_l(response: str, references: Sequence[str]) -> float:
    """The ROUGE-L F-measure with stemming, from 0 to 100, against the best of the references."""
    return 100 * max(_scorer().score(reference, response)["rougeL"].fmeasure for reference in references)


def rouge_can_read(text: str) -> bool:
    """Whether most of a text's letters and digits are ASCII. `rouge_score` ignores all others."""
    letters = [character for character in text if character.isalnum()]
    return sum(map(str.isascii, letters)) > len(letters) / 2


def exact_match(response: str, references: Sequence[str]) -> float:
    """100 if the response equals any reference, ignoring case, punctuation and spacing, and otherwise 0."""
    return 100.0 if _normalised(response) in map(_normalised, references) else 0.0


def _normalised(text: str) -> list[str]:
    return text.lower().translate(str.maketrans("", "", string.punctuation)).split()


def distinct(responses: Sequence[str], n: int) -> float:
    """Distinct-n: the share of all word n-grams in the responses that are different, from 0 to 1."""
    grams = [tuple(words[at : at + n]) for words in map(str.split, responses) for at in range(len(words) - n + 1)]
    return len(set(grams)) / max(len(grams), 1)
