"""The rewards of the measured runs in docs/ppo.md and docs/grpo.md."""

import re


def word_overlap(responses, target):
    """The F1 of a summary's words against those of the best of SciTLDR's references."""

    def f1(response, reference):
        mine, theirs = (set(re.findall(r"\w+", text.lower())) for text in (response, reference))
        return 2 * len(mine & theirs) / max(len(mine) + len(theirs), 1)

    return [max(f1(response, each) for each in own) for response, own in zip(responses, target, strict=True)]


def only_the_sum(responses, answer):
    """1 for the right number and nothing else, 0.5 if it is the last number of a longer reply."""
    return [
        1.0 if response.strip(" .\n") == right else 0.5 * (re.findall(r"\d+", response)[-1:] == [right])
        for response, right in zip(responses, map(str, answer), strict=True)
    ]
