"""What may differ between a run and its resume."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from alignlib.config.config import ROLES, Config, with_defaults
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree, flatten

logger = logging.getLogger(__name__)

_ROLE = "|".join(ROLES)
FREE = re.compile(
    r"(parallel|eval|checkpoint|log)\..*|output_dir|plugins|train\.(micro_batch_tokens|max_steps|max_updates|epochs)"
    r"|reward\.(parts\.[\w-]+\.)?(timeout|retries|pause|batch_size|url|token_variable)|buffer\.(job|folder|steps)"
    r"|sampling\.cache_tokens|data\.(eval_(path|split)|cache_dir|workers)"
    r"|algorithm\.(precompute|reference_file)"
    rf"|({_ROLE})\.(zero_stage|offload_\w+|precision|tensor_parallel|gradient_checkpointing)"
    # These are compared by their content, so that files may move.
    rf"|({_ROLE})\.(path|revision|adapter)|data\.(path|sources|template)|pretrain\.path|reward\.(parts\.[\w-]+\.)?(path|target)"
)


def changed_settings(earlier: Tree, config: Config) -> list[str]:
    before, now = flatten(with_defaults(earlier)), flatten(config.tree)
    if {before.get("buffer.name"), now.get("buffer.name")} == {"disk", "on-policy"}:  # they give the same batches
        del before["buffer.name"], now["buffer.name"]
    keys = [*before, *(key for key in now if key not in before and key.startswith("reward.parts."))]
    keys = [key for key in keys if before.get(key) != now.get(key) and not FREE.fullmatch(key)]
    keys = [key for key in keys if not config.only_measures(key.partition(".")[0])]
    return [f"{key} was {before.get(key)} and is now {now.get(key)}" for key in keys]


def changed_content(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"the content of {key} is different" for key in {**before, **now} if before.get(key) != now.get(key)]


def refuse_unless_allowed(changes: list[str], config: Config) -> None:
    if changes and not config.checkpoint.allow_changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{config.output_dir} holds a run that this one would not continue faithfully:{listed}\n"
            "Choose another output_dir, or add checkpoint.allow_changes=true to go on with the changes."
        )
    for change in changes:
        logger.warning(f"Resuming although {change}.")
