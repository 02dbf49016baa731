"""The model card of an export, and the settings that repeat its run."""

import importlib.metadata
import os
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from alignlib.config.config import as_one_job
from alignlib.core.trees import Tree, escaped
from alignlib.core.urls import without_queries
from alignlib.data.settings import DEMO
from alignlib.reporting.pages import render
from alignlib.store.ownership import is_run
from alignlib.store.results import Result


def write_card(target: Path, tree: Tree, step: int, run: Path, averaged: bool) -> None:
    """Writes the card, `README.md`, and the run's settings, `training.yaml`, into the export at `target`.

    `tree` is the run's config, and `step` is the step of the exported weights. The card quotes the evaluations in the
    folder `run`, if that still exists. `averaged` says that the weights are a moving average, which was not evaluated.
    """
    base, algorithm = tree["model"]["path"], tree["algorithm"]["name"]
    data = [source["path"] for source in tree["data"]["sources"]] or [tree["data"]["path"]]
    metadata = {
        "library_name": "peft" if (target / "adapter_config.json").exists() else "transformers",
        "tags": ["alignlib", algorithm],
        "base_model": _on_hub([base]),
        "datasets": _on_hub(data),
    }
    summary = {"Base model": base, "Data": ", ".join(data), "Algorithm": algorithm}
    summary |= {section.capitalize(): tree[section]["name"] for section in ("loss", "reward") if section in tree}
    if "teacher" in tree:
        summary["Teacher"] = tree["teacher"]["path"]
    summary |= {"Steps": step, "alignlib": importlib.metadata.version("alignlib")}
    results = Result.read(run).held_out(step) if is_run(run) else {}
    card = render(
        "card.md",
        metadata=yaml.safe_dump({key: value for key, value in metadata.items() if value}),
        summary=summary,
        results={name: pair for name, pair in results.items() if pair[1] is not None},
        averaged=averaged,
    )
    (target / "README.md").write_text(card, encoding="utf-8")
    settings = {key: value for key, value in as_one_job(tree).items() if key != "output_dir"}
    (target / "training.yaml").write_text(OmegaConf.to_yaml(escaped(without_queries(settings))), encoding="utf-8")


def _on_hub(paths: list[str]) -> list[str]:
    """The paths that are names on the hub. The config has made every local path absolute."""
    return [path for path in paths if path != DEMO and not os.path.isabs(path)]
