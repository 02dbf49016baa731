"""Comparing a run with the one that it would continue. `changeable.py` lists the keys that may differ."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from alignlib.config.changeable import may_change_on_resume
from alignlib.config.config import Config
from alignlib.config.sections import with_defaults
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree, flatten
from alignlib.core.urls import without_queries

logger = logging.getLogger(__name__)

# The first release did not record these fingerprints, so their absence from a run folder is not a change.
_MAY_BE_UNRECORDED = re.compile(r"reward\.parts\.[\w-]+\.code")


@dataclass(frozen=True)
class Change:
    """One difference that affects learning."""

    key: str
    description: str


def changed_settings(earlier: Tree, config: Config) -> list[Change]:
    """The settings that affect learning, and differ from those of an earlier run."""
    before, now = flatten(without_queries(with_defaults(earlier))), flatten(config.tree)
    if {before.get("buffer.name"), now.get("buffer.name")} == {"disk", "on-policy"}:  # they give the same batches
        del before["buffer.name"], now["buffer.name"]
    new_parts = [key for key in now if key not in before and key.startswith(("reward.parts.", "environment."))]
    return [
        Change(key, f"{key} was {before.get(key)} and is now {now.get(key)}")
        for key in (*before, *new_parts)
        if before.get(key) != now.get(key)
        and not may_change_on_resume(key)
        and not config.only_measures(key.partition(".")[0])
    ]


def changed_content(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """The models, data and code whose fingerprints differ from those of an earlier run."""
    keys = [*before, *(key for key in now if key not in before and not _MAY_BE_UNRECORDED.fullmatch(key))]
    return [Change(key, f"the content of {key} is different") for key in keys if before.get(key) != now.get(key)]


def refuse_unless_allowed(changes: list[Change], config: Config) -> None:
    """Refuses a resume with such changes, or under `checkpoint.allow_changes` warns of each."""
    if changes and not config.checkpoint.allow_changes:
        listed = "".join(f"\n  {change.description}" for change in changes)
        raise UserError(
            f"{config.output_dir} holds a run that this one would not continue faithfully:{listed}\n"
            "Choose another output_dir, or add checkpoint.allow_changes=true to go on with the changes."
        )
    for change in changes:
        logger.warning(f"Resuming although {change.description}.")
