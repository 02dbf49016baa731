"""Building a config: its values, and the messages for mistakes."""

import re
import sys
from dataclasses import dataclass

import pytest
from support import tiny

from alignlib import Run, UserError, compose, register


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.learning_rte=1", "optimizer.learning_rte is not a key. Did you mean optimizer.lr?"),
        ("+optimizer.learning_rte=1", "Did you mean optimizer.lr?"),
        ("++algorithm.kl.coeff=1", "Did you mean algorithm.kl.coef?"),
        ("algorithm.kl_coef=1", "Did you mean algorithm.kl.coef?"),
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("batch_size=1", "train.batch_size"),
        ("sed=1", "Did you mean seed?"),
        ("optimizer.betas={a:1}", "optimizer.betas={'a': 1}: it must be a valid tuple."),
        ("+loss.typo=1", "The keys here are: name, epsilon."),
        ("algorithm=pop", "Did you mean ppo?"),
        ("algorithm.name=pop", "Did you mean ppo?"),
        ("parallel=zero4", "Did you mean zero"),
        ("model=opt1.3B", "Did you mean opt-1.3b?"),
        ("model=facebook/opt-1.3b", "use model.path=facebook/opt-1.3b"),
        ("experiment=demo", "Did you mean demo-"),
        ("optimizer.schedule=cosin", "Did you mean cosine?"),
        ("optimizer.lr=-1", "optimizer.lr=-1: it must be greater than or equal to 0"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("train.batch_size=many", "train.batch_size=many: it must be a valid integer"),
        ("train.batch_size=true", "train.batch_size=True"),
        ("parallel.gather_for_sampling=maybe", "it must be a valid boolean or be 'auto'."),
        ("train=3", "train is a section"),
        ("optimizer.lr=1,2", "Add -m"),
        ("optimizer.lr=${nowhere}", "optimizer.lr: Interpolation key 'nowhere' not found"),
        ("reward=function", "reward.target needs a value"),
        ("reward=function reward.target=missing.py:f", "reward.target: there is no file missing.py"),
        ("reward=model", "reward_model.path needs a value"),
        ("reward_model=gpt2", "add reward=model"),
        ("algorithm.kl.target=3", "algorithm.kl.controller=adaptive"),
        ("parallel=single parallel.devices=2", "use parallel=zero2"),
        ("data.path=missing.jsonl", "data.path: there is no file or folder missing.jsonl"),
        ("model.path=/no/such/folder", "model.path: there is no folder"),
        ("algorithm=dpo loss=ppo-clip", "does not suit this algorithm. Choose from: hinge, ipo, orpo"),
        ("algorithm=reward-model loss=hinge loss.beta=1", "loss.beta is not a key"),
        ("algorithm=sft sampling.top_k=3", "sampling is not used with algorithm=sft"),
        ("algorithm=dpo loss=simpo reference=gpt2", "reference is not used with algorithm=dpo and loss=simpo"),
        ("algorithm=dpo loss=orpo algorithm.precompute=true", "needs no reference"),
        ("algorithm=dpo loss.label_smoothing=0.5", "less than 0.5"),
        ("algorithm=lm data.too_long=cut", "trained in blocks"),
        ("data.template=alpacca", "Did you mean alpaca?"),
        ("data.template=ours.jinja", "data.template: there is no file ours.jinja"),
        ("data.columns.response=a", "Did you mean data.columns.completion?"),
        ("data.streaming=true", "needs train.max_steps"),
        ("data.share=rl", "Set data.shares"),
        ("data=dolly data.sources=[a/b]", "takes the place of data.path"),
        ("data.sources=[missing.jsonl]", "data.sources.0.path: there is no file or folder missing.jsonl"),
        ("data.sources=[{path:a/b,wieght:1}]", "data.sources.0.wieght is not a key"),
        ("data.sources=[{path:a/b,weight:1},a/c]", "every entry of data.sources a weight"),
        ("missing.yaml", "missing.yaml cannot be read"),
        ("ppo", "neither KEY=VALUE nor an experiment file"),
    ],
)
def test_a_mistake_is_named_with_its_fix(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(arguments.split())


def test_all_wrong_values_are_listed_at_once():
    with pytest.raises(UserError, match=r"(?s)algorithm\.lam.*sampling\.top_p"):
        compose(["algorithm.lam=2", "sampling.top_p=0"])


def test_a_config_changed_in_python_is_checked_again():
    config = compose()
    config.optimizer.learning_rte = 1
    with pytest.raises(UserError, match=r"optimizer\.lr"):
        Run(config)


@pytest.mark.parametrize("arguments", [["optimizer.learning_rte=1"], ["--help"], ["-m", "optimizer.lr=1,-1"]])
def test_mistakes_and_help_need_no_heavy_library(arguments, tmp_path):
    result = tiny.command(*arguments, launcher=[sys.executable, "-X", "importtime", "-m", "alignlib"], cwd=tmp_path)
    assert not re.search(r"\| +(torch|transformers|datasets|deepspeed)\b", result.stderr)
    assert result.returncode == (0 if "--help" in arguments else 2)
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_number_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("RATE", "0.001")
    assert compose(["optimizer.lr=${oc.env:RATE}"]) == compose(["optimizer.lr=1e-3"])


def test_interpolations_see_the_defaults():
    assert compose(["critic_optimizer.eps=${optimizer.clip_norm}"]).critic_optimizer.eps == 1


def test_a_registered_loss_is_chosen_by_name_with_its_fields_as_keys(ppo):
    @register("loss", "scaled-reinforce")
    @dataclass
    class Reinforce:
        scale: float = 1.0

        def __call__(self, outputs, batch):
            return {"loss": batch.token_mean(-self.scale * batch["advantages"] * outputs.log_probs)}

    norms = [
        tiny.take_step(tiny.session(*ppo, "algorithm.value_coef=0", *arguments), 1)["grad_norm"]
        for arguments in ([], ["loss=scaled-reinforce", "loss.scale=3"])
    ]
    assert norms[1] == pytest.approx(3 * norms[0], rel=1e-4)  # at ratio 1, PPO's gradient is REINFORCE's
    with pytest.raises(UserError, match=r"loss\.epsilon is not a key"):
        compose(["loss=scaled-reinforce", "loss.epsilon=0.1"])
