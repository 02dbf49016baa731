"""The arguments that `eval`, `generate` and `chat` have in common."""

from pathlib import Path


def split_target(words: list[str]) -> tuple[str | None, list[str]]:
    """Splits a command's words into the model that the first one names, if it does, and the settings.

    Among the settings, `sampling.KEY` is short for `eval.sampling.KEY`.
    """
    target = None
    if words and _names_model(words[0]):
        target, *words = words
    return target, [f"eval.{word}" if word.startswith("sampling.") else word for word in words]


def _names_model(word: str) -> bool:
    return not word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_dir())
