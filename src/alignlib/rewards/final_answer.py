"""Finding the final answer in a solution's text. `reward=number` and `reward=math` share these rules.

A model wrote the text, so each pattern either takes linear time or is given only a short part of it.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from alignlib.rewards.prose import DOUBT, TEXT_COMMAND, Formula, formulas_in, has_words, is_qualified, without_unit

MOST_OFFERED = 20  # answers that are read back from the final one. A reply that offers so many hedges in any case.
NEARBY = 300  # the characters around an answer in which its wording is read
LONGEST = 1000  # characters of an answer that is tidied. A longer one goes to the checker as it is.

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])")
_MARKER = re.compile(
    rf"(?P<box>{_BOX.pattern})|(?P<tag><answer>)"
    r"|(?P<hashes>####(?=[^\w#]{0,20}(?:\\[a-z]|\d[\d,]*(?![\d,\ufe0f]|[.):] +\S))))"  # and not a Markdown heading
    r"|(?P<final>\bfinal )?(?:\banswer is\b|(?:(?<=final )|^[*# ]{0,8})answer(?:\*\*)?:)[*:]{0,5}",
    re.IGNORECASE | re.MULTILINE,
)
_TAGGED = re.compile(r"<<|</")
_SENTENCE_END = re.compile(r"\n|(?<!\\)[.!?](?=\s|$)|。|</answer>|####|(?i:answer(?: is|:))")
_REASON = re.compile(
    rf"\b(?:because|since|as|which|where|i\.e|or|{DOUBT})\b|(?<= )\((?![A-Z]\))(?=[^()]*\)\W*\Z)", re.IGNORECASE
)
_CHOICE = re.compile(r"(?:option |choice )?(?:\(([A-J])\)|([A-J])(?:[.):](?= )|\Z))(?:\\[ ,;]|\\quad|[ ~:])*")
_DELIMITERS = re.compile(r"(?<!\\)\$|(?<!\\)\\[][()]|\*\*|`|</?answer>|\\q?quad|\\text[a-z]*|\\mbox", re.IGNORECASE)

_NUMBERING = r"\n\s*\w[.)]|(?:answer|option) \d:"
_FILLER = re.compile(rf"{_NUMBERING}|\b(?:and|or|then|the|final|answers?|is|are|also|option)\b|[或和\W]", re.IGNORECASE)
_LABEL = re.compile(r"([^\W\d_])(?:_\{?\w\}?)?\s*=[\s{}]*\Z")
_PADDING = r"(?:[\s,]+(?:else|even|also|it|it's|is|be|the|answer|or|" + DOUBT + r")\b){0,6}"
# The words between a value and another that is offered in its place: any unit, and then "or" or a word of doubt.
_OR = re.compile(
    rf"\s*(?P<unit>(?!or\b|but\b|it\b)[a-z]+\b)?[\s,;.(]*(?:but )?(?:it )?"
    rf"(?P<link>(?:(?:or|{DOUBT})\b|或){_PADDING})[\s,]*(?P<label>\w\s*=\s*)?",
    re.IGNORECASE,
)


class _Marked(NamedTuple):
    """An answer that a text marks as one, and where it stands with its marker."""

    start: int
    end: int
    value: str
    is_stated: bool = False  # by words such as "the answer is", where others have a box or a tag


def offered_answers(text: str) -> list[str]:
    """A text's final answer, with any others that it offers beside it. It is empty if the text has none.

    The final answer is the last one that is marked, and otherwise the last formula or number.
    """
    marked = list(deque(_marked_answers(text), MOST_OFFERED)) or _unmarked_answer(text)
    if not (marked and marked[-1].value.strip()):
        return []
    first = len(marked) - 1
    while first and _are_side_by_side(text, marked[first - 1], marked[first]):
        first -= 1
    values = [_bare(each.value) for each in marked[first:]]
    asides = [*_offered_before(text, marked[first]), *_offered_after(text, marked[-1])]
    return list(dict.fromkeys(values + [each for each in map(_bare, asides) if not _restates(each, values[-1])]))


def correct_answers(text: str) -> list[str]:
    """`offered_answers` of a worked solution. A phrase such as "2 hours 30 minutes" is one answer, read whole."""
    is_phrase = len(text) <= NEARBY and not re.search(r"\n.|=|[.。]\s*\Z", text) and not _MARKER.search(text)
    return [_bare(text)] if is_phrase else offered_answers(text)


def choice_and_value(answer: str) -> tuple[str, str]:
    """The letter of an answer such as `(B) 12`, and the rest. Either may be empty."""
    text = TEXT_COMMAND.sub(r"\1", answer, count=1).strip()
    found = _CHOICE.match(text)
    return (found[1] or found[2], text[found.end() :]) if found else ("", answer)


def _marked_answers(text: str) -> Iterator[_Marked]:
    at, is_after_box = 0, False
    while marker := _MARKER.search(text, at):
        at, rest = marker.end(), text[marker.end() : marker.end() + NEARBY]
        if marker["box"]:
            value, at = _argument(text, at)
            if value is None or value.strip():  # an empty box only speaks of boxes
                is_after_box = True
                yield _Marked(marker.start(), at, value or "")
        elif marker["tag"]:
            said, closed, _ = rest.partition("</answer>")
            if closed and not _MARKER.search(said):
                at += len(said)
                yield _Marked(marker.start(), at, ", ".join(offered_answers(said)))
        # After a box, "the answer is" more often belongs to a remark.
        elif (marker["hashes"] or marker["final"] or not is_after_box) and (found := _stated(rest)):
            at += found.end
            yield _Marked(marker.start(), at, found.value, is_stated=not marker["hashes"])


def _argument(text: str, at: int) -> tuple[str | None, int]:
    """The argument of a LaTeX command that ends at `at`, and where it ends. It is None if it is never closed."""
    if unbraced := re.compile(r"\s+([^\s{$]+)").match(text, at):
        return unbraced[1], unbraced.end()
    if not (opening := re.compile(r"\s*\{").match(text, at)):
        return "", at
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, at):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[opening.end() : brace.start()], brace.end()
    return None, len(text)


def _stated(rest: str) -> Formula | None:
    """The answer that follows words such as "the answer is", unless working follows them instead."""
    start = len(rest) - len(rest.lstrip(" \n*"))
    sentence = _SENTENCE_END.split(rest[start:], maxsplit=1)[0]
    is_numbering = "\n" in rest[:start] and re.match(r"\d+[.)] +\S", rest[start:])
    if _BOX.search(sentence) or is_numbering:
        return None
    said = _REASON.split(sentence, maxsplit=1)[0].rstrip(" ,;")
    bare = _bare(said)
    if choice_and_value(bare)[0] or bare.lower() in ("yes", "no", "true", "false"):
        return Formula(0, start + len(said), said)
    if "=" in said and has_words(said):
        return None
    if is_qualified(said) or not has_words(bare):
        return Formula(0, start + len(said), said) if re.search(r"\d|\\[A-Za-z]|\$|\b[B-H]\b", said) else None
    return None


def _unmarked_answer(text: str) -> list[_Marked]:
    """The whole of a text that is one formula or one word, and otherwise its last formula or number."""
    whole = text.strip()
    if re.fullmatch(r"[A-Za-z]{1,30}\.?", whole):
        return [_Marked(0, len(text), whole)]
    if (
        len(whole) <= NEARBY
        and ("\n" not in whole or "\\begin" in whole)
        and not has_words(whole)
        and not _TAGGED.search(whole)
    ):
        return [_Marked(0, len(text), whole)]
    last = deque(filter(_is_amount, formulas_in(text)), 1) or deque(formulas_in(text[-NEARBY:]), 1)
    if not last or not re.search(r"\d|[$\\]", last[0].value):
        return []
    start, end, value = last[0]
    name, equals, result = value.rpartition("=")
    if equals and value[0] not in "$\\" and re.search(r"\d", name) and not re.search("[<>!A-Za-z]", name):
        value = result  # prose may hold a part of the sum, as in "21 in all - 16 = 5"
    before, after = text[:start][-NEARBY:], text[end:][:NEARBY]
    qualifier = re.search(r"\b(?:not|(?:less|more|greater|fewer) than|between \S+ and) \Z", before)
    scale = re.match(r" (?:hundred|thousand|[mb]illion)s?\b", after)
    return [_Marked(start, end, (qualifier[0] if qualifier else "") + value + (scale[0] if scale else ""))]


def _is_amount(formula: Formula) -> bool:
    """Whether a formula is more than a name, such as the $n$ of "18 values of $n$"."""
    return bool(re.search(r"\d|\\[a-z]|[π∞]|\w *[-+/^] *\w", formula.value))


def _bare(value: str) -> str:
    """An answer without what sets it off from the text, its unit, its derivation or the words around it."""
    if len(value) > LONGEST:
        return value
    value = re.sub(r"(?<!\\)\$|(?<!\\)\\[][()]|`|<<[^<>]*>>|\\color\{\w+\}|\*\*(?![\d(])|(?<![\w)])\*\*", "", value)
    value = re.split(r"\\(?:implies|Rightarrow|Longrightarrow)\b|⇒", value)[-1]
    value = re.sub(r"[\u2600-\u27bf\U0001f300-\U0001faff\ufe0f]", "", value).strip(' \t\r\n*:_"\u2014').rstrip(" .。")
    box = _BOX.match(value)
    inner, end = _argument(value, box.end() if box else 0)
    if (box or value.startswith("{")) and inner and end == len(value):
        return _bare(inner) if not inner.startswith("{{{") else inner
    amount = without_unit(value)
    if choice_and_value(amount)[0] or not has_words(amount) or is_qualified(value):
        return amount
    formulas = [each for each in formulas_in(TEXT_COMMAND.sub(r" \1 ", value)) if each.value not in ("a", "A", "I")]
    return formulas[0].value.replace("$", "").lstrip("\\") if _is_one_number(formulas) else amount


def _is_one_number(formulas: list[Formula]) -> bool:
    return len(formulas) == 1 and bool(re.fullmatch(r"-?\\?\$?[\d.,/]+%?\$?", formulas[0].value))


def _are_side_by_side(text: str, earlier: _Marked, later: _Marked) -> bool:
    """Whether two marked answers are offered together. Otherwise the earlier is a step, or has been corrected."""
    between = _DELIMITERS.sub(" ", text[earlier.end : later.start][-NEARBY:])
    label = _LABEL.search(between)
    if label and label[1] == _label_of(text, earlier.start):  # x = 1 and x = 2
        between = between[: label.start()]
    has_maths = bool(re.search(r"[\d=]", re.sub(_NUMBERING, "", between, flags=re.IGNORECASE)))
    is_listed = not (has_maths or _FILLER.sub("", between))
    is_restated = earlier.is_stated and not later.is_stated  # "The answer is 2 hours. \boxed{120}"
    return bool(
        (is_listed and not is_restated)
        or re.match(r"[\s,;.({]*or\b", between, re.IGNORECASE)
        or re.search(rf"\b(?:{DOUBT}){_PADDING}[\s,:]*\Z", between, re.IGNORECASE)
        or (not has_maths and re.search(r"\b(?:or|otherwise)\b", between, re.IGNORECASE))
    )


def _label_of(text: str, at: int) -> str | None:
    """The x of an "x =" that ends at `at`."""
    label = _LABEL.search(_DELIMITERS.sub(" ", text[max(0, at - 20) : at]))
    return label[1] if label else None


def _offered_before(text: str, answer: _Marked) -> list[str]:
    """The 3 of "It is 3 or" before an answer. That of "2x = 3, or" is a step."""
    before = " ".join(_DELIMITERS.sub("", text[: answer.start][-NEARBY:]).split()) + " "
    for other in reversed(list(deque(formulas_in(before), 2))):
        if link := _OR.fullmatch(before, other.end):
            name, equals, value = other.value.rpartition("=")
            is_step = equals and name.strip() != (link["label"] or answer.value).partition("=")[0].strip()
            if is_step or (link["unit"] and _changes_unit(other.value, link, text[answer.end :][:NEARBY])):
                return []
            return [value]
    return []


def _offered_after(text: str, answer: _Marked) -> list[str]:
    """The 3 of "or maybe 3" after an answer."""
    after = " ".join(_DELIMITERS.sub("", text[answer.end :][:NEARBY]).partition("\n\n")[0].split())
    link = _OR.match(after)
    other = next(formulas_in(after[link.end() :]), None) if link else None
    if not (link and other and other.start == 0) or other.value in ("a", "I"):
        return []
    return [] if _changes_unit(answer.value, link, after[link.end() + other.end :]) else [other.value]


def _changes_unit(first: str, link: re.Match[str], after_second: str) -> bool:
    """Whether two values that "or" links are one amount in two units, as in "2 hours or 120 minutes"."""
    unit = re.match(r"[\s$]*(?!or\b|if\b|depending\b|when\b)([a-z]{2,})", after_second)
    return link["link"].lower() == "or" and bool(unit and unit[1] != link["unit"] and unit[1] not in first)


def _restates(aside: str, answer: str) -> bool:
    """Whether a value beside an answer is its percentage or its rounded decimal, which is not checked."""
    is_percentage = "%" in aside and "%" not in answer
    return is_percentage or bool(re.fullmatch(r"-?\d*\.\d+", aside) and re.search(r"frac|sqrt|pi|/", answer))
