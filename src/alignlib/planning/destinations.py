"""Checking the hub repositories of a command's stages, before the first of them trains."""

import os
from collections.abc import Sequence

from alignlib.config.config import Config
from alignlib.reporting.redirect import keep_private
from alignlib.store.hub import Destination


def check_later_stages(configs: Sequence[Config]) -> None:
    """Refuses a repository that a later stage could not push to. Each stage also checks its own as it starts."""
    for config in configs[1:]:
        if config.export.hub and os.environ.get("RANK", "0") == "0":
            keep_private()
            Destination.of(config.export).check()
