"""Text metrics, which rewards and evaluation share."""

import functools
import re
import string
from collections.abc import Sequence
from typing import Any

_GROUPED_DIGITS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3}){1,99}(?!,?\d)")
_MARK = f"[{re.escape(string.punctuation)}]"
_OPERAND = r"(?:(?<=\d)|(?<=\b[a-z])|(?<=\d[a-z]))"  # ends here: a digit or a lone letter
_STARTS_OPERAND = r"[\d(]|[a-z]\b"
# ASCII punctuation. That of a number or a formula is `kept`, since it changes the answer.
_PUNCTUATION = re.compile(
    rf"""(?P<kept>
        (?<=\d){_MARK}{{1,3}}(?=\d) | (?<![\w.])\.(?=\d) | (?<=\de)-(?=\d)  # inside a number
        | (?<!\w)-(?=[\w$(.\\])  # a sign
        | {_OPERAND}[-*/<>](?={_STARTS_OPERAND}) | \+(?!\d) | (?<=[\w)])\+ | [=^] | [<>](?==?-?\d)  # operators
        | [(\[](?=-?[\d.]{{1,30}},) | (?<=,\d)[)\]] | (?<=,\d\d)[)\]]  # the ends of an interval
    ) | {_MARK}""",
    re.VERBOSE,
)
_SPACED_OPERATOR = re.compile(rf"{_OPERAND} ?([-+*/<>=,]) ?(?={_STARTS_OPERAND})")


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
    plain = _SPACED_OPERATOR.sub(_unspaced, " ".join(plain.split()))
    return _PUNCTUATION.sub(lambda mark: mark["kept"] or "", plain).split() or text.split()


def _unspaced(operator: re.Match[str]) -> str:
    """An operator without its spaces. A comma loses them only between the digits of a tuple, such as (3, 4)."""
    in_tuple = re.search(r"[(\[][-\d., ]*\Z", operator.string[max(0, operator.start() - 60) : operator.start()])
    return operator[1] if operator[1] != "," or in_tuple else operator[0]


def distinct(responses: Sequence[str], n: int) -> float:
    """Distinct-n: the share of all word n-grams in the responses that are different, from 0 to 1."""
    grams = [tuple(words[at : at + n]) for words in map(str.split, responses) for at in range(len(words) - n + 1)]
    return len(set(grams)) / max(len(grams), 1)
