"""Worked numbers for distillation and its metrics."""

import pytest
import torch
from torch import tensor

from alignlib.buffers.replay import ReplayBuffer
from alignlib.core import text
from alignlib.core.batch import Batch, Row
from alignlib.evaluation.metrics import excess
from alignlib.losses import divergences as d
from alignlib.losses.advantages import discounted_returns
from alignlib.losses.base import Logits
from alignlib.losses.distillation import Distillation
from alignlib.models import head
from alignlib.models.distillation import View, compare
from alignlib.models.head import Head, LogitTransform
from alignlib.trainers.distillm import DistiLLM
from alignlib.trainers.distillm2 import DistiLLM2
from alignlib.trainers.minillm import MiniLLM

P, Q = tensor([[0.7, 0.2, 0.1]]).log(), tensor([[0.4, 0.4, 0.2]]).log()


def kl(a, b):
    return (a * (a / b).log()).sum(-1)


NAIVE = [
    (d.ForwardKL(), kl),
    (d.ReverseKL(), lambda p, q: kl(q, p)),
    (d.SymmetricKL(0.3), lambda p, q: 0.7 * kl(p, q) + 0.3 * kl(q, p)),
    (d.JensenShannon(0.3), lambda p, q: 0.3 * kl(p, 0.3 * p + 0.7 * q) + 0.7 * kl(q, 0.3 * p + 0.7 * q)),
    (d.TotalVariation(), lambda p, q: (p - q).abs().sum(-1) / 2),
    (d.SkewKL(), lambda p, q: kl(p, 0.1 * p + 0.9 * q)),
    (d.SkewReverseKL(), lambda p, q: kl(q, 0.1 * q + 0.9 * p)),
]


def near(value):
    return pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(
    ("divergence", "expected"),
    [
        (d.ForwardKL(), 0.183787),
        (d.ReverseKL(), 0.192042),
        (d.SymmetricKL(), 0.187914),
        (d.JensenShannon(), 0.046201),
        (d.JensenShannon(0.1), 0.016518),
        (d.JensenShannon(0), 0.183787),
        (d.JensenShannon(1), 0.192042),
        (d.TotalVariation(), 0.3),
        (d.SkewKL(), 0.148550),
        (d.SkewReverseKL(), 0.152377),
    ],
)
def test_divergences(divergence, expected):
    assert (divergence(P, Q).item(), divergence(P, P).item()) == (near(expected), near(0))


def test_forward_and_reverse_are_not_swapped():
    p, q = tensor([0.9, 0.1]).log(), tensor([0.5, 0.5]).log()
    values = [each(p, q).item() for each in (d.ForwardKL(), d.ReverseKL(), d.SkewKL(), d.SkewReverseKL())]
    assert values == near([0.368064, 0.510826, 0.307137, 0.365321])


@pytest.mark.parametrize("divergence", [*(each for each, _ in NAIVE), d.SkewKL(0), d.SkewReverseKL(1)])
@pytest.mark.parametrize("teacher", [[200.0, 0], [0, 200.0]])
def test_extreme_logits_give_finite_gradients(divergence, teacher):
    student = tensor([200.0, 0], requires_grad=True)
    divergence(tensor(teacher).log_softmax(-1), student.log_softmax(-1)).backward()
    assert student.grad.isfinite().all()


def test_temperature_and_ratio():
    logits = Logits(Q, P, tensor([0]), slice(1))
    assert Distillation(d.ForwardKL(), temperature=2).per_token(logits)["loss"].item() == near(0.194466)
    assert Distillation(d.ForwardKL(), ratio=0.5).per_token(logits)["loss"].item() == near(0.550039)


@pytest.mark.parametrize(("divergence", "naive"), NAIVE)
def test_a_chunked_divergence_equals_a_naive_one_in_value_and_gradient(divergence, naive, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2 * 3 * 12)  # three positions at a time
    torch.manual_seed(0)
    mine = [torch.randn(shape, requires_grad=True) for shape in ((8, 5), (12, 5), (12,))]
    theirs, targets = (torch.randn(8, 6), torch.randn(14, 6)), torch.randint(10, (8,))
    student = View(mine[0], Head(*mine[1:], LogitTransform(0.5, cap=3.0), width=10))
    teacher = View(theirs[0], Head(theirs[1], None, LogitTransform(), width=10))
    chunked = compare(student, teacher, targets, Distillation(divergence, 0.7, 2.0).per_token)["loss"]

    logits = 3 * (0.5 * (mine[0] @ mine[1].T + mine[2]) / 3).tanh()[:, :10]
    p, q = ((each / 2).softmax(-1) for each in ((theirs[0] @ theirs[1].T)[:, :10], logits))
    plain = 0.3 * torch.nn.functional.cross_entropy(logits, targets, reduction="sum") + 0.7 * 4 * naive(p, q).sum()
    torch.testing.assert_close(*([loss, *torch.autograd.grad(0.3 * loss, mine)] for loss in (chunked, plain)))


def test_minillm_returns_are_discounted_from_the_current_token():
    def returns(gamma, normalised, lengths=(3,)):
        return discounted_returns(torch.ones(sum(lengths)), lengths, gamma, normalised).tolist()

    assert (returns(0.9, False), returns(0.9, True)) == (near([2.71, 1.9, 1]), near([0.903333, 0.95, 1]))
    assert (returns(0.5, False), returns(0.5, True)) == (near([1.75, 1.5, 1]), near([0.583333, 0.75, 1]))
    beside_a_long_row = returns(0.5, False, (3, 2000))
    assert beside_a_long_row[:4] == near([1.75, 1.5, 1, 2])


def test_minillm_weight_and_reward():
    log_q = tensor(0.4).log()
    log_sampled, reward = MiniLLM().sampled_and_rewards(tensor(0.7).log(), log_q)
    assert [(log_q - log_sampled).exp().item(), reward.item()] == near([0.869565, 1.119232])
    assert MiniLLM(reward_clip=1, teacher_mix=0).sampled_and_rewards(tensor(0.7).log(), log_q) == (log_q, 1)


def test_distillms_schedule():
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


def test_the_replay_buffer_forgets_the_oldest_and_draws_without_replacement():
    buffer = ReplayBuffer(capacity=4)
    buffer.add(Batch([Row([at], [1]) for at in range(6)]))
    assert buffer.full
    assert sorted(row.prompt[0] for row in buffer.draw(4, (0,)).rows) == [2, 3, 4, 5]


@pytest.mark.parametrize(("b", "expected"), [(1, 0.300927), (1.5, 0.302841)])
def test_distillm2(b, expected):
    per_token = {"by_student": tensor([False, True]), "alpha": tensor([0.1, 0.1]), "weight": tensor([2.0 - b, b])}
    logits = Logits(Q.repeat(2, 1), P.repeat(2, 1), tensor([0, 0]), slice(2))
    assert DistiLLM2().per_token(Batch([], per_token=per_token), logits)["loss"].sum().item() == near(expected)
    assert DistiLLM2().skew(tensor(0.2), tensor(0.19)).item() == near(0.052681)


def test_measures_of_text():
    assert text.rouge_l("The cats sat down.", ["a dog", "the cat sat on the mat"]) == near(60)
    assert [text.exact_match("The cat!", [each]) for each in ("the  cat", "cat")] == [100, 0]
    assert [text.distinct(["a b a b", "a b"], n) for n in (1, 2, 5)] == near([1 / 3, 0.5, 0])
    assert list(map(text.rouge_can_read, ["café 1", "你好", "?"])) == [True, False, False]
    assert excess(3, 2) == 50
