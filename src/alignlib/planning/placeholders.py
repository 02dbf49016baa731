"""Placeholders for the results of a stage that has not run, so that the stages after it can be checked."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import TYPE_CHECKING

from alignlib.config.config import Config
from alignlib.models.settings import ADAPTER_FILE

if TYPE_CHECKING:
    from alignlib.training.roles import RolePlan

EMPTY_SAFETENSORS = (2).to_bytes(8, "little") + b"{}"


def leave_folders(config: Config | None, folder: Path) -> None:
    """Makes the result folders that a stage would, with just enough in them to pass the check of paths.

    With no config, which could not be built, it makes all that any stage might.
    """
    for name, wanted in {
        "model": True,
        "model-ema": not config or config.tree["optimizer"].get("ema_decay") is not None,
        "adapter": not config or config.model.uses_lora,
        "critic": not config or config.critic,
    }.items():
        if wanted:
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / "config.json").write_text("{}")
            (folder / name / ADAPTER_FILE).write_bytes(EMPTY_SAFETENSORS)


def describe_models(roles: RolePlan, folder: Path) -> None:
    """Puts into those folders the configs and tokenizers that training would."""
    for result in folder.iterdir():
        spec = roles.critic if result.name == "critic" and roles.critic else roles.policy
        config = copy.deepcopy(spec.source.config)
        if not spec.generates:
            config.architectures, config.num_labels = ["AutoModelForSequenceClassification"], 1
        config.save_pretrained(result)
        spec.source.tokenizer.save_pretrained(result)
