"""Worked numbers for the formulas that MiniLLM, DistiLLM and DistiLLM-2 keep in their trainers."""

import pytest
from support.worked import near
from torch import tensor

from alignlib.core.batch import Batch
from alignlib.losses import divergences as d
from alignlib.losses.base import Logits
from alignlib.trainers.distillm import DistiLLM
from alignlib.trainers.distillm2 import DistiLLM2
from alignlib.trainers.minillm import MiniLLM

P, Q = tensor([[0.7, 0.2, 0.1]]).log(), tensor([[0.4, 0.4, 0.2]]).log()


def test_minillm_gives_the_worked_importance_weight_and_reward():
    teacher, sampler = tensor(0.7).log(), tensor(0.4).log()
    weight = (sampler - d.mixture(teacher, sampler, MiniLLM().teacher_mix)).exp()
    assert [weight.item(), MiniLLM().rewards(teacher, sampler).item()] == near([0.869565, 1.119232])
    assert (d.mixture(teacher, sampler, 0), MiniLLM(reward_clip=1).rewards(teacher, sampler)) == (sampler, 1)


def test_distillms_threshold_and_choice_of_rows_follow_the_worked_schedule():
    trainer, thresholds = DistiLLM(), []
    trainer.adapt(2)
    for loss in (1.8, 2.05, 2.15, 2.2, 2.3):
        trainer.adapt(loss)
        thresholds.append(trainer.phi)
    assert thresholds == near([0, 0, 0.1, 0.1, 0.2])
    choose = DistiLLM(threshold=0.4).choose
    assert [choose(u, 0.25, full=True) for u in (0.2, 0.35, 0.5)] == ["sample", "replay", "gold"]
    assert choose(0.35, 0.25, full=False) == "sample"
    others = [DistiLLM(threshold=0.4, replay_ratio=kind).choose for kind in ("constant", "increasing")]
    assert [each(0.15, 0.25, full=True) for each in others] == ["sample", "replay"]


@pytest.mark.parametrize(("b", "expected"), [(1, 0.300927), (1.5, 0.302841)])
def test_distillm2_gives_the_worked_loss_and_skew(b, expected):
    per_token = {"by_student": tensor([False, True]), "alpha": tensor([0.1, 0.1]), "weight": tensor([2.0 - b, b])}
    logits = Logits(Q.repeat(2, 1), P.repeat(2, 1), tensor([0, 0]), slice(2))
    assert DistiLLM2().per_token(Batch([], per_token=per_token), logits)["loss"].sum().item() == near(expected)
    assert DistiLLM2().skew(tensor(0.2), tensor(0.19)).item() == near(0.052681)
