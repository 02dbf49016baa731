"""Telling formulas from the words around them, in text that is part prose and part LaTeX."""

import re
from collections.abc import Iterator
from typing import NamedTuple

TEXT_COMMAND = re.compile(r"\\(?:text[a-z]{0,6}|mbox|mathrm|mathbf|boldsymbol|bm)\s?\{([^{}]*)\}")
DOUBT = r"maybe|perhaps|possibly|alternatively|might|(?:could|may) (?:also )?be"
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# Words that change an amount or hedge it, and so are no unit.
_QUALIFIER = re.compile(
    rf"\b(?:or|not|between|(?:less|more|greater|fewer) than(?= *[\d$\\])|at least|{DOUBT}|plus|minus|root|squared|cubed"
    rf"|factorial|hal(?:f|ves)|(?:third|four|fif|six|eigh|ten)(?:th)?s|(?:{'|'.join(SCALES)})(?:th)?s?)\b|[或百千万亿]",
    re.IGNORECASE,
)
_FUNCTION = r"(?:sqrt|pi|sinh?|cosh?|tanh?|cot|sec(?=\()|csc|log|ln|exp|mod|inf|abs|gcd|abc|xyz)(?![A-Za-z])"
_SHORT_UNIT = r"(?:[kcm]m|kg|m[lL]|lbs?|ft|oz|mph|hrs?|min|sec|[ap]m|st|nd|rd|th)(?![A-Za-z])"
_LETTER_UNIT = r"(?:[mgshL]|mg|in|°?[CF])(?![A-Za-z])"  # in a formula these may be variables
_NON_LATIN = r"[\u3000-\u30ff\u4e00-\u9fff\uac00-\ud7af\uff00-\uffef]"
_WORD = re.compile(
    rf"\\(?:begin|end|color|operatorname)\{{[^{{}}]*\}}|\\[A-Za-z]+|{_FUNCTION}"
    rf"|({_NON_LATIN}|(?<![\w\\])(?:[^\W\d_]{{3,}}|i[stnf]|so|to|of|be|we|no|as|or|at)\b)",
    re.IGNORECASE,
)
# What may follow an amount and name what it counts.
_UNIT = re.compile(
    rf"(?:{TEXT_COMMAND.pattern}|\\Omega|{_NON_LATIN}|(?<=[\d ]){_SHORT_UNIT}|(?<=[\d] ){_LETTER_UNIT}"
    rf"|(?<=[ (/])(?!{_FUNCTION})(?:[^\W\d_]{{3,}}|of|[io]n|an?(?= [a-z]{{3}})|(?<=[a-z]/)[hs]))"
    r"(?:\^\{?[23]\}?|[²³])?"
)
_BETWEEN_UNITS = re.compile(r"(?:\\[,;: ]|[\s~/().'-])*")

# Calculator notes, tags and Markdown, none of which is part of a formula.
_NOISE = re.compile(r"<<[^<>]{0,200}>>|</?[A-Za-z_]{2,30}>|[-=]>|\*\*|(?<!\w)_|_(?![\w{])|^ {0,8}[-*] ", re.MULTILINE)
_TIMES = re.compile(r"(?<=[\d%)]) [xX] (?=\$?\.?\d)")
_SPAN = (
    r"(?<!\\)\$\$(?:\\.|[^$\\]){1,500}\$\$|(?<![\\\w])\$(?:\\.|[^$\\\n]){1,500}\$(?!\d)"
    r"|\\\((?:\\[^()]|[^\\]){1,500}\\\)|\\\[(?:\\[^][]|[^\\]){1,500}\\]"
)
_SIGNS = r"-+*/^=<>≤≥≠≈·÷±\u00d7\u2212\u2013"
_PIECE = re.compile(
    rf"(?P<span>{_SPAN})|(?:{TEXT_COMMAND.pattern}|\\[A-Za-z]+|\\[^\s()\[\]]|(?<![A-Za-z]){_FUNCTION}|[0-9]"
    rf"|(?<![A-Za-z])[.,:](?=[0-9])|(?<=[0-9])(?!{_SHORT_UNIT}|{_LETTER_UNIT})[A-Za-z]{{1,3}}(?![A-Za-z])"
    rf"|(?<![A-Za-z0-9'°])(?<![a-z0-9]/(?=[hs]))[A-Za-z](?![A-Za-z'])|(?<=[0-9]/)[a-gi-rt-z](?![A-Za-z])"
    rf"|[{_SIGNS}√π∞%°()\[\]{{}}_|$])+"
)
_ENDS_IN_SIGN = re.compile(rf"(?:[{_SIGNS}]|\\(?:times|cdot|div|pm|[lg]eq?|neq?|approx))\Z")
_STARTS_WITH_SIGN = re.compile(rf"[{_SIGNS}\\π√]")


class Formula(NamedTuple):
    """A formula or a number, and where it stands in a text."""

    start: int
    end: int
    value: str


def has_words(text: str) -> bool:
    """Whether a text has prose, other than the "and" and "or" of a list."""
    words = _WORD.finditer(TEXT_COMMAND.sub(r" \1 ", text))
    return any(word[1] and word[1].lower() not in ("and", "or", "或") for word in words)


def is_qualified(text: str) -> bool:
    """Whether a text has a word such as "not" or "or", by which a number in it does not stand for itself."""
    return bool(_QUALIFIER.search(text))


def without_unit(answer: str) -> str:
    """An answer without the words that end it and only say what it counts, such as `\\text{ cm}^2` or `eggs`."""
    start = end = None
    for unit in _UNIT.finditer(answer):
        is_time_of_day = re.search(r"(?i)\b[ap]\.?m\b", unit[0]) and ":" in answer
        if is_time_of_day or is_qualified(unit[0]) or re.search(r"(?<![\^{])\d|\A[ei]\Z", unit[1] or ""):
            start = end = None
            continue
        if end is None or not _BETWEEN_UNITS.fullmatch(answer, end, unit.start()):
            start = unit.start()
        end = unit.end()
    if end is None or not _BETWEEN_UNITS.fullmatch(answer, end):
        return answer
    amount = answer[:start].rstrip(" ~(/").removesuffix("\\").removesuffix("\\,").removesuffix("\\;").rstrip()
    return amount if re.search(r"[\w}%°)]\Z", amount) and re.search(r"\d|\\pi|π", amount) else answer


def formulas_in(text: str) -> Iterator[Formula]:
    """The formulas, numbers and single letters of a text, in order."""
    text = _TIMES.sub(" * ", _NOISE.sub(lambda noise: " " * len(noise[0]), text))
    start = end = depth = 0
    goes_on = False
    for piece in _PIECE.finditer(text):
        gap = text[end : piece.start()]
        is_joined = (depth > 0 and gap.strip(" ") in ("", ",")) or (
            not gap.strip(" ") and (goes_on or _STARTS_WITH_SIGN.match(piece[0]))
        )
        if not (end and is_joined) or (piece["span"] and not goes_on):
            yield from _trimmed(text, start, end)
            start, depth = piece.start(), 0
        end, goes_on = piece.end(), bool(_ENDS_IN_SIGN.search(piece[0][-8:]))
        depth += _opened(piece[0])
    yield from _trimmed(text, start, end)


def _opened(text: str) -> int:
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))


def _trimmed(text: str, start: int, end: int) -> Iterator[Formula]:
    """A formula without the brackets and dashes that belong to the prose around it, unless nothing is left."""
    value = text[start:end].rstrip(" -/([{\u2013")
    if _opened(value) < 0:
        value = value.rstrip(")]}")
    end = start + len(value)
    if _opened(value) > 0:
        value = value.lstrip("([{")
    if re.search(r"\w", value):
        yield Formula(start, end, value)
