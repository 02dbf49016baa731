"""Whether a metric is best when highest or when lowest, judged by the words of its name.

The best checkpoint, the comparison of runs and a sweep's search all decide by this, unless the user sets `best_is`.
"""

import re
from typing import Literal

Direction = Literal["highest", "lowest"]

_LOWEST = (
    "loss, losses, logloss, perplexity, ppl, nll, cross entropy, kl, divergence, bias, gap, error, errors, "
    "rejected reward, bad reward, empty rate, repeat rate, tied groups, unscored, skipped, overflows, staleness, "
    "timed out, seconds, memory"
)
_HIGHEST = "reward, score, accuracy, margin, rouge, exact match, distinct, stop rate, pass at, majority, acc"
# These words make the name of another quantity: `reward_std` is not a reward, and `loss_scale` is not a loss.
_NEITHER = "std, sem, coef, scale, weight, unreadable"

_TERMS: dict[str, Direction | None] = {
    **dict.fromkeys(_LOWEST.split(", "), "lowest"),
    **dict.fromkeys(_HIGHEST.split(", "), "highest"),
    **dict.fromkeys(_NEITHER.split(", "), None),
}
# What follows one of these and a slash is a label, such as that of a part of a mix, whose words mean nothing here.
_LABELLED = ("reward", "unscored", "timed_out", "seconds")


def best_is(metric: str) -> Direction:
    """The direction in which a metric improves. It is "highest" where the name does not say."""
    return known_direction(metric) or "highest"


def known_direction(metric: str) -> Direction | None:
    """The direction that a metric's name implies, or None if it implies neither, as `length` and `entropy` do.

    The last known term decides, as in English: `reward_loss` is a loss. A unit does not count, so
    `teacher_kl_per_response` is a KL. A prefix such as `eval/` makes no difference.
    """
    family, slash, _ = metric.removeprefix("eval/").partition("/")
    if slash and family in _LABELLED:
        return _TERMS[family.replace("_", " ")]
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", metric)]
    if {"std", "sem"} & set(words[-1:]):
        return None
    if words[-2:] == ["per", "second"]:  # a throughput
        return "highest"
    if "per" in words[1:]:
        quantity = words[: words.index("per", 1)]
        if term := _last_term(quantity):
            return _TERMS[term]
    term = _last_term(words)
    return _TERMS[term] if term else None


def _last_term(words: list[str]) -> str | None:
    """The last known term among the words. A term of two words wins over its second word alone."""
    for end in range(len(words), 0, -1):
        for term in (" ".join(words[max(0, end - 2) : end]), words[end - 1]):
            if term in _TERMS:
                return term
    return None
