"""Finding the final answer in a solution's text. `reward=number` and `reward=math` share these rules.

Every pattern here takes time in proportion to the text, which a model wrote.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MOST_OFFERED = 20  # answers that are read back from the final one. A reply that offers so many hedges in any case.
NEARBY = 300  # the characters before an answer in which its wording is read

_COMMAND = r"\\[A-Za-z]+"
_TEXT = r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}"
_FUNCTIONS = r"(?:sqrt|sinh?|cosh?|tanh?|cot|sec|csc|log|exp|mod|inf|abs|gcd)\b"
_WORD = re.compile(rf"{_TEXT}|{_COMMAND}|{_FUNCTIONS}|(?<![\w\\])([^\W\d_]{{3,}}|i[stnf]|so|to|of|be|we|no|as)\b", re.I)
_MATH_SPAN = re.compile(
    r"(?<!\\)\$\$((?:\\.|[^$\\]){1,500})\$\$"
    r"|(?<![\\\d])\$((?:\\.|[^$\\\n]){1,500})\$(?!\d)"
    r"|\\\(((?:\\[^()]|[^\\]){1,500})\\\)"
    r"|\\\[((?:\\[^][]|[^\\]){1,500})\\]"
)
_DELIMITERS = re.compile(r"(?<!\\)\$|(?<!\\)\\[][()]|\*\*|`|</?answer>|\\q?quad|\\text\w*|\\mbox", re.I)
_OPERATOR = re.compile(r"[-+*/^×÷·−]|\\(?:times|cdot|div|pm)|plus|minus")  # noqa: RUF001

_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z])")
_HASHES = r"####(?=[^\w#]{0,20}(?:\\[a-z]|\d[\d,]*(?![\d,]|[.)] +\w)))"  # not a Markdown heading
_STATED = r"(?:\banswer is\b|(?:\bfinal |^[*# ]{0,8})answer(?:\*\*)?:)[*:]{0,5}"
_MARKER = re.compile(rf"(?P<box>{_BOX.pattern})|(?P<hashes>{_HASHES})|(?P<tag><answer>)|{_STATED}", re.I | re.M)
_SENTENCE_END = re.compile(r"\n|(?<!\\)[.!?](?=\s|$)|</answer>|(?=####)")

_DOUBT = r"maybe|perhaps|possibly|alternatively|might|(?:could|may) (?:also )?be"
_OR = rf"[\s,;.(]*(?:or|{_DOUBT})\b(?:[\s,]+(?:or|{_DOUBT}|else|even|also|it|it's|is|be)\b){{0,5}}[\s,]*"
_FILLER = re.compile(r"\b(?:and|or|the|final|answers?|is|are|also|option)\b|\n\s*\w[.)]|\W", re.I)
_LABEL = re.compile(r"(\w)\s*=[\s{}]*\Z")


class _Marked(NamedTuple):
    """An answer that a text marks as one, and where it stands with its marker."""

    start: int
    end: int
    value: str
    is_stated: bool = False  # by words such as "the answer is", where others have a box or a tag


def offered_answers(text: str) -> list[str]:
    """A text's final answer, after any others that it offers beside it. It is empty if the text has none.

    The final answer is the last one that is marked, and otherwise the last formula or number.
    """
    marked = list(_marked_answers(text))[-MOST_OFFERED:] or _unmarked_answer(text)
    if not (marked and marked[-1].value.strip()):
        return []
    first = len(marked) - 1
    while first and _is_alternative(text, marked[first - 1], marked[first]):
        first -= 1
    before, after = text[: marked[first].start][-NEARBY:], text[marked[-1].end :][:NEARBY]
    values = [*_offered_before(before), *(each.value for each in marked[first:]), *_offered_after(after)]
    return list(dict.fromkeys(map(_bare, values)))


def is_formula(text: str) -> bool:
    """Whether a text has no words of prose, outside `\\text{}`."""
    return not any(word[1] and word[1].lower() != "and" for word in _WORD.finditer(text))


def _bare(value: str) -> str:
    """An answer without the signs that set it off from the text around it."""
    value = re.sub(r"(?<!\\)\$|(?<!\\)\\[][()]|`", "", value).strip(" \t\r\n*:").rstrip(" .*")
    inner, end = _argument(value, 0)
    return inner.strip() if value.startswith("{") and end == len(value) and inner else value


def _marked_answers(text: str) -> Iterator[_Marked]:
    at = 0
    while marker := _MARKER.search(text, at):
        at = marker.end()
        if marker["box"]:
            value, at = _argument(text, at)
            while inner := _BOX.match(value.strip()):
                value = value.strip()[inner.end() :].strip().removeprefix("{").removesuffix("}")
            yield _Marked(marker.start(), at, value)
            continue
        rest = text[at : at + NEARBY]
        if marker["tag"]:
            said, closed, _ = rest.partition("</answer>")
            is_whole = closed and not _MARKER.search(said)
            found = [_Marked(0, len(said), ", ".join(offered_answers(said)))] if is_whole else []
        else:
            start = len(rest) - len(rest.lstrip())
            said = rest[:start] + _SENTENCE_END.split(rest[start:], maxsplit=1)[0]
            found = [] if _BOX.search(said) else _opening_formula(said)
        for each in found:
            yield _Marked(marker.start(), at + each.end, each.value, not (marker["tag"] or marker["hashes"]))
            at += each.end


def _argument(text: str, at: int) -> tuple[str, int]:
    """The argument of a LaTeX command that ends at `at`, and where it ends. One that is never closed is empty."""
    if unbraced := re.compile(r"\s+([^\s{$]+)").match(text, at):
        return unbraced[1], unbraced.end()
    if not (opening := re.compile(r"\s*\{").match(text, at)):
        return "", at
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, at):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[opening.end() : brace.start()], brace.end()
    return "", len(text)


def _opening_formula(sentence: str) -> list[_Marked]:
    """The formula that a sentence starts with, if it starts with one, with any unit that ends the sentence."""
    word = next((word for word in _WORD.finditer(sentence) if word[1] and word[1].lower() != "and"), None)
    if word and (re.search(r"\d", sentence[word.start() :]) or len(sentence[word.start() :].split()) > 1):
        sentence = re.sub(r"(?:[\s,;(]|\band\b|\bor\b)+\Z", "", sentence[: word.start()])
    if not re.search(r"\d|\\[A-Za-z]|\$.+\$|\A\W*[A-Z]\W*\Z", sentence):
        return []
    return [_Marked(0, len(sentence), sentence)]


def _unmarked_answer(text: str) -> list[_Marked]:
    """The whole of a text that is one formula or one word, and otherwise its last formula or number."""
    whole = text.strip()
    if len(whole) <= NEARBY and ("\n" not in whole or "\\begin" in whole) and (is_formula(whole) or whole.isalpha()):
        return [_Marked(0, len(text), whole)]
    digit = next((at for at in range(len(text) - 1, -1, -1) if text[at].isdigit()), -1)
    spans = list(_MATH_SPAN.finditer(text))
    if spans and spans[-1].end() > digit:
        return [_Marked(*spans[-1].span(), spans[-1][0])]
    return [_around(text, digit)] if digit >= 0 else []


def _around(text: str, digit: int) -> _Marked:
    """The formula around a digit of prose: its word, and those that operators or brackets join to it."""
    start = max(text.rfind("\n", 0, digit) + 1, digit - NEARBY)
    words = list(re.compile(r"\S+").finditer(text, start, digit + NEARBY))
    first = last = next(at for at, word in enumerate(words) if word.end() > digit)

    def are_joined(left: str, right: str) -> bool:
        return bool(_OPERATOR.fullmatch(left) or _OPERATOR.fullmatch(right) or right.startswith(("\\", "π", "√")))

    def is_unclosed() -> bool:
        formula = text[words[first].start() : words[last].end()]
        return sum(map(formula.count, ")]}")) > sum(map(formula.count, "([{"))

    while (
        first
        and is_formula(words[first - 1][0])
        and (are_joined(words[first - 1][0], words[first][0]) or is_unclosed())
    ):
        first -= 1
    while words[last + 1 :] and is_formula(words[last + 1][0]) and are_joined(words[last][0], words[last + 1][0]):
        last += 1
    if _OPERATOR.fullmatch(words[first][0]):  # a dash or a bullet
        first += 1
    start, end = words[first].start(), words[last].end()
    value = text[start:end].rstrip(".,;:!?\"'")
    if is_unclosed():
        value = value.rstrip(")]}")
    return _Marked(start, start + len(value), value)


def _is_alternative(text: str, earlier: _Marked, later: _Marked) -> bool:
    """Whether two marked answers are offered side by side. Otherwise the earlier is a step, or has been corrected."""
    between = _DELIMITERS.sub(" ", text[earlier.end : later.start][-NEARBY:])
    label = _LABEL.search(between)
    earlier_label = _LABEL.search(_DELIMITERS.sub(" ", text[: earlier.start][-NEARBY:]))
    if label and earlier_label and label[1] == earlier_label[1]:  # x = 1 and x = 2
        between = between[: label.start()]
    has_maths = bool(re.search(r"[\d=]", re.sub(r"\n\s*\w[.)]", "", between)))
    last_sentence = re.split(r"[.!?]\s+(?=\S)", between)[-1]
    is_listed = not (has_maths or _FILLER.sub("", between))
    is_restated = earlier.is_stated and not later.is_stated  # "The answer is 2 hours. \boxed{120}"
    return bool(
        (is_listed and not is_restated)
        or re.match(r"[\s,;.({]*or\b", between, re.I)
        or re.search(rf"\b(?:{_DOUBT})\b", last_sentence, re.I)
        or (not has_maths and re.search(r"\b(?:or|otherwise)\b", between, re.I))
    )


def _offered_before(text: str) -> list[str]:
    """The 3 of "The answer is 3 or" before a final answer. That of "2x = 3, or" is a step."""
    found = re.search(
        rf"(?:\A|\b(?:is|it's|be|either|{_DOUBT})\b|:)\s*(?:\S+,\s+)*(\S*\d\S*?){_OR}\Z",
        _DELIMITERS.sub("", text),
        re.I,
    )
    return [found[1]] if found and "=" not in found[1] else []


def _offered_after(text: str) -> list[str]:
    """The 3 of "or maybe 3." after a final answer. That of "or 3 hours" may be the same amount in another unit."""
    found = re.match(rf"{_OR}(\S*\d\S*?)\s*(?:[.,;?!)]+(?:\s|\Z)|\n|\Z|or\b|if\b)", _DELIMITERS.sub("", text), re.I)
    return [found[1]] if found else []
