"""Setting up and launching what only reads a model: `eval`, `generate` and `chat`."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import OmegaConf

from alignlib.config.compose.request import Request
from alignlib.config.config import as_one_job
from alignlib.config.sections import EPISODE_DECODING, ROLES, sections_of
from alignlib.core import storage
from alignlib.core.errors import Problem, UserError
from alignlib.core.trees import Tree, escaped, merged
from alignlib.evaluation.settings import ALL_METRICS, MINILLM_LIMITS
from alignlib.launch.run import Run
from alignlib.launch.target import Target, open_target
from alignlib.training.job import Job

if TYPE_CHECKING:
    from alignlib.launch.chat import Conversation

DATA_KEYS = {"data", "data.path", "data.sources"}  # an override of one of these picks other data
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
NOTHING_HELD_OUT = {
    "eval_path": None,
    "eval_revision": None,
    "eval_split": None,
    "eval_fraction": 0.0,
    "eval_limit": None,
}
GENERATE_SAMPLING = {"max_new_tokens": 128, "max_length": 2**31, "no_repeat_ngram": 0}


def evaluate_model(name: str | None, words: Sequence[str], config_dir: str | None = None) -> None:
    """Scores the model that `name` stands for. `words` are overrides and files, which win over its run's settings."""
    with open_target(name) as target:
        _evaluate(name, target, words, config_dir)


def compare_models(names: Sequence[str], words: Sequence[str], config_dir: str | None = None) -> str:
    """Scores two models alike, by the settings of the first that has a run, and returns a table of the differences."""
    from alignlib.evaluation import paired

    with open_target(names[0]) as first, open_target(names[1]) as second:
        settings = first if first.tree or not second.tree else second
        folders = [
            _evaluate(name, replace(settings, path=target.path), words, config_dir, side)
            for name, target, side in zip(names, (first, second), "ab", strict=True)
        ]
    found = paired.differences(*(json.loads((folder / "results.json").read_bytes())["by_prompt"] for folder in folders))
    if not found:
        raise UserError(
            "None of these metrics has a value for each prompt, so they cannot be paired. Compare the tables above."
        )
    facts = {
        "format_version": 1,
        "models": list(names),
        "differences": {name: each._asdict() for name, each in found.items()},
    }
    file = folders[1] / "comparison.json"
    storage.replace_text(file, json.dumps(facts, indent=2) + "\n")
    return f"\nA: {names[0]}\nB: {names[1]}\n\n{paired.table(found)}\n\nThe comparison is in {file}"


def _evaluate(name: str | None, target: Target, words: Sequence[str], config_dir: str | None, side: str = "") -> Path:
    """Returns the evaluation's folder. With `side`, that is a subfolder of any `output_dir`."""
    with tempfile.TemporaryDirectory(prefix="alignlib-") as scratch:
        typed = {override.key_or_group for override in Request.parse(words).overrides}
        if (target.path and typed & {"model", "model.path"}) or (target.tree and "model.adapter" in typed):
            raise UserError(f"{name} is the model to score. Remove the model keys that name another.")
        inherited, base = _inherited_settings(target, typed), Path(scratch, "base.yaml")
        OmegaConf.save(escaped(inherited), base)
        tree = Request.parse([str(base), *words], config_dir).compose()
        if target.path and not target.tree:
            tree["model"]["path"] = escaped(target.path)
        if isinstance(tree.setdefault("eval", {}), dict) and not tree["eval"].get("metrics"):
            tree["eval"]["metrics"] = [ALL_METRICS]
        # An inherited section that the chosen metrics do not use would be refused.
        unused = inherited.keys() - sections_of(tree) - {key.partition(".")[0] for key in typed}
        job = Job(
            "eval",
            weights=target.path if target.tree else None,
            label=name,
            trained_on=None if typed & DATA_KEYS else target.trained_on,
            revisions=target.revisions,
        )
        if side and tree.get("output_dir"):
            tree["output_dir"] = f"{tree['output_dir']}/{side}"
        return Run({key: value for key, value in tree.items() if key not in unused}).do(job, isolated=True)


def _without_default_limits(settings: Tree, typed: set[str]) -> Tree:
    """A run's `eval` section without the limits that were only written out, and are not its user's choice."""
    sampling = {
        key: value for key, value in settings.get("sampling", {}).items() if (key, value) not in MINILLM_LIMITS.items()
    }
    judged = {
        key: value
        for key, value in settings.get("judged", {}).items()
        if value is not None and f"eval.sampling.{key}" not in typed
    }
    return settings | {"sampling": sampling, "judged": judged}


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
    if "environment" not in tree and any(key.partition(".")[0] == "environment" for key in typed):
        tree["eval"] = merged(tree["eval"], {"sampling": EPISODE_DECODING})
    if typed & DATA_KEYS:
        chat_format = {key: value for key, value in tree["data"].items() if key in CHAT_FORMAT}
        kept = {key: tree[key] for key in KEPT_FOR_OTHER_DATA if key in tree}
        return {"algorithm": {"name": "none"}, "data": chat_format} | kept
    if typed & {"data.eval_path", "data.eval_split"}:
        tree["data"] = tree["data"] | NOTHING_HELD_OUT
    return tree


def names_data(request: Request) -> bool:
    """Whether a command picks data of its own, in an experiment file or by an override."""
    return "data" in request.experiment().values or any(each.key_or_group in DATA_KEYS for each in request.overrides)


@contextmanager
def generated_responses(name: str | None, request: Request, prompt: str | None) -> Iterator[Path]:
    """Samples the model that `name` stands for, on `prompt` or else on the request's data.

    Yields a JSONL file of the responses, which is removed after the block.
    """
    with open_target(name) as target:
        tree = request.compose()
        if "output_dir" in tree:
            raise Problem("output_dir", "generate makes no run folder. Use --output FILE in place of output_dir.")
        if target.path:
            tree["model"]["path"] = escaped(target.path)
        settings = tree.get("eval", {})
        tree["eval"] = settings | {"sampling": GENERATE_SAMPLING | settings.get("sampling", {})}
        # After a failure this folder stays, since the message may point to a log in it.
        scratch = Path(tempfile.mkdtemp(prefix="alignlib-generate-"))
        if prompt is not None:
            (scratch / "prompt.jsonl").write_text(json.dumps({"prompt": prompt}))
            tree["data"] |= {"path": str(scratch / "prompt.jsonl"), "cache_dir": str(scratch)}
        folder = Run(tree | {"output_dir": str(scratch / "run")}).do(Job("generate"), isolated=True)
    yield folder / "responses.jsonl"
    shutil.rmtree(scratch)


@contextmanager
def loaded_for_chat(name: str | None, request: Request) -> Iterator["Conversation"]:
    """A conversation with the model that `name` stands for, which is loaded into this process."""
    from alignlib.config.build import build_config
    from alignlib.distributed.ranks import Ranks
    from alignlib.launch.chat import Conversation
    from alignlib.training.models import Models
    from alignlib.training.plan import RunPlan

    with open_target(name) as target, tempfile.TemporaryDirectory(prefix="alignlib-chat-") as scratch:
        tree = request.compose()
        if target.path:
            tree["model"]["path"] = escaped(target.path)
        Path(scratch, "chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "a"}]}))
        tree["data"] |= {"path": f"{scratch}/chat.jsonl", "cache_dir": scratch}  # from which a template is chosen
        config = build_config(tree)
        if (
            config.parallel.zero_stage is not None
            or config.generator.name != "local"
            or config.environment
            or config.eval.sampling.beams > 1
        ):
            raise UserError(
                "chat samples in one process, with no environment and no beams. For those use `alignlib generate`."
            )
        plan = RunPlan(config, Job("generate"), Ranks.join())
        plan.settle()
        plan.check_machine()
        if not plan.roles.policy.generates:
            raise UserError(f"{plan.roles.policy.source.path} is a reward model, and writes no text.")
        with Models(plan) as models:
            models.load()
            yield Conversation(models)
