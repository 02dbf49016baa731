"""The registered optimizers and schedules."""

import math
import re

import pytest
import torch
import transformers
from support import tiny
from support.worked import near
from torch.testing import assert_close

from alignlib import UserError, compose
from alignlib.engines.optimizers import AdamW, OptimizerSettings


class PaperLamb(torch.optim.Optimizer):
    """Algorithm 2 of You et al. (2020), less the bias correction."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                m, v = self.state[weight].get("moments", (0, 0))
                m, v = self.state[weight]["moments"] = 0.9 * m + 0.1 * weight.grad, 0.999 * v + 0.001 * weight.grad**2
                update = m / (v.sqrt() + 1e-6) + group["weight_decay"] * weight
                weight -= group["lr"] * weight.norm() / update.norm() * update


@pytest.mark.parametrize(
    ("arguments", "build"),
    [
        ("optimizer=sgd optimizer.momentum=0.5", lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.5)),
        (
            "optimizer=adafactor",
            lambda groups: transformers.Adafactor(groups, 0.01, scale_parameter=False, relative_step=False),
        ),
        ("optimizer=lamb", lambda groups: PaperLamb(groups, 0.01)),
    ],
)
def test_three_steps_match_a_plain_loop(arguments, build, pairs_file, model):
    common = (
        f"algorithm=sft model.path={model('llama')} data.path={pairs_file} optimizer.lr=0.01 optimizer.weight_decay=0.1"
    )
    run, plain = tiny.session(*common.split(), *arguments.split()), tiny.plain_model(model("llama"))
    weights = list(plain.parameters())
    optimizer = build([{"params": [w for w in weights if w.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)])
    for step in (1, 2, 3):
        tiny.take_step(run, step)
        rows = run.plan.data.batch(step, 16).rows
        (-torch.cat([tiny.at_targets(tiny.plain_log_probs(plain, row), row) for row in rows]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(run.policy.engine.network.model.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["adafactor", "lamb"])
def test_an_optimizer_that_shards_would_make_wrong_is_refused(name, pairs_file, model):
    with pytest.raises(UserError, match=f"optimizer={name} needs each weight whole.*ZeRO-1.*parallel=zero0"):
        tiny.session(
            "algorithm=sft", f"model.path={model()}", f"data.path={pairs_file}", f"optimizer={name}", "parallel=zero1"
        )


@pytest.mark.parametrize(
    ("name", "options", "at_a_quarter"),
    [
        ("linear", {}, 0.75),
        ("cosine", {}, (1 + math.cos(math.pi / 4)) / 2),
        ("cosine_with_restarts", {"cycles": 2}, 0.5),
        ("polynomial", {"power": 2}, 0.75**2),
        ("inverse_sqrt", {}, (4 / 9) ** 0.5),
    ],
)
def test_a_schedule_warms_up_from_zero_and_decays_to_its_floor(name, options, at_a_quarter):
    share = AdamW(lr=1, min_lr=0.2, warmup_steps=4, schedule=name, schedule_options=options).shares(24)
    assert [share(done) for done in (0, 2, 4, 9)] == pytest.approx([0, 0.5, 1, 0.2 + 0.8 * at_a_quarter])
    assert share(24) == pytest.approx(0.2) or name == "inverse_sqrt"


def test_warmup_ratio_is_a_share_of_the_updates():
    by_ratio, by_steps = (AdamW(schedule="cosine", **own) for own in ({"warmup_ratio": 0.07}, {"warmup_steps": 7}))
    assert list(map(by_ratio.shares(100), range(100))) == list(map(by_steps.shares(100), range(100)))


def test_decay_steps_end_a_decay_before_the_run():
    share = AdamW(lr=1, min_lr=0.2, schedule="cosine", decay_steps=10).shares(100)
    assert [share(done) for done in (5, 10, 20)] == pytest.approx([0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer=sgd optimizer.eps=1", "optimizer.eps is not a key"),
        (
            "optimizer.schedule=cosine optimizer.schedule_options.power=2",
            "optimizer.schedule_options.power is not a key",
        ),
        ("critic=gpt2 critic_optimizer.min_lr=1e-7", "critic_optimizer.min_lr and"),
    ],
)
def test_a_key_without_effect_is_refused(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(arguments.split())


@pytest.mark.parametrize(
    ("name", "halfway"), [("linear", 0.55), ("cosine", 0.55), ("noam", 0.1 + 0.9 * 0.5**0.5), ("exponential", 0.1**0.5)]
)
def test_a_schedule_warms_up_and_decays_to_its_floor(name, halfway):
    share = OptimizerSettings(lr=1, min_lr=0.1, schedule=name, warmup_steps=2).shares(12)
    assert list(map(share, (0, 1, 2, 7, 12))) == near([0, 0.5, 1, halfway, 0.1])
