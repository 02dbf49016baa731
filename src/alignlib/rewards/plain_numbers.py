"""Reading an answer that is a plain number, with the signs and units that people write around one."""

import re
from fractions import Fraction

# The numbers of digits are bounded, so that `Fraction` can convert any match.
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<digits>(?:\d{1,3}(?:[, ]\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?|\.\d{1,300})"
    r"(?:[eE](?P<power>[-+]?\d{1,2}))?(?: ?/ ?(?P<over>-?[1-9]\d{0,99}))?"
)
_FRACTION = re.compile(r"\\[dt]?frac *(?:\{ *(-?[\d.]+) *\}|(\d)) *(?:\{ *(-?\d+) *\}|(\d))")
_WRAPPED = re.compile(r"\\(?:text\w*|mbox|mathrm|mathbf|boldsymbol|bm)\s*\{([^{}]*)\}")
_SPACE = re.compile(r"\\[,;: ]|\\q?quad|\\displaystyle|[~\s]")
_DECORATION = re.compile(r"\\!\s*|\\?[$€£¥₹]|\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\degree|°|\*\*")
_UNIT = re.compile(r"[^\W\d_][^\W\d_.'/-]*(?:[.'/-]+[^\W\d_]*)*(?:\^\{?[23]\}?|[²³])?")

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Words that change a number or hedge it, and so are no unit.
_NOT_UNITS = re.compile(
    r"pi|π|sqrt|root|squared|cubed|factorial|plus|minus|over|or|not|maybe|perhaps|possibly|than|least|most|and"
    r"|hal(f|ves)|(third|fourth|fifth|sixth|eighth|tenth)s",
    re.IGNORECASE,
)
# What makes the left side of `=` an inequality, a list, or an equation such as 5x - y = 0.
_NOT_A_NAME = re.compile(r"[<>!]\Z|,\s|\bor\b|\d[A-Za-z]\b|\b[A-Za-z]\s*(?:\^|[-+]\s*\d)")
_LETTER_UNITS = "mgshlLCFKNJVW"  # one letter after a number is otherwise a variable
LONGEST = 1000  # characters


def plain_number(answer: str) -> Fraction | None:
    """The value of an answer such as `$1,200.50`, `x = -\\frac12` or `18 \\text{ eggs}`. It is None for any other."""
    if len(answer) > LONGEST:
        return None
    name, _, text = _without_markup(answer).rpartition("=")
    if _NOT_A_NAME.search(name):
        return None
    text = re.sub(r"\A(?:[^\W\d_]+ +)*?(?:is|are|about) +|\A[^\W\d_]+: *", "", text.strip())
    if enclosed := re.fullmatch(r"\(([^(),]*)\)|\{([^{}]*)\}", text):
        text = (enclosed[1] or enclosed[2] or "").strip()
    whole = re.match(r"(-?)(\d{1,99}) +(?=\d{1,2}/[1-9])", text)  # of a mixed number
    number = _NUMBER.match(text, whole.end() if whole else 0)
    if not number or (scale := _scale_of(text[number.end() :])) is None:
        return None
    size = Fraction(f"{re.sub('[, ]', '', number['digits'])}e{number['power'] or 0}") / int(number["over"] or 1)
    size = (size + int(whole[2]) if whole else size) * scale
    return -size if (whole[1] if whole else number["sign"]) == "-" else size


def is_unit(text: str) -> bool:
    """Whether a text only names what an amount counts, such as `square cm`."""
    return _scale_of(f" {text.strip()}") == 1


def _without_markup(answer: str) -> str:
    text = answer.replace("{,}", ",").replace("\u2212", "-").replace("\\approx", "=").replace("≈", "=")
    for _ in range(2):
        text = _WRAPPED.sub(lambda wrapped: f" {wrapped[1]}", text)
    text = _FRACTION.sub(lambda part: f" {part[1] or part[2]}/{part[3] or part[4]}", _DECORATION.sub("", text))
    text = " ".join(_SPACE.sub(" ", text).split())
    return re.sub(r"(\A|= ?)([-+]) ", r"\1\2", text)


def _scale_of(after: str) -> int | None:
    """What the text after a number multiplies it by, or None if that text is more than a unit."""
    scale, words = 1, re.sub(r"\A ?\\?%|[.,]\Z", "", after).split()
    for at, word in enumerate(words):
        is_letter = len(word) == 1 and at == 0
        if _NOT_UNITS.fullmatch(word) or not _UNIT.fullmatch(word):
            return None
        if is_letter and not (word in _LETTER_UNITS and after.startswith(" ")):
            return None
        if at == 0 and not after.startswith(" ") and not re.fullmatch(r"[kcm][mgl]|st|nd|rd|th|[ap]m|\w{3,}", word):
            return None  # such as 2xy or 3x^2
        if re.match(r"[^\W\d_m]\^", word):
            return None
        scale *= _SCALES.get(word.lower(), 1)
    return scale
