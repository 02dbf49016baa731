"""One step of each against a naive version on transformers' own model."""

from types import SimpleNamespace

import pytest
import torch
from support import tiny
from torch.testing import assert_close

from alignlib.core.batch import Batch, Row
from alignlib.losses.group import CISPO

SGD = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.clip_norm=0", "optimizer.momentum=0"]


@pytest.fixture
def start(model, prompts_file):
    """A run before its first step, and that step's groups of (score, row), the best first."""

    def started(*arguments):
        sizes = ["train.batch_size=7", "train.max_steps=2", "sampling.max_new_tokens=6", "algorithm.group_size=4"]
        run = tiny.session(f"model.path={model('llama')}", f"data.path={prompts_file}", *sizes, *SGD, *arguments)
        run.begin("train", 1)
        rollout = run.score(run.policy.sample(run.plan.data.batch(1, 7).repeated(4)))
        scored = list(zip(rollout["scores"].tolist(), rollout.rows, strict=True))
        return run, [sorted(scored[at : at + 4], key=lambda each: -each[0]) for at in range(0, len(scored), 4)]

    return started


def log_probs(plain, row):
    return tiny.at_targets(tiny.plain_log_probs(plain, row), row)


def assert_stepped_alike(run, plain, loss, rows):
    assert tiny.take_step(run, 1)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    loss.backward()
    with torch.no_grad():
        before = torch.cat([log_probs(plain, row) for row in rows])
        for weight in plain.parameters():
            weight -= 0.1 * weight.grad
        after = torch.cat([log_probs(plain, row) for row in rows])
    assert (after - before).abs().max() > 0.01
    assert_close(run.policy.log_probs(Batch(rows)), after, atol=1e-4, rtol=0)


def test_online_dpo_prefers_the_best_response_to_the_worst(start, model):
    run, groups = start("algorithm=online-dpo", *tiny.reward("vowels"), "loss.beta=0.5")
    plain = tiny.plain_model(model("llama"))
    pairs = [(group[0][1], group[-1][1]) for group in groups if group[0][0] > group[-1][0]]
    margins = torch.stack([log_probs(plain, best).sum() - log_probs(plain, worst).sum() for best, worst in pairs])
    loss = -torch.nn.functional.logsigmoid(0.5 * (margins - margins.detach())).mean()
    assert_stepped_alike(run, plain, loss, [best for best, _ in pairs])


def test_rft_imitates_the_best_responses_that_pass(start, model):
    run, groups = start("algorithm=rft", *tiny.reward("vowels"), "algorithm.keep=2", "algorithm.min_score=0.35")
    plain = tiny.plain_model(model("llama"))
    kept = [row for group in groups for score, row in group[:2] if score >= 0.35]
    assert 2 < len(kept) < 14
    assert_stepped_alike(run, plain, -torch.cat([log_probs(plain, row) for row in kept]).mean(), kept)


@pytest.mark.parametrize("algorithm", ["online-dpo", "rft"])
def test_tied_responses_teach_nothing(algorithm, start):
    run, groups = start(f"algorithm={algorithm}", *tiny.reward("constant"))
    rows = Batch([row for _, row in groups[0]])
    before = run.policy.log_probs(rows)
    assert "loss" not in tiny.take_step(run, 1)
    assert torch.equal(run.policy.log_probs(rows), before)


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    ratios = torch.tensor([0.5, 1.0, 3.0])
    log_probs = (ratios.log() - 2).requires_grad_()
    batch = Batch([Row([1], [3, 4, 5])]).with_tokens(old_log_probs=torch.full([3], -2.0))
    terms = CISPO(epsilon_high=1.0)(
        SimpleNamespace(log_probs=log_probs), batch.with_rows(advantages=torch.tensor([3.0]))
    )
    terms["loss"].backward()
    assert_close(log_probs.grad, -torch.tensor([0.5, 1.0, 2.0]))
    assert terms["clip_fraction"] == pytest.approx(1 / 3)
