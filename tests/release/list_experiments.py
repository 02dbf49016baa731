"""Writes the arguments of every test experiment to a file, for benchmarks/same_as_release.py.

Their models and data are pytest's fixtures, so that script runs this file under pytest. The suite does not collect it.
"""

import json

from support.experiments import DROPOUT, EXPERIMENTS, UNSHARDED, WIDE

SINCE_THE_RELEASE = {"grpo-lagged", "grpo-episodes", "ppo-episodes", "grpo-experts", "grpo-vision"}
SINCE_THE_RELEASE |= {"sft-experts", "dpo-hybrid", "dpo-vision", "sft-dora", "dpo-experts", "grpo-routed", "sft-odd"}
SINCE_THE_RELEASE |= {"cispo", "online-dpo", "rft", "on-policy-kd"}


def test_write_the_list(experiment, tmp_path_factory):
    listed = {
        name: {"arguments": experiment(name), "shards": name not in UNSHARDED}
        for name in EXPERIMENTS | UNSHARDED | DROPOUT | WIDE
        if name not in SINCE_THE_RELEASE
    }
    (tmp_path_factory.getbasetemp() / "experiments.json").write_text(json.dumps(listed))
