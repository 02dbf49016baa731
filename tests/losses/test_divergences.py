"""The divergences and the distillation loss, against worked numbers and naive formulas."""

import pytest
import torch
from support.worked import near
from torch import tensor

from alignlib.losses import divergences as d
from alignlib.losses.base import Logits
from alignlib.losses.distillation import Distillation
from alignlib.models import head
from alignlib.models.distillation import View, compare
from alignlib.models.head import Head, LogitTransform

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
def test_each_divergence_gives_its_worked_value_and_0_for_equal_models(divergence, expected):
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


def test_the_temperature_scales_the_divergence_and_the_ratio_mixes_in_the_cross_entropy():
    logits = Logits(Q, P, tensor([0]), slice(1))
    assert Distillation(d.ForwardKL(), temperature=2).per_token(logits)["loss"].item() == near(0.194466)
    assert Distillation(d.ForwardKL(), ratio=0.5).per_token(logits)["loss"].item() == near(0.550039)


@pytest.mark.parametrize(("divergence", "naive"), NAIVE)
def test_a_chunked_divergence_equals_a_naive_one_in_value_and_gradient(divergence, naive, monkeypatch):
    monkeypatch.setattr(head, "chunking", lambda *_: head.Chunking(rows=5, kept=1, loss_rows=2))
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
