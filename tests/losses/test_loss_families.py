"""A user's loss works from its family's base class or from none, and one that cannot work is refused."""

import math
from dataclasses import dataclass, make_dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import tiny

import alignlib
from alignlib import Batch, Problem, Row, UserError
from alignlib.core.registry import registered
from alignlib.losses.preference import Sigmoid
from alignlib.losses.ranking import BradleyTerry


def reinforce(self, outputs, batch):
    advantages = batch["advantages"]
    per_token = advantages if "advantages" in batch.per_token else batch.spread(advantages)
    return {"loss": batch.token_mean(-per_token * (outputs.log_probs - batch["old_log_probs"]).exp())}


def forward_kl(self, log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def unpaired(self, outputs, batch):
    gain = 0.1 * (batch.row_sums(outputs.log_probs) - batch["reference_log_probs"] - batch["baseline"])
    return {"loss": batch.row_mean(1 - torch.where(batch["label"], gain, -gain).sigmoid())}


def loss_class(base=None, **members):
    return make_dataclass("Mine", [], bases=(base,) if base else (), namespace=members)


GROUP_OPTIONS = {"scale_by_std": True, "ratio": "token", "mask_truncated": False, "resample": 0}
WORKING = {  # the algorithm, the keys that make its built-in loss the same, and the user's loss
    "policy": ("ppo", "", loss_class(alignlib.PolicyLoss, __call__=reinforce)),
    "group": ("grpo", "", loss_class(alignlib.GroupLoss, __call__=reinforce)),
    "leave-one-out": (
        "rloo",
        "loss.beta=0",
        loss_class(
            alignlib.LeaveOneOutLoss,
            __call__=lambda self, outputs, batch: {
                "loss": batch.row_mean(
                    -batch["advantages"] * batch.row_sums(outputs.log_probs - batch["old_log_probs"]).exp()
                )
            },
        ),
    ),
    "unpaired": ("kto", "", loss_class(alignlib.UnpairedLoss, __call__=unpaired)),
    "ranking": ("reward-model", "", loss_class(alignlib.RankingLoss, per_pair=lambda _, d: (-d).exp().log1p())),
    "divergence": ("kd", "", loss_class(alignlib.Divergence, __call__=forward_kl)),
    "duck-typed-policy": ("ppo", "", loss_class(__call__=reinforce)),
    "duck-typed-group": ("grpo", "", loss_class(__call__=reinforce, uses_reference=False, **GROUP_OPTIONS)),
    "duck-typed-divergence": ("kd", "", loss_class(__call__=forward_kl)),
}


@pytest.fixture(scope="module", autouse=True)
def users_losses():
    """Registered for this file alone, since other tests list the losses."""
    with mock.patch.dict(registered("loss")):
        for name, (_, _, loss) in WORKING.items():
            alignlib.register("loss", f"my-{name}")(loss)
        alignlib.register("loss", "my-bare")(loss_class(__call__=reinforce))
        yield


def trainer(algorithm):
    return registered("trainer")[algorithm]()


@pytest.mark.parametrize("name", WORKING)
def test_a_users_loss_trains_as_the_built_in_one_with_the_same_formula(name, ppo, offline, model):
    algorithm, same, loss = WORKING[name]
    trainer(algorithm).check_loss(loss())
    common = ppo if algorithm in ("ppo", "grpo", "rloo") else [*offline, f"model.path={model()}"]
    common = [*common, f"algorithm={algorithm}"]
    if algorithm == "kd":
        common.append(f"teacher.path={model('llama', seed=1)}")
    mine, built_in = (tiny.take_step(tiny.session(*common, *own), 1) for own in ([f"loss=my-{name}"], same.split()))
    assert mine["grad_norm"] > 0.01
    assert [mine["loss"], mine["grad_norm"]] == pytest.approx([built_in["loss"], built_in["grad_norm"]], abs=1e-5)


def test_a_group_loss_that_asks_for_the_reference_gets_its_log_probs(ppo, model):
    @alignlib.register("loss", "my-anchored")
    @dataclass
    class Anchored(alignlib.GroupLoss):
        uses_reference = True

        def __call__(self, outputs, batch):
            return {"loss": batch.row_mean(batch.row_sums(outputs.log_probs - batch["reference_log_probs"]))}

    metrics = tiny.take_step(
        tiny.session(*ppo, "algorithm=grpo", "loss=my-anchored", f"reference.path={model(seed=1)}"), 1
    )
    assert metrics["loss"] == pytest.approx(metrics["kl"], abs=1e-4)
    assert metrics["kl"] > 1


def other_names(self, result, part):
    return {"loss": part.token_mean(-result.log_probs)}


@pytest.mark.parametrize(
    ("algorithm", "loss", "message"),
    [
        ("grpo", loss_class(__call__=reinforce), r"Mine lacks .*resample.* Derive it from alignlib\.GroupLoss"),
        ("rloo", loss_class(__call__=reinforce), r"lacks uses_reference.* alignlib\.LeaveOneOutLoss"),
        ("rloo", loss_class(__call__=reinforce, uses_reference=True), "lacks beta"),
        ("kd", loss_class(__call__=reinforce), r"not a divergence.* alignlib\.Divergence"),
        ("gkd", loss_class(__call__=other_names), "not a divergence"),
        ("distillm", loss_class(alignlib.Divergence, __call__=lambda _, p, q: p - q), r"needs a \[positions\] tensor"),
        ("kd", loss_class(alignlib.Divergence), "must define `__call__`"),
        ("grpo", loss_class(alignlib.GroupLoss), "must define `__call__`"),
        ("dpo", loss_class(alignlib.PreferenceLoss), "must define `per_pair`"),
        ("reward-model", loss_class(per_pair=lambda _, excess: excess), r"two arguments.* alignlib\.RankingLoss"),
        ("minillm-kd", loss_class(__call__=lambda _, outputs: {}), r"two arguments.* alignlib\.PolicyLoss"),
        ("ppo", loss_class(__call__=reinforce, uses_reference=False), "turns the reference off"),
        ("kto", loss_class(__call__=unpaired, uses_reference=False), "turns the reference off"),
    ],
)
def test_a_loss_that_lacks_what_its_trainer_needs_is_refused(algorithm, loss, message):
    with pytest.raises(Problem, match=message) as refusal:
        trainer(algorithm).check_loss(loss())
    assert refusal.value.key == "loss.name"


@pytest.mark.parametrize(("algorithm", "base"), [("grpo", "GroupLoss"), ("kd", "Divergence")])
def test_such_a_loss_is_refused_when_the_config_is_built(algorithm, base):
    with pytest.raises(UserError, match=rf"Derive it from alignlib\.{base}"):
        alignlib.compose([f"algorithm={algorithm}", "loss=my-bare"])


def test_trying_out_a_divergence_leaves_its_state_alone_and_passes_one_that_needs_a_real_vocabulary():
    @dataclass
    class TopK:
        calls: int = 0

        def __call__(self, log_p, log_q):
            self.calls += 1
            kept = log_p.topk(100).indices
            return forward_kl(self, log_p.gather(-1, kept), log_q.gather(-1, kept))

    trainer("kd").check_loss(loss := TopK())
    assert loss.calls == 0


@pytest.mark.parametrize("loss", [Sigmoid(), BradleyTerry()], ids=["preference", "ranking"])
def test_a_loss_on_pairs_refuses_a_batch_that_is_not_grouped_in_pairs(loss):
    outputs = SimpleNamespace(log_probs=torch.zeros(4), scores=torch.zeros(4))
    batch = Batch([Row([1], [3])] * 4).with_rows(reference_log_probs=torch.zeros(4))
    for wrong in (batch, batch.grouped(4)):
        with pytest.raises(UserError, match=r"not grouped in pairs.*batch\.grouped\(2\)"):
            loss(outputs, wrong)
    assert loss(outputs, batch.grouped(2))["loss"].item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("micro_batch_tokens", [40, 4000])
def test_sampled_pairs_train_only_once_they_are_grouped(micro_batch_tokens, offline, model):
    run = tiny.session(
        *offline, "algorithm=dpo", f"model.path={model()}", f"train.micro_batch_tokens={micro_batch_tokens}"
    )
    pairs = run.with_reference(run.policy.sample(run.plan.data.batch(1, 5).side(0).repeated(2)))
    with pytest.raises(UserError, match="not grouped in pairs"):
        run.update(pairs, policy=run.loss)
    assert run.update(pairs.grouped(2), policy=run.loss)["loss"] == pytest.approx(math.log(2), abs=1e-5)
