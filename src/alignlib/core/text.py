"""Text metrics, which rewards and evaluation share."""

import functools
import re
import string
from collections.abc import Sequence
from typing import Any

_GROUPED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3}){1,99}(?!,?\d)")
_MARK = f"[{re.escape(string.punctuation)}]"
# ASCII punctuation. That of a number or a formula is `kept`, since it changes the answer.
_PUNCTUATION = re.compile(
    rf"""(?P<kept>
        (?<=\d){_MARK}{{1,3}}(?=\d) | (?<=\d[ ])[-*/:](?=[ ]?\d)  # between digits
        | (?<!\w)-(?=[$(]?\.?\d|\\|[a-z]\b) | (?<![\w.])\.(?=\d)  # a sign, and a leading decimal point
        | (?<=\b[a-z])[-*/](?=[a-z]\b) | \+(?!\d) | (?<=[\w)])\+ | [=^] | [<>](?==?[ ]?-?\d)  # operators
    ) | {_MARK}""",
    re.VERBOSE,
)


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
    """100 if the response equals any reference, ignoring case, spacing and prose punctuation, and otherwise 0."""
    return 100.0 if _normalised(response) in map(_normalised, references) else 0.0


def _normalised(text: str) -> list[str]:
    """A text's words. One that has only punctuation keeps it."""
    plain = _GROUPED_DIGITS.sub(lambda number: number[0].replace(",", ""), text.lower().replace("\u2212", "-"))
    return _PUNCTUATION.sub(lambda mark: mark["kept"] or "", " ".join(plain.split())).split() or text.split()


def distinct(responses: Sequence[str], n: int) -> float:
    """Distinct-n: the share of all word n-grams in the responses that are different, from 0 to 1."""
    grams = [tuple(words[at : at + n]) for words in map(str.split, responses) for at in range(len(words) - n + 1)]
    return len(set(grams)) / max(len(grams), 1)
