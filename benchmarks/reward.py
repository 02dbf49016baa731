"""GRPO's reward in the benchmarks, for both libraries."""


def variety(completions, **kwargs):
    return [len(set(text)) / 50 for text in completions]
