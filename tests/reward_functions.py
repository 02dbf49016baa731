"""Rewards that tests name as reward.target."""

import os


def vowels(prompts, responses):
    return [
        sum(map(response.count, "aeiou")) / (1 + len(response)) + len(p) / 50
        for p, response in zip(prompts, responses, strict=True)
    ]


def constant(responses):
    return [1.0] * len(responses)


def only_the_soup(prompts, responses):
    return [
        len(response) / 10 if prompt == "the soup" else None
        for prompt, response in zip(prompts, responses, strict=True)
    ]


def nothing(responses):
    return [None] * len(responses)


def from_column(responses, stars, **others):
    return [float(count) for count in stars]


def not_a_number(responses):
    return [float("nan")] * len(responses)


def too_few(responses):
    return [1.0]


def raises_on_the_last_rank(responses):
    if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        raise KeyError("stars")
    return constant(responses)
