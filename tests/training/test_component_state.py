"""The state of trainers, buffers and rewards belongs to one run, and survives its checkpoints."""

import json
import shutil
from unittest import mock

import pytest
from support import tiny
from support.experiments import assert_same_run
from support.together import crashed_copy

from alignlib import Run, UserError, compose
from alignlib.core.registry import registered

COUNTING_REWARD = """
from dataclasses import dataclass

import alignlib


@alignlib.register("reward", "counting")
@dataclass
class Counting(alignlib.Reward):
    def __post_init__(self):
        self.calls = 0

    def __call__(self, run, rows, responses):
        self.calls += 1
        return [self.calls + len(response) / 10 for response in responses]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
"""


@pytest.mark.parametrize("name", ["ppo-value-head", "distillm"])  # a KL factor and score moments; a replay buffer
def test_training_a_run_object_again_equals_a_fresh_run(name, experiment, tmp_path):
    run = Run(compose([*experiment(name), f"output_dir={tmp_path / 'run'}"]))
    first = shutil.move(run.train(), tmp_path / "first")
    assert_same_run(run.train(), first, tolerance=0)


@pytest.fixture
def mixed(small, model, tmp_path):
    """A file with a reward that has state, and the arguments of a run that has it as a part of a mix."""
    file = tmp_path / "counting.py"
    file.write_text(COUNTING_REWARD)
    mix = ["reward=mix", "reward.parts.own.name=counting"]
    with mock.patch.dict(registered("reward")):
        yield file, [*small, f"model.path={model()}", f"plugins=[{file}]", *mix]


def test_a_part_of_a_mix_resumes_with_its_state_and_its_code_is_compared(mixed, tmp_path):
    file, arguments = mixed
    unbroken = tiny.train(*arguments, "checkpoint.every=2", f"output_dir={tmp_path / 'unbroken'}")
    resumed = tiny.train(*arguments, f"output_dir={crashed_copy(unbroken, tmp_path / 'resumed', 2)}")
    assert_same_run(resumed, unbroken, tolerance=0)

    file.write_text(file.read_text().replace("/ 10", "/ 20"))
    with pytest.raises(UserError, match=r"content of reward\.parts\.own\.code is different"):
        tiny.train(*arguments, "train.max_steps=4", f"output_dir={resumed}")

    facts = json.loads((resumed / "run.json").read_text())
    del facts["fingerprints"]["reward.parts.own.code"]  # as in a folder of the first release
    (resumed / "run.json").write_text(json.dumps(facts))
    assert len(tiny.steps(tiny.train(*arguments, "train.max_steps=4", f"output_dir={resumed}"))) == 4


def test_a_rewards_state_passes_from_one_rollout_job_to_the_next(mixed, tmp_path):
    _, arguments = mixed
    for job in ("rollout", "train") * 3:
        staged = tiny.train(*arguments, "buffer=disk", f"buffer.job={job}", f"output_dir={tmp_path / 'staged'}")
    assert_same_run(staged, tiny.train(*arguments, f"output_dir={tmp_path / 'whole'}"), tolerance=1e-6)
