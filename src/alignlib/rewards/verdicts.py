"""Reading the score in a judge's verdict, without taking one that the judged response wrote for itself."""

import re
from typing import NamedTuple

from alignlib.data.chat.sampled import after_reasoning

# A number that is not the start of a range, such as "0 to 10", or of a decimal with a comma.
_NUMBER = r"(-?(?:\d{1,9}(?:\.\d{1,99})?|\.\d{1,99}))(?![.,]?\d| ?(?:-|\u2013|to|or) ?\d|[A-Za-z])"
_MARKUP = r"""[\s*_`$"'\[({]{0,12}"""
_LABEL = r"(?<![A-Za-z])(?:score|rating|grade|verdict)(?: ?\([^()]{0,20}\))?"
# The ways to state a score, from the most deliberate to one that a passing remark may have.
_FORMS = [
    re.compile(form, re.IGNORECASE | re.MULTILINE)
    for form in (
        rf"(?:^[ #*_>-]{{0,8}}|(?:final|overall|total) |[{{\"<]){_LABEL}[*_\"]{{0,3}} ?[:=>\n]{_MARKUP}{_NUMBER}",
        rf"(?:{_LABEL}{_MARKUP}[:=]|\[RESULT]|\[\[(?=[\d.]{{1,9}}]])){_MARKUP}{_NUMBER}",
        rf"{_LABEL} (?:is:?|of){_MARKUP}{_NUMBER}",
    )
]
_BARE = re.compile(rf"{_MARKUP}{_NUMBER}(?:\s?(?:/|out of)\s?\d{{1,9}})?[\s*_`\])}}.]*")
# A quotation, but not a key of JSON.
_QUOTED = re.compile(r"""(?<!\w)(?:"[^"\n]{0,300}"|'[^'\n]{0,300}')(?!\s{0,3}:)|“[^”\n]{0,300}”|^>.*""", re.MULTILINE)


class Verdict(NamedTuple):
    """What a judge's reply says. `score` is None if it has none."""

    score: float | None
    may_be_quoted: bool = False  # the response spells this very score, so the judge may only be repeating it


def read_verdict(reply: str, response: str) -> Verdict:
    """The last score that the judge states after any reasoning of its own, as in `Score: 7` or a bare `7`."""
    text = after_reasoning(reply) or ""
    if bare := _BARE.fullmatch(text):
        return Verdict(float(bare[1]))
    spelled = {float(number) for form in _FORMS for number in form.findall(response)}
    if spelled:
        unquoted = _QUOTED.sub(lambda quote: "" if spelled & set(_scores(quote[0])) else quote[0], text)
        own = _scores(unquoted.replace(response.strip(), " "))
        if own and own[-1] not in spelled:
            return Verdict(own[-1])
    scores = _scores(text)
    return Verdict(scores[-1], may_be_quoted=bool(spelled)) if scores else Verdict(None)


def read_labelled(reply: str, label: str) -> float | None:
    """The score after a label that the response cannot know."""
    found = re.findall(rf"{re.escape(label)}{_MARKUP}:?{_MARKUP}{_NUMBER}", after_reasoning(reply) or "")
    return float(found[-1]) if found else None


def _scores(text: str) -> list[float]:
    """The scores that a text states in the most deliberate form that it has."""
    return next((list(map(float, found)) for form in _FORMS if (found := form.findall(text))), [])
