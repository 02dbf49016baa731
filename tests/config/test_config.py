"""Composition, experiment files and the messages for mistakes."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import tiny

from alignlib import Run, UserError, compose, register
from alignlib.config.compose.request import SHIPPED, Request
from alignlib.planning.dry_run import checked

PRESETS = [f"{file.parent.name}={file.stem}" for file in sorted(SHIPPED.glob("*/*.yaml"))]
NEEDS = {"reward=model": ["reward_model=gpt2"], "reward=function": ["reward.target=module:name"]}
NEEDS |= {f"loss={name}": ["algorithm=dpo"] for name in ("sigmoid", "hinge", "ipo", "simpo", "orpo")}
NEEDS |= {f"loss={name}": ["algorithm=reward-model"] for name in ("bradley-terry", "log-exp")}
NEEDS |= {preset: ["algorithm=kd"] for preset in PRESETS if re.fullmatch("loss=(.*-kl|jsd|tvd)", preset)}
NEEDS |= {f"loss={name}": ["algorithm=grpo"] for name in ("grpo", "dr-grpo", "dapo", "gspo")}
NEEDS |= {
    "loss=rloo": ["algorithm=rloo"],
    "reward=regex": ["reward.pattern=a"],
    "reward=classifier": ["reward.path=a/b"],
}
NEEDS |= {"reward=http": ["reward.url=http://127.0.0.1:8000"], "reward=mix": ["reward.parts.length.weight=1"]}
NEEDS |= {"loss=kto": ["algorithm=kto"], "buffer=replay": ["algorithm=distillm"]}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_shipped_preset_composes(preset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for stage in ("student", "teacher"):
        write(tmp_path / "runs/dolly-gpt2" / stage / "model/config.json", "{}")
    for stage in ("sft", "reward-model"):
        write(tmp_path / "runs/deepspeed-chat" / stage / "model/config.json", "{}")
    assert compose([preset, *NEEDS.get(preset, [])]).model.path


def test_every_built_in_component_is_registered_in_a_fresh_process():
    cases = [[preset, *NEEDS.get(preset, [])] for preset in PRESETS if not preset.startswith(("model", "experiment"))]
    result = tiny.command(f"import alignlib; list(map(alignlib.compose, {cases}))", launcher=[sys.executable, "-c"])
    assert (result.returncode, result.stderr) == (0, "")


def test_the_defaults():
    config = compose()
    assert (config.algorithm.name, config.reward.name, config.model.path) == (
        "ppo",
        "sentiment",
        "distilbert/distilgpt2",
    )
    assert (config.algorithm.kl.coef, config.algorithm.score.clip, config.critic_optimizer.lr) == (0.1, 5, 5e-6)
    assert (config.sampling.top_k, config.sampling.top_p) == (0, 1)


def test_the_demos_settings_go_with_its_data():
    assert compose().optimizer.lr == 5e-5
    assert compose(["optimizer.lr=1e-6"]).optimizer.lr == 1e-6
    assert compose(["data.path=team/prompts"]).optimizer.lr == 9.65e-6


def test_a_model_preset_changes_the_path_alone():
    config = compose(["algorithm=ppo", "parallel=zero3", "model=opt-1.3b"])
    assert config == compose(["parallel=zero3", "model.path=facebook/opt-1.3b"])


def test_roles_share_the_model_presets_but_not_their_values():
    config = compose(["critic=opt-350m", "reference=gpt2", "reference.revision=v2"])
    assert (config.critic.path, config.reference.path) == ("facebook/opt-350m", "openai-community/gpt2")
    assert (config.model.path, config.model.revision) == ("distilbert/distilgpt2", None)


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


@pytest.mark.parametrize(
    "text",
    [
        "model: gpt2\nparallel: zero3\noptimizer: {lr: 1e-4}",
        "\ufeffmodel: gpt2\r\nparallel: zero3\r\noptimizer.lr: 1e-4\r\n",
        "# @package _global_\ndefaults:\n- override /model: gpt2\n- override /parallel: zero3\noptimizer:\n  lr: 1e-4",
    ],
)
def test_an_experiment_file_equals_the_command_line(text, tmp_path):
    expected = compose(["model=gpt2", "parallel=zero3", "optimizer.lr=1e-4"])
    assert compose([write(tmp_path / "experiment" / "mine.yaml", text)]) == expected
    assert compose(["experiment=mine"], config_dir=tmp_path) == expected


def test_the_command_line_beats_the_file(tmp_path):
    file = write(
        tmp_path / "a.yaml",
        "{model: {path: a/b}, parallel: {zero_stage: 1, devices: 2}, seed: 3, reward: {name: function, target: 'a:b'}}",
    )
    config = compose([file, "model=gpt2", "parallel=zero3", "seed=4", "reward=sentiment"])
    assert (config.model.path, config.seed, config.reward.name) == ("openai-community/gpt2", 4, "sentiment")
    assert (config.parallel.zero_stage, config.parallel.devices) == (3, 2)


def test_a_teams_folder_has_its_own_presets_bases_and_paths(tmp_path):
    write(tmp_path / "model" / "gpt2.yaml", "path: team/gpt2")
    write(tmp_path / "prompts.txt", "a")
    write(tmp_path / "score.py", "")
    write(tmp_path / "base.yaml", "seed: 1\ntrain: {epochs: 2}\ndata: {path: prompts.txt}")
    text = "defaults: [base, {model: gpt2}, {reward: function}]\nseed: 2\nreward: {target: 'score.py:f'}"
    config = compose([write(tmp_path / "a.yaml", text)])
    assert (config.model.path, config.seed, config.train.epochs) == ("team/gpt2", 2, 2)
    assert (config.data.path, config.reward.target) == (f"{tmp_path}/prompts.txt", f"{tmp_path}/score.py:f")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer:\n  learning_rte: 1", "Did you mean optimizer.lr?"),
        ("seed: 1\ntrain: [", "a.yaml, line"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("- 1", "not a list"),
        ("", "is empty"),
        ("defaults: [a]", "includes itself"),
        ("defaults: [{modle: gpt2}]", "Did you mean model?"),
    ],
)
def test_a_mistake_in_a_file(text, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        compose([write(tmp_path / "a.yaml", text)])


def test_a_number_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("RATE", "0.001")
    assert compose(["optimizer.lr=${oc.env:RATE}"]) == compose(["optimizer.lr=1e-3"])


def test_interpolations_see_the_defaults():
    assert compose(["critic_optimizer.eps=${optimizer.clip_norm}"]).critic_optimizer.eps == 1


def test_a_path_with_odd_characters_needs_no_quotes(tmp_path):
    path = write(tmp_path / "café (2).txt", "a")
    assert compose([f"data.path={path}"]).data.path == path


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


@pytest.mark.parametrize("file", sorted((SHIPPED.parent / "examples").glob("*.yaml")), ids=lambda file: file.stem)
def test_every_stage_of_every_example_composes(file):
    request = Request.parse([str(file)])
    assert len(checked(request)) == len(request.by_stage())


@pytest.mark.parametrize(
    "preset",
    [preset for preset in PRESETS if preset.startswith(("algorithm", "loss", "buffer", "reward", "optimizer"))],
)
def test_the_docs_list_every_key(preset):
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    reference = "".join(page.read_text() for page in pages if page.stem != "reference")

    def keys(tree, prefix=""):
        for key, value in tree.items():
            yield from keys(value, f"{prefix}{key}.") if hasattr(value, "items") and value else [f"{prefix}{key}"]

    own = [
        key
        for key in keys(compose([preset, *NEEDS.get(preset, [])]))
        if not key.startswith(("critic", "reference", "teacher", "reward_model", "reward.parts."))
        and not key.endswith(".name")
    ]
    assert [key for key in own if f"`{key}`" not in reference] == []
