"""Setting up and launching `alignlib eval`, of one model or of two."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from alignlib.config.compose.request import Request
from alignlib.config.config import as_one_job
from alignlib.config.sections import ROLES, sections_of
from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.hub import commit_of
from alignlib.core.trees import Tree, escaped
from alignlib.evaluation.settings import ALL_METRICS, MINILLM_LIMITS
from alignlib.launch.inference import DATA_KEYS, MODEL_KEYS
from alignlib.launch.run import Run
from alignlib.launch.target import Target, open_target
from alignlib.store.ownership import COMPARISON
from alignlib.training.job import Job

FORMAT_VERSION = 1  # of comparison.json
NOT_INHERITED = ("parallel", "generator", "output_dir")
ROLE_LAYOUT_KEYS = ("zero_stage", "offload_params", "offload_optimizer", "tensor_parallel")
# What a run's config still says when its model is scored on other data.
CHAT_FORMAT = ("template", "template_kwargs", "system", "end_of_turn")
KEPT_FOR_OTHER_DATA = (
    "model",
    "teacher",
    "reference",
    "reward",
    "reward_model",
    "environment",
    "eval",
    "seed",
    "plugins",
)
OTHER_HELD_OUT = {"data.eval_path", "data.eval_split"}  # an override of one of these picks other held-out rows
NOTHING_HELD_OUT = {
    "eval_path": None,
    "eval_revision": None,
    "eval_split": None,
    "eval_fraction": 0.0,
    "eval_limit": None,
}


def evaluate_model(name: str | None, words: Sequence[str], config_dir: str | None = None) -> None:
    """Scores the model that `name` stands for. `words` are overrides and files, which win over its run's settings."""
    with open_target(name) as target:
        _evaluate(name, target, words, config_dir)


def compare_models(name_a: str, name_b: str, words: Sequence[str], config_dir: str | None = None) -> str:
    """Scores two models alike, by the settings of the first that has a run, and returns a table of the differences."""
    from alignlib.evaluation import paired

    _check_exists(name_b)  # which would otherwise show only once A has been scored
    with open_target(name_a) as a, open_target(name_b) as b:
        owner = a if a.tree else b
        folder_a = _evaluate(name_a, _with_settings_of(owner, a), words, config_dir, subfolder="a")
        folder_b = _evaluate(name_b, _with_settings_of(owner, b), words, config_dir, subfolder="b")
    differences = paired.differences(_scores_by_prompt(folder_a), _scores_by_prompt(folder_b))
    if not differences:
        raise UserError(
            "None of these metrics has a value for each prompt, so they cannot be paired. Compare the tables above."
        )
    shown = f"\nA: {name_a}\nB: {name_b}\n\n{paired.table(differences)}"
    if _holds_out_other_rows(a, b, _typed_keys(words)):
        shown += (
            "\n\nThese are the rows that A's run held out. B's had another seed or data.eval_fraction, so it may have "
            "trained on them. To be sure, name rows that neither has seen with data.eval_path."
        )
    file = folder_b / COMPARISON
    if os.path.lexists(file):  # one of ours moved to `earlier/` as the evaluation began
        return f"{shown}\n\n{file} is not alignlib's, and is left alone. Move it away to have the comparison saved."
    facts = {
        "format_version": FORMAT_VERSION,
        "models": [name_a, name_b],
        "differences": {metric: each._asdict() for metric, each in differences.items()},
    }
    storage.replace_text(file, json.dumps(facts, indent=2) + "\n")
    return f"{shown}\n\nThe comparison is in {file}"


def _check_exists(name: str) -> None:
    if not os.path.exists(name):
        try:
            commit_of(name, None, "model")
        except OSError as error:
            raise UserError(f"{name} is neither a folder nor a model on the hub ({error}). Check the name.") from error


def _with_settings_of(owner: Target, target: Target) -> Target:
    """A model with the settings of the `owner`'s run. Only that one's tokens can prove which rows it held out."""
    return owner if target is owner else replace(owner, path=target.path, trained_on=None)


def _holds_out_other_rows(a: Target, b: Target, typed: set[str]) -> bool:
    """Whether the rows are a random share of A's data, and B's run did not hold out that share."""
    if not (a.tree and b.tree and a.tree["data"]["eval_fraction"]) or typed & {*DATA_KEYS, *OTHER_HELD_OUT}:
        return False
    return a.tree["seed"] != b.tree["seed"] or a.tree["data"]["eval_fraction"] > b.tree["data"]["eval_fraction"]


def _typed_keys(words: Sequence[str]) -> set[str]:
    return {override.key_or_group for override in Request.parse(words).overrides}


def _scores_by_prompt(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "results.json").read_bytes())["by_prompt"]


def _evaluate(
    name: str | None, target: Target, words: Sequence[str], config_dir: str | None, subfolder: str | None = None
) -> Path:
    """Scores one model, and returns the folder of its results. `subfolder` is added to any `output_dir`."""
    typed = _typed_keys(words)
    if (target.path and typed & MODEL_KEYS) or (target.tree and "model.adapter" in typed):
        raise UserError(f"{name} is the model to score. Remove the model keys that name another.")
    inherited = _inherited_settings(target, typed)
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        base = Path(scratch, "base.yaml")
        OmegaConf.save(escaped(inherited), base)
        tree = Request.parse([str(base), *words], config_dir).compose()
        if target.path and not target.tree:
            tree["model"]["path"] = escaped(target.path)
        if isinstance(tree.setdefault("eval", {}), dict) and not tree["eval"].get("metrics"):
            tree["eval"]["metrics"] = [ALL_METRICS]
        if subfolder and tree.get("output_dir"):
            tree["output_dir"] = f"{tree['output_dir']}/{subfolder}"
        # An inherited section that the chosen metrics do not use would be refused.
        unused = inherited.keys() - sections_of(tree) - {key.partition(".")[0] for key in typed}
        job = Job(
            "eval",
            weights=target.path if target.tree else None,
            label=name,
            trained_on=None if typed & DATA_KEYS else target.trained_on,
            revisions=target.revisions,
        )
        return Run({key: value for key, value in tree.items() if key not in unused}).do(job, isolated=True)


def _inherited_settings(target: Target, typed: set[str]) -> Tree:
    """The settings that an evaluation takes from the model's run, given the keys that the command overrides.

    The run's own algorithm and data settings select the very rows that it held out. Its layout and its generator
    are not inherited.
    """
    if not target.tree:
        return {"algorithm": {"name": "none"}}
    tree = {key: value for key, value in as_one_job(target.tree).items() if key not in NOT_INHERITED}
    for role in ROLES:
        if role in tree:
            tree[role] = {key: value for key, value in tree[role].items() if key not in ROLE_LAYOUT_KEYS}
    tree["eval"] = _without_default_limits(tree.get("eval", {}), typed)
    if typed & DATA_KEYS:
        chat_format = {key: value for key, value in tree["data"].items() if key in CHAT_FORMAT}
        kept = {key: tree[key] for key in KEPT_FOR_OTHER_DATA if key in tree}
        return {"algorithm": {"name": "none"}, "data": chat_format} | kept
    if typed & OTHER_HELD_OUT:
        tree["data"] = tree["data"] | NOTHING_HELD_OUT
    return tree


def _without_default_limits(settings: Tree, typed: set[str]) -> Tree:
    """A run's `eval` section without the limits that were only written out, and are not its user's choice.

    The evaluation's own defaults then fill them in, and those differ if the command adds an environment.
    """
    sampling = {
        key: value for key, value in settings.get("sampling", {}).items() if (key, value) not in MINILLM_LIMITS.items()
    }
    judged = {
        key: value
        for key, value in settings.get("judged", {}).items()
        if value is not None and f"eval.sampling.{key}" not in typed
    }
    return settings | {"sampling": sampling, "judged": judged}
