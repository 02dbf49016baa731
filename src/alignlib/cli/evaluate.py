"""`alignlib eval`: the registered metrics of a model, a checkpoint or a run."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from alignlib.cli.target import Target, opened, split_target
from alignlib.config.compose.request import Request, add_config_arguments
from alignlib.config.config import ROLES, as_one_job, sections_of
from alignlib.core.errors import UserError
from alignlib.core.trees import Tree, escaped
from alignlib.evaluation.settings import ALL_METRICS
from alignlib.launch.run import Run
from alignlib.training.job import Job

OTHER_DATA = {"data", "data.path", "data.sources"}
HELD_OUT = {"eval_path": None, "eval_split": None, "eval_fraction": 0.0, "eval_limit": None}


def evaluate(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="alignlib eval",
        usage="alignlib eval MODEL_OR_RUN_OR_CHECKPOINT [KEY=VALUE ...]",
        description="Score a model. A run is scored on its own held-out rows, unless data.path names others.",
    )
    add_config_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    name, words = split_target(options.arguments)
    with opened(name) as target, tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        typed = {override.key_or_group for override in Request.parse(words).overrides}
        if target.path and typed & {"model", "model.path", *(["model.adapter"] if target.tree else [])}:
            raise UserError(f"{name} is the model to score. Remove the model keys that name another.")
        inherited = _base(target, typed)
        OmegaConf.save(escaped(inherited), base := Path(scratch, "base.yaml"))
        tree = Request.parse([str(base), *words], options.config_dir).compose()
        if target.path and not target.tree:
            tree["model"]["path"] = escaped(target.path)
        if isinstance(tree.setdefault("eval", {}), dict) and not tree["eval"].get("metrics"):
            tree["eval"]["metrics"] = [ALL_METRICS]
        unused = inherited.keys() - sections_of(tree) - {key.partition(".")[0] for key in typed}
        job = Job("eval", target.path if target.tree else None, name, None if typed & OTHER_DATA else target.trained_on)
        Run({key: value for key, value in tree.items() if key not in unused}).do(job, isolated=True)


def _base(target: Target, typed: set[str]) -> Tree:
    """The run's own algorithm and data pick the very rows that it held out. Its layout is not taken over."""
    if not target.tree:
        return {"algorithm": {"name": "none"}}
    tree: dict[str, Any] = {
        key: value for key, value in as_one_job(target.tree).items() if key not in ("parallel", "output_dir")
    }
    for role in ROLES:
        if role in tree:
            layout = ("zero_stage", "offload_params", "offload_optimizer", "tensor_parallel")
            tree[role] = {key: value for key, value in tree[role].items() if key not in layout}
    if typed & OTHER_DATA:
        kept = ("model", "teacher", "reference", "reward", "reward_model", "eval", "seed", "plugins")
        dialect = {key: tree["data"][key] for key in ("template", "end_of_turn")}
        return {"algorithm": {"name": "none"}, "data": dialect} | {key: tree[key] for key in kept if key in tree}
    if typed & {"data.eval_path", "data.eval_split"}:
        tree["data"] = tree["data"] | HELD_OUT
    return tree
