"""Defaults that suit the demo data, and probably not the user's own."""

from collections.abc import Iterator, Mapping
from typing import Any

from alignlib.config.config import Config
from alignlib.core.errors import Problem
from alignlib.data.settings import DEMO


def demo_defaults(config: Config, given: Mapping[str, Any]) -> Iterator[Problem]:
    """A warning if a run trains on other data towards the demo's reward, which its settings `given` do not name."""
    if "reward" not in config.trainer_type.sections or config.tree["reward"]["name"] != "sentiment":
        return
    is_chosen = "name" in (given.get("reward") or {}) or "path" in (given.get("reward") or {})
    if is_chosen or all(source.path == DEMO for source in config.data.train_sources):
        return
    message = (
        "No reward is set, so this run trains towards positive film-review sentiment (reward=sentiment), which is "
        "meant for the demo data. Choose one with reward=NAME, or set reward=sentiment if you mean it."
    )
    if config.sampling and "max_new_tokens" not in (given.get("sampling") or {}):
        message += (
            f" Responses also stop at the default of {config.sampling.max_new_tokens} new tokens. "
            "Set sampling.max_new_tokens to allow more."
        )
    yield Problem("reward", message)
