"""`checkpoint.best`."""

import json
import math
from dataclasses import dataclass

import pytest
from support import tiny
from support.run_files import checkpoint_names

from alignlib import Metric, UserError, register
from alignlib.core.registry import registered


def test_the_newest_and_the_best_are_kept(ppo, prompts_file):
    options = ["checkpoint.keep=1", "checkpoint.every=1", "eval.every=1", f"data.eval_path={prompts_file}"]
    folder = tiny.train(*ppo, *options, "train.max_steps=5", "checkpoint.best=eval/kl", "checkpoint.best_is=lowest")
    kl = {line["step"]: line["eval/kl"] for line in tiny.read_lines(folder / "metrics.jsonl")[1:] if "eval/kl" in line}
    best = min(kl, key=kl.get)
    assert best < 5
    assert checkpoint_names(folder) == [f"step-{best}", "step-5"]
    assert json.loads((folder / "run.json").read_text())["best"]["step"] == best
    with pytest.raises(UserError, match=r"Did you mean eval/kl\?"):
        tiny.train(str(folder / "config.yaml"), "train.max_steps=6", "checkpoint.best=eval/kll")
    tiny.train(str(folder / "config.yaml"), "train.max_steps=6")
    assert f"step-{best}" in checkpoint_names(folder)


def test_a_wrong_best_metric_is_refused_before_training(ppo, prompts_file):
    with pytest.raises(UserError, match="needs held-out rows"):
        tiny.train(*ppo, "checkpoint.best=eval/reward")
    with pytest.raises(UserError, match=r"Did you mean eval/reward\?"):
        tiny.train(*ppo, "checkpoint.best=reward", f"data.eval_path={prompts_file}")


@pytest.fixture
def scripted(ppo, prompts_file):
    """Trains with a metric that takes the given values after steps 1, 2 and so on. Returns the best's record."""

    def train(name, values, *arguments):
        remaining = iter([0.5, *values])

        @register("metric", "scripted")
        @dataclass
        class Scripted(Metric):
            def __call__(self, evaluation):
                return {name: next(remaining)}

        options = ["eval.every=1", "eval.metrics=[scripted]", f"data.eval_path={prompts_file}", "checkpoint.keep=1"]
        folder = tiny.train(*ppo, *options, f"checkpoint.best=eval/{name}", *arguments)
        best = json.loads((folder / "run.json").read_text())["best"]
        assert f"step-{best['step']}" in checkpoint_names(folder)
        return best["value"]

    yield train
    del registered("metric")["scripted"]  # or `eval.metrics=[all]` would find it


@pytest.mark.parametrize(
    ("name", "values", "arguments", "kept"),
    [
        ("loss", [3, 2, 1], [], 1),
        ("loss", [3, 2, 1], ["checkpoint.best_is=highest"], 3),
        ("accuracy", [9, math.nan, 1], [], 9),
        ("accuracy", [math.nan, 1, math.inf], [], 1),
    ],
)
def test_the_best_is_by_the_metrics_direction_and_is_finite(name, values, arguments, kept, scripted):
    assert scripted(name, values, *arguments) == kept
