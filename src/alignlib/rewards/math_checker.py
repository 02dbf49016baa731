"""Comparing formulas with `math-verify`. This runs in a `HelperProcess`, which bounds its time and memory."""

import cmath
import functools
import logging
import re
from collections.abc import Sequence
from typing import Any

from alignlib.rewards.final_answer import choice_and_value
from alignlib.rewards.plain_numbers import plain_number
from alignlib.rewards.prose import TEXT_COMMAND, has_words

RELATIVE_TOLERANCE = 1e-4

_BASE = re.compile(r"\d_\{?(\d+)")
# Patterns of plain text, and of LaTeX that the library misreads, each with LaTeX that it reads.
_SPELLINGS = {
    "π": r"\\pi ",
    "√": r"\\sqrt",
    "∞": r"\\infty ",
    "[\u00d7·]": r"\\times ",
    "[\u2212\u2013]": "-",
    "或": " or ",
    r"\\varnothing": r"\\emptyset",
    r"\\mathrm\{([ei])\}": r"\1",
    r"\*\*": "^",
    r"(?<![\\A-Za-z])(sqrt|pi)(?![A-Za-z])": r"\\\1",
    r"\\sqrt ?(\d\d+)": r"\\sqrt{\1}",
    r"\\%": "%",
    r"(?<!\\)\\[,;: ]": " ",
    # These are lists, which it would read as a sum or as grouped digits.
    r"(?<=\d) *\\(?:q?quad|lor) *(?=\w)|(?<=\d), +(?=\d{3}\b[^)\]]*\Z)": "; ",
    r"\A(\d+) +(?=\d)": r"\1; ",
    r"(\^\{?\\circ\}?|°), *": r"\1; ",
    # It adds these, as if they were a mixed number.
    r"(?<![\w^_{])(\d+|\(\d+\)) *(?=\(|\\left\(|\\sqrt|\\binom)": r"\1 \\cdot ",
}


def warm_up() -> None:
    """Imports the library and fills its parser's caches, so that no reply is charged for that."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off
    _are_equal(r"\frac{1}{2} + \sqrt{x}", r"\left(0.5 + x^{1/2}\right)")


def can_read(answers: Sequence[str]) -> bool:
    """Whether a row's correct answer can be parsed. It has several parts if it was marked as several."""
    whole = ", ".join(answers)
    return bool(choice_and_value(whole)[0] or _as_text(whole)) or _parsed(whole) is not None


def is_right(offered: Sequence[str], correct: Sequence[str]) -> bool:
    """Whether each offered answer equals the correct one, or all of them together do, as two roots would."""
    whole = correct[-1] if all(_are_equal(correct[-1], each) for each in correct[:-1]) else ", ".join(correct)
    if all(_are_equal(whole, each) for each in reversed(offered)):
        return True
    return len(offered) > 1 and _are_equal(whole, ", ".join(offered))


def _are_equal(correct: str, offered: str) -> bool:
    from math_verify import verify

    (right_choice, correct), (choice, offered) = choice_and_value(correct), choice_and_value(offered)
    if right_choice and choice:
        return right_choice == choice and not re.search(r"\([A-J]\)|\bor\b", offered)
    if _as_text(correct) or _as_text(offered):
        return _spelling(correct) == _spelling(offered)
    if (number := plain_number(correct)) is not None and number == plain_number(offered) and "=" not in correct:
        return True
    gold, answer = _parsed(correct), _parsed(offered)
    bases = [_BASE.findall(each) for each in (correct, offered)]
    if gold is None or answer is None or (all(bases) and bases[0] != bases[1]):  # the library drops the base of 52_8
        return False
    return verify(gold, answer, timeout_seconds=None, allow_set_relation_comp=True) and _are_close(gold, answer)


def _are_close(gold: Any, answer: Any) -> bool:
    """False for two numbers that differ by much of their size. The library finds all tiny numbers equal."""
    import sympy

    try:
        values = [each.rhs if isinstance(each, sympy.Eq) else each for each in (gold, answer)]
        first, second = (complex(each.evalf()) for each in values)
    except Exception:  # it is a set or a matrix, has a variable, or is more than sympy can evaluate
        return True
    return cmath.isclose(first, second, rel_tol=RELATIVE_TOLERANCE, abs_tol=1e-100)


@functools.lru_cache(maxsize=1024)
def _parsed(answer: str) -> Any:
    """An answer as a sympy object, or None if it cannot be parsed. Words would be read as products of letters."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    if not answer or (has_words(answer.rpartition("=")[2]) and plain_number(answer) is None):
        return None
    # The library's own removal of units also takes the t of 4t, and the alternative of `2 \text{ or 3}`.
    settings = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
    found = parse(
        f"$${_as_latex(answer)}$$",
        [LatexExtractionConfig(boxed_match_priority=-1, normalization_config=settings)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _as_text(answer: str) -> bool:
    """Whether an answer is compared as text: a word, words in `\\text{}`, or a time, which would be read as a ratio."""
    if re.match(r"\d\d?:\d\d(?!\d)", answer):
        return True
    text = TEXT_COMMAND.sub(r"\1", answer).strip()
    if text != answer:
        return bool(re.fullmatch(r"[^\W\d_]{2,}(?: [^\W\d_]+)*", text))
    return text.isalpha() and has_words(text)


def _spelling(answer: str) -> str:
    return re.sub(r"[\s.]|\\[ ,]", "", TEXT_COMMAND.sub(r"\1", answer)).lower()


def _as_latex(answer: str) -> str:
    """An answer with LaTeX for what was written in plain text."""
    number = plain_number(answer)
    if number is not None and not re.search(r"=|\.[^%]*\Z", answer):  # a decimal may be rounded, so it stays one
        number /= 100 if "%" in answer else 1
        return rf"\frac{{{number.numerator}}}{{{number.denominator}}}" if number.denominator > 1 else str(number)
    for pattern, latex in _SPELLINGS.items():
        answer = re.sub(pattern, latex, answer)
    return answer
