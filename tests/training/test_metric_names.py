"""The names that a config is said to log, against those that real runs log."""

import re

import pytest
from support import tiny
from support.temporary_plugins import temporary_plugin

from alignlib.config.build import build_config
from alignlib.config.compose.request import Request
from alignlib.core.registry import registered
from alignlib.training.metric_names import MetricNames

RUNS = {
    "ppo-extras": "",
    "ppo-disk": "",
    "grpo": "loss.resample=1",
    "rloo": "",
    "ppo-episodes": "eval.metrics=[episodes] eval.sampling.max_new_tokens=3",
    "sft-chats": "",
    "lm-stream": "",
    "reward-model": "",
    "dpo": "eval.metrics=[all] eval.seeds=[1,2] eval.sampling.max_new_tokens=3 {vowels}",
    "kto-stored": "",
    "kd": "",
    "seqkd": "",
    "gkd-t5": "algorithm.lam=1",
    "minillm": "",
    "distillm": "algorithm.threshold=1",
    "distillm2": "",
    "on-policy-kd": "",
    "online-dpo": "",
    "rft": "",
    "sft-experts": "",
}
# Names that depend on the layout or the job, on an optional key or on the reward, so that a run may lack them.
SOMETIMES = re.compile(
    "loss_scale|overflows|^critic_|^seconds/|^decoding/|pretrain_loss|cross_entropy|staleness|timed_out|teacher_kl|"
    "exposure_bias|^mismatch/|experts/|router_loss|sampled_kl"
)


def names_of(*words):
    return MetricNames.of(build_config(Request.parse(words).compose()))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_logs_the_names_that_its_config_lists(name, experiment, tmp_path):
    words = [*experiment(name), *RUNS[name].format(vowels=" ".join(tiny.reward("vowels"))).split()]
    folder = tiny.train(*words, "train.max_steps=2", f"output_dir={tmp_path}")
    lines = tiny.read_lines(folder / "metrics.jsonl")
    logged = {key for line in lines for key, value in line.items() if not isinstance(value, list)} - {"step"}
    known = names_of(*words).known
    assert logged - known == set()
    assert {each for each in known - logged if not SOMETIMES.search(each)} == set()


def test_those_runs_have_every_built_in_algorithm(experiment):
    used = {Request.parse(experiment(name)).compose()["algorithm"]["name"] for name in RUNS}
    built_in = {name for name, kind in registered("trainer").items() if kind.__module__.startswith("alignlib.")}
    assert used == built_in - {"none"}


def test_a_plugin_metric_may_log_any_name_but_only_in_evaluations(tmp_path):
    with temporary_plugin("metric_plugin.py", "metric", tmp_path) as plugin:
        assert not names_of(plugin).may_include("eval/characters")
        names = names_of(plugin, "eval.metrics=[test-characters]")
    assert names.may_include("eval/characters")
    assert not names.may_include("characters")
