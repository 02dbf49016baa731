"""Runs that start from Python, with rows, a reward and a component that exist only in memory."""

import sys

import pytest
from support import tiny
from support.wandb_files import wandb_records

import alignlib

NOTEBOOK = """
import alignlib, dataclasses, datasets, sys

@alignlib.register("schedule", "halving")
@dataclasses.dataclass
class Halving:
    decays = False
    def shape(self, warmup, total): return lambda done: 0.5
    def lifted(self, share, floor): return share

def scaled(by):
    return lambda responses, stars: [by * each for each in stars]

rows = datasets.Dataset.from_dict({"prompt": list("abcdefg"), "stars": range(7)}).select([6, 5, 4, 3, 2])
words = [*sys.argv[1:], "optimizer.schedule=halving"]
places = {by: [f"parallel.devices={by}", f"output_dir={by}", f"log.wandb={by == 2}"] for by in (1, 2)}
configs = [alignlib.compose([*words, *own], data=rows, reward=scaled(by)) for by, own in places.items()]
for config in configs:
    alignlib.Run(config).train()
"""


@pytest.fixture(scope="module")
def notebook(small, model, tmp_path_factory):
    """The folder in which that script has made the runs `1` and `2`, on as many ranks."""
    home, offline = tmp_path_factory.mktemp("notebook"), {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    launcher = [sys.executable, "-c", NOTEBOOK]
    result = tiny.command(*small, f"model.path={model()}", launcher=launcher, cwd=home, env=offline)
    assert result.returncode == 0, result.stderr
    return home


def test_rows_a_closure_and_a_component_from_memory_reach_every_rank(notebook):
    first_steps = [tiny.steps(notebook / name)[0] for name in "12"]
    assert [(line["reward"], line["lr"]) for line in first_steps] == [(4, 5e-4), (8, 5e-4)]


def test_on_two_ranks_wandb_gets_one_run_with_each_step_once(notebook):
    (records,) = wandb_records(notebook / "2")
    logged = [(line["step"], line["loss"]) for line in records["history"] if "loss" in line]
    assert logged == [(line["step"], line["loss"]) for line in tiny.steps(notebook / "2")]
    assert (len(logged), records["exit"]) == (3, 0)


def test_an_edited_function_does_not_continue_a_run(ppo):
    alignlib.Run(alignlib.compose(ppo, reward=lambda responses: [len(each) for each in responses])).train()
    alignlib.Run(alignlib.compose(ppo, reward=lambda responses: [len(each) for each in responses])).train()
    with pytest.raises(alignlib.UserError, match="content of reward is different"):
        alignlib.Run(alignlib.compose(ppo, reward=lambda responses: [-len(each) for each in responses])).train()
