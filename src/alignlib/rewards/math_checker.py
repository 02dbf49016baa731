"""Comparing formulas with `math-verify`. This runs in a `HelperProcess`, which bounds its time and memory."""

import cmath
import functools
import logging
import re
from collections.abc import Sequence
from typing import Any

from alignlib.rewards.plain_numbers import is_unit, plain_number

RELATIVE_TOLERANCE = 1e-4

_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{([^{}]*)\}")
_FINAL_TEXT = re.compile(rf"(?:{_TEXT.pattern}(?:\^\{{?[23]\}}?)?|(?<=[\d}})]) ([A-Za-z]{{3,}}|[ckm][mg]))\s*\Z")
_BASE = re.compile(r"\d_\{?(\d+)")
# Patterns of plain text, and of LaTeX that the library misreads, each with LaTeX that it reads.
_SPELLINGS = {
    "π": r"\\pi ",
    "√": r"\\sqrt",
    "∞": r"\\infty ",
    "[\u00d7·]": r"\\times ",
    "\u2212": "-",
    r"\*\*": "^",
    r"(?<![\\A-Za-z])(sqrt|pi)(?![A-Za-z])": r"\\\1",
    r"\\sqrt ?(\d\d+)": r"\\sqrt{\1}",
    r"\\%": "%",
    r"\\[,;:]": " ",
    # It adds these, as if they were a mixed number.
    r"(?<![\w^_{])(\d+|\(\d+\)) *(?=\(|\\left\(|\\sqrt|\\binom)": r"\1 \\cdot ",
}


def warm_up() -> None:
    """Imports the library and fills its parser's caches, so that no reply is charged for that."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off
    _are_equal(r"\frac{1}{2} + \sqrt{x}", r"\left(0.5 + x^{1/2}\right)")


def can_read(answers: Sequence[str]) -> bool:
    """Whether a row's correct answer can be parsed. It has several parts if it was marked as several."""
    return _parsed(", ".join(answers)) is not None


def is_right(offered: Sequence[str], correct: Sequence[str]) -> bool:
    """Whether each offered answer equals the correct one, or all of them together do, as two roots would."""
    whole = correct[-1] if all(_are_equal(correct[-1], each) for each in correct[:-1]) else ", ".join(correct)
    if all(_are_equal(whole, each) for each in reversed(offered)):
        return True
    return len(offered) > 1 and _are_equal(whole, ", ".join(offered))


def _are_equal(correct: str, offered: str) -> bool:
    from math_verify import verify

    if (number := plain_number(correct)) is not None and number == plain_number(offered) and "=" not in correct:
        return True
    gold, answer = _parsed(correct), _parsed(offered)
    if gold is None or answer is None:
        return False
    if isinstance(gold, str) or isinstance(answer, str):
        return _word(correct) == _word(offered)
    bases = [_BASE.findall(each) for each in (correct, offered)]
    if all(bases) and bases[0] != bases[1]:  # the library drops the base of 52_8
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
    """An answer as a sympy object, or as a text if it is a word or a choice. None if it cannot be parsed."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    if word := _word(answer):
        return word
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


def _word(answer: str) -> str:
    """The words of an answer such as `\\text{east}` or `(B)`, which as a formula would be a product of letters."""
    text = _TEXT.sub(r"\1", answer).strip()
    if choice := re.fullmatch(r"\(?([A-Z])\)?", text):
        return choice[1].lower()
    is_text = text != answer or (len(text) > 2 and re.search("[aeiou]", text, re.IGNORECASE))  # and not xy, or xyz
    if is_text and re.fullmatch(r"[^\W\d_]+(?: [^\W\d_]+)*", text):
        return text.lower()
    return ""


def _as_latex(answer: str) -> str:
    """An answer without its unit, and with LaTeX for what was written in plain text."""
    number = plain_number(answer)
    if number is not None and not re.search(r"=|\.[^%]*\Z", answer):  # a decimal may be rounded, so it stays one
        number /= 100 if "%" in answer else 1
        return rf"\frac{{{number.numerator}}}{{{number.denominator}}}" if number.denominator > 1 else str(number)
    while (final := _FINAL_TEXT.search(answer)) and final.start() and is_unit(final[1] or final[2] or ""):
        answer = re.sub(r"(?:\\[,;: ]|\s)+\Z", "", answer[: final.start()])
    for pattern, latex in _SPELLINGS.items():
        answer = re.sub(pattern, latex, answer)
    return answer
