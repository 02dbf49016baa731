"""The model card of an export, and the settings that repeat its run."""

import importlib.metadata
import os
from pathlib import Path

import yaml
from omegaconf import OmegaConf

from alignlib.config.config import as_one_job
from alignlib.config.revisions import pinned_tree
from alignlib.core.trees import Tree, escaped
from alignlib.core.urls import without_queries
from alignlib.data.settings import is_on_hub
from alignlib.reporting.pages import render
from alignlib.store.lineage import CARD, SETTINGS, base_of, snapshot_at
from alignlib.store.moves import Move
from alignlib.store.ownership import is_run
from alignlib.store.pins import pins_of
from alignlib.store.results import Result


def write_card(target: Path, tree: Tree, step: int, run: Path, averaged: bool) -> None:
    """Writes the card, `README.md`, and the run's settings, `training.yaml`, into the export at `target`.

    `tree` is the run's config, and `step` is the step of the exported weights. The card quotes the evaluations in the
    folder `run`, if that still exists. `averaged` says that the weights are a moving average, which was not evaluated.
    """
    tree = pinned_tree(tree, pins_of(run))
    start, algorithm = tree["model"]["path"], tree["algorithm"]["name"]
    base = base_of(Move.of(run, tree).path(start), tree["model"]["revision"])
    data = [source["path"] for source in tree["data"]["sources"]] or [tree["data"]["path"]]
    metadata = {
        "library_name": "peft" if (target / "adapter_config.json").exists() else "transformers",
        "tags": ["alignlib", algorithm],
        "base_model": base and [base.name],
        "base_model_revision": base and base.revision,
        "datasets": list(filter(is_on_hub, data)),
    }
    summary = {"Base model": base.name if base else start}
    if base and base.revision:
        summary["Revision"] = base.revision
    if base and os.path.isabs(start) and not snapshot_at(start):
        summary["Through"] = start
    summary |= {"Data": ", ".join(data), "Algorithm": algorithm}
    summary |= {section.capitalize(): tree[section]["name"] for section in ("loss", "reward") if section in tree}
    if "teacher" in tree:
        paths = [tree["teacher"]["path"], *(each.get("path") for each in tree["teacher"].get("choices", {}).values())]
        summary["Teacher"] = ", ".join(dict.fromkeys(filter(None, paths)))
    summary |= {"Steps": step, "alignlib": importlib.metadata.version("alignlib")}
    results = Result.read(run).held_out(step) if is_run(run) else {}
    card = render(
        "card.md",
        metadata=yaml.safe_dump({key: value for key, value in metadata.items() if value}),
        summary=summary,
        results={name: pair for name, pair in results.items() if pair[1] is not None},
        averaged=averaged,
    )
    (target / CARD).write_text(card, encoding="utf-8")
    settings = {key: value for key, value in as_one_job(tree).items() if key != "output_dir"}
    if "export" in settings:  # whoever repeats the run must not push over its result
        settings["export"] = settings["export"] | {"hub": None, "public": False}
    (target / SETTINGS).write_text(OmegaConf.to_yaml(escaped(without_queries(settings))), encoding="utf-8")
