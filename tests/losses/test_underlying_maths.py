"""Worked numbers for what the losses rest on: means, the head, sampling, schedules, replay and measures of text."""

import math

import pytest
import torch
from support.worked import batch_of, near
from torch import tensor

from alignlib.buffers.replay import ReplayBuffer
from alignlib.core import text
from alignlib.core.batch import Batch, Row
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.evaluation.metrics import excess
from alignlib.generation.sampler import draw
from alignlib.models.head import Head, LogitTransform


@pytest.mark.parametrize(("temperature", "expected"), [(0.5, -0.018150), (1.0, -0.126928)])
def test_log_probs_are_taken_at_the_temperature(temperature, expected):
    head = Head(tensor([[2.0], [0.0]]), None, LogitTransform().tempered(temperature))
    assert head.log_probs(torch.ones(1, 1), tensor([0])).item() == near(expected)


def test_a_mean_is_over_the_whole_step_however_it_is_split():
    batch = batch_of(100, 900).with_tokens(loss=tensor([2.0] * 100 + [0.5] * 900))
    parts = [batch.part([index], torch.device("cpu")) for index in (0, 1)]
    assert sum(part.token_mean(part["loss"]) for part in parts).item() == near(0.65)
    assert batch.select([0]).token_mean(batch.select([0])["loss"]).item() == 2
    assert Batch([]).token_mean(tensor([])).item() == 0


def test_half_precision_is_summed_in_fp32():
    values = tensor([1.0] * 1000 + [2.0], dtype=torch.bfloat16)  # bf16 would round their sum to 1000, and mean to 1
    assert batch_of(1001).token_mean(values).item() == near(1002 / 1001)
    assert batch_of(*[1] * 1001).row_mean(values).item() == near(1002 / 1001)
    assert batch_of(1001).row_sums(values).item() == 1002


def test_a_half_precision_head_gives_log_probs_in_fp32():
    head = Head(torch.ones(3, 2, dtype=torch.bfloat16), None, LogitTransform())
    log_probs = head.log_probs(torch.ones(1, 2, dtype=torch.bfloat16), tensor([0]))
    assert log_probs.dtype == torch.float32
    assert log_probs.item() == near(-math.log(3))


def frequencies(probs, top_k=0, top_p=1.0):
    uniforms = (torch.arange(10_000) + 0.5) / 10_000
    return draw(tensor(probs).expand(10_000, -1), uniforms, top_k, top_p).bincount(minlength=len(probs)) / 10_000


def test_filtering_biases_the_sampled_kl():
    log_ratio = (tensor([0.4, 0.3, 0.3]) / tensor([0.8, 0.1, 0.1])).log()
    assert frequencies([0.4, 0.3, 0.3]) @ log_ratio == near(0.381909)
    assert frequencies([0.4, 0.3, 0.3], top_k=1) @ log_ratio == near(-0.693147)


def test_top_p_keeps_the_smallest_set_that_reaches_it():
    assert frequencies([0.1, 0.5, 0.3, 0.1], top_p=0.7).tolist() == near([0, 0.625, 0.375, 0])
    assert frequencies([0.1, 0.5, 0.3, 0.1], top_k=2, top_p=0.6).tolist() == [0, 1, 0, 0]


def test_an_impossible_token_is_never_drawn():
    probs = tensor([[0.0, 0.5, 0.5, 0.0]]).expand(2, -1)
    assert draw(probs, tensor([0.0, 1 - 2**-24]), 0, 1.0).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("name", "halfway"), [("linear", 0.55), ("cosine", 0.55), ("noam", 0.1 + 0.9 * 0.5**0.5), ("exponential", 0.1**0.5)]
)
def test_a_schedule_warms_up_and_decays_to_its_floor(name, halfway):
    share = OptimizerSettings(lr=1, min_lr=0.1, schedule=name, warmup_steps=2).shares(12)
    assert list(map(share, (0, 1, 2, 7, 12))) == near([0, 0.5, 1, halfway, 0.1])


def test_the_replay_buffer_forgets_the_oldest_and_draws_without_replacement():
    buffer = ReplayBuffer(capacity=4)
    buffer.add(Batch([Row([at], [1]) for at in range(6)]))
    assert buffer.full
    assert sorted(row.prompt[0] for row in buffer.draw(4, (0,)).rows) == [2, 3, 4, 5]


def test_the_measures_of_text_give_their_worked_values():
    assert text.rouge_l("The cats sat down.", ["a dog", "the cat sat on the mat"]) == near(60)
    assert [text.exact_match("The cat!", [each]) for each in ("the  cat", "cat")] == [100, 0]
    assert [text.distinct(["a b a b", "a b"], n) for n in (1, 2, 5)] == near([1 / 3, 0.5, 0])
    assert list(map(text.rouge_can_read, ["café 1", "你好", "?"])) == [True, False, False]
    assert excess(3, 2) == 50
