"""Reading an answer that is a plain number, with the signs that people write around one."""

import re
from fractions import Fraction

from alignlib.rewards.prose import SCALES, TEXT_COMMAND

# The numbers of digits are bounded, so that `Fraction` can convert any match.
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?:(?P<whole>\d{1,99}) (?=\d{1,2}/[1-9]))?"
    r"(?P<digits>(?:\d{1,3}(?:[, ]\d{3}){1,99}|\d{1,300})(?:\.\d{1,300})?|\.\d{1,300})"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|\u00d7) ?10\^\{?)(?P<power>[-+]?\d{1,2})\}?)?"
    rf"(?: ?/ ?(?P<over>-?[1-9]\d{{0,99}}))?(?: ?\\?%| (?P<scale>{'|'.join(SCALES)})s?(?: [a-z]+)?)?"
)
_FRACTION = re.compile(r"\\[dt]?frac ?(?:\{ ?(-?[\d.]+) ?\}|(\d)) ?(?:\{ ?(-?\d+) ?\}|(\d))")
_SPACE = re.compile(r"\\[,;: ]|\\displaystyle|[~\s]")
_DECORATION = re.compile(r"\\! ?|\\?[$€£¥₹]|(?:\^ ?\{?\\circ\}?|\\degree|°)(?: ?[CF]\b)?(?!\}?,)")
_LIST_OR_RELATION = re.compile(r"[;<>!≤≥≠]|,(?!\d)|\\(?:q?quad|lor|[lg]eq?|neq?)\b|\b(?:or|and)\b|或")


def plain_number(answer: str) -> Fraction | None:
    """The value of an answer such as `$1,200.50` or `x = -\\frac12`, which has no unit. It is None for any other."""
    exact, _, rounded = re.sub(r"\\approx", "≈", _without_markup(answer)).partition("≈")
    *names, last = exact.split("=")
    if any(map(_LIST_OR_RELATION.search, names)):
        return None
    value = _value(last)
    if value is None:
        return _value(rounded)
    return value if all(_value(name) in (None, value) for name in names) else None


def is_equation(answer: str) -> bool:
    """Whether an answer relates variables, as `x - y = 0` does, where `x = 5` and `2 + 3 = 5` only name a value."""
    name = re.sub(r"\\[A-Za-z]+|_\{?\w+\}?|\(\w+\)", "", TEXT_COMMAND.sub("", answer.rpartition("=")[0]))
    return bool(re.search("[A-Za-z]", name) and re.search(r"[-+^/]|\d[A-Za-z]", name))


def _without_markup(answer: str) -> str:
    text = re.sub("[\u2212\u2013]", "-", answer.replace("{,}", ","))
    text = " ".join(_SPACE.sub(" ", TEXT_COMMAND.sub(r" \1", text)).split())
    text = _FRACTION.sub(lambda part: f" {part[1] or part[2]}/{part[3] or part[4]}", _DECORATION.sub("", text))
    return " ".join(text.split())


def _value(text: str) -> Fraction | None:
    text = text.strip()
    if text[:1] + text[-1:] in ("()", "[]", "{}") and "," not in text:
        text = text[1:-1].strip(" '\"")
    if not (number := _NUMBER.fullmatch(text)):
        return None
    size = Fraction(f"{re.sub('[, ]', '', number['digits'])}e{number['power'] or 0}") / int(number["over"] or 1)
    size = (size + int(number["whole"] or 0)) * SCALES.get(number["scale"], 1)
    return -size if number["sign"] == "-" else size
