"""Reward functions. Each gets `prompts`, `responses` and any data columns that it names, and scores every row."""


def variety(prompts: list[str], responses: list[str]) -> list[float]:
    """A tenth for each different word."""
    return [len(set(response.lower().split())) / 10 for response in responses]
