"""What a trainer of the user's own gets from its context."""

from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar
from unittest import mock

import pytest
from support import tiny

from alignlib import Trainer, UserError, compose, register
from alignlib.core.registry import registered


@dataclass
class SamplesAndScores(Trainer):
    sections: ClassVar = {"reward": {}, "sampling": {}, "buffer": {}}

    logs_sampling: bool = False
    scored_rows: int = 5

    def step(self, run, prompts):
        rollout = run.sample(prompts) if self.logs_sampling else run.policy.sample(prompts)
        run.score(rollout.select(range(self.scored_rows)))


@dataclass
class NeedsALoss(Trainer):
    sections: ClassVar = {"loss": {}}


@pytest.fixture(autouse=True)
def trainers():
    with mock.patch.dict(registered("trainer")):
        register("trainer", "samples-and-scores")(SamplesAndScores)
        register("trainer", "needs-a-loss")(NeedsALoss)
        yield


def one_step(ppo, *arguments):
    run = tiny.session(*ppo, "algorithm=samples-and-scores", *arguments)
    return tiny.take_step(run, 1), run.metrics.samples


def test_a_section_with_no_name_takes_the_usual_component_or_the_users():
    config = compose(["algorithm=samples-and-scores"])
    assert (config.reward.name, config.buffer.name) == ("sentiment", "on-policy")
    assert compose(["algorithm=samples-and-scores", "reward=length"]).reward.name == "length"
    assert compose(["algorithm=needs-a-loss", "loss=ppo-clip"]).loss.name == "ppo-clip"
    with pytest.raises(UserError, match=r"set loss=NAME. Choose from: .*ppo-clip"):
        compose(["algorithm=needs-a-loss"])


def test_rows_that_are_sampled_and_then_scored_are_counted_and_logged_once(ppo):
    metrics, samples = one_step(ppo, "algorithm.logs_sampling=true")
    assert (metrics, samples) == one_step(ppo)
    assert len(samples) == 5 and metrics["reward"] == pytest.approx(fmean(sample["reward"] for sample in samples))


def test_scoring_some_sampled_rows_leaves_the_lengths_those_of_all(ppo):
    metrics, samples = one_step(ppo, "algorithm.logs_sampling=true", "algorithm.scored_rows=2")
    whole, _ = one_step(ppo)
    assert (metrics["tokens"], metrics["length"]) == (whole["tokens"], whole["length"])
    assert [sample["reward"] is None for sample in samples] == [False, False, True, True, True]


@pytest.mark.parametrize("logs_sampling", [False, True])
def test_a_step_keeps_the_samples_that_it_will_write_and_describes_all_rows(logs_sampling, ppo):
    whole, every = one_step(ppo)
    assert one_step(ppo, f"algorithm.logs_sampling={logs_sampling}", "log.samples=4") == (whole, every[:4])


def test_a_role_that_was_not_asked_for_is_named_with_the_fix(ppo):
    run = tiny.session(*ppo, "algorithm=samples-and-scores")
    assert not hasattr(run, "teacher")
    with pytest.raises(UserError, match="Add 'reference' to its sections"):
        _ = run.reference
