"""Saving, keeping, damage, changed settings and export."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from support import tiny
from support.experiments import assert_same_run
from support.together import crashed_copy
from torch.testing import assert_close

from alignlib import UserError
from alignlib.cli.main import main
from alignlib.core.batch import Batch, Row
from alignlib.store import checkpoint


@pytest.fixture
def finished(ppo):
    return tiny.train(*ppo, "checkpoint.every=1")


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "logs" not in path.parts)
    return {path: path.read_bytes() for path in files}


def test_the_format_is_safetensors_and_json_in_pieces(ppo, monkeypatch):
    monkeypatch.setattr(checkpoint, "PIECE_BYTES", 20_000)
    folder = tiny.train(*ppo) / "checkpoints" / "step-3"
    manifest, state = (json.loads((folder / name).read_text()) for name in ("manifest.json", "state.json"))
    assert manifest["format_version"] == 1
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *manifest["sha256"]}
    pieces = list(folder.glob("policy-*.safetensors"))
    assert len(pieces) == len(manifest["sha256"]) - 1 > 10
    assert max(piece.stat().st_size for piece in pieces) < 40_000
    keys = {key for piece in pieces for key in safe_open(piece, "pt").keys()}  # noqa: SIM118
    names = state["learners"]["policy"]["shapes"]
    assert keys == {f"{slot}/{name}" for name in names for slot in ("weight", "exp_avg", "exp_avg_sq")}
    assert {"model.transformer.wte.weight", "value_head.bias"} <= names.keys()
    assert (state["step"], state["components"].keys()) == (3, {"algorithm.score", "algorithm.kl"})


def test_the_newest_and_the_best_are_kept(ppo, prompts_file):
    options = ["checkpoint.keep=1", "checkpoint.every=1", "eval.every=1", f"data.eval_path={prompts_file}"]
    folder = tiny.train(*ppo, *options, "train.max_steps=5", "checkpoint.best=eval/kl", "checkpoint.best_is=lowest")
    kl = {line["step"]: line["eval/kl"] for line in tiny.read_lines(folder / "metrics.jsonl")[1:] if "eval/kl" in line}
    best = min(kl, key=kl.get)
    assert best < 5
    assert saved(folder) == [f"step-{best}", "step-5"]
    assert json.loads((folder / "run.json").read_text())["best"]["step"] == best
    with pytest.raises(UserError, match=r"Did you mean eval/kl\?"):
        tiny.train(str(folder / "config.yaml"), "train.max_steps=6", "checkpoint.best=eval/kll")
    tiny.train(str(folder / "config.yaml"), "train.max_steps=6")
    assert f"step-{best}" in saved(folder)


def test_a_wrong_best_metric_is_refused_before_training(ppo, prompts_file):
    with pytest.raises(UserError, match="needs held-out rows"):
        tiny.train(*ppo, "checkpoint.best=eval/reward")
    with pytest.raises(UserError, match=r"Did you mean eval/reward\?"):
        tiny.train(*ppo, "checkpoint.best=reward", f"data.eval_path={prompts_file}")


def test_a_save_cut_short_leaves_the_one_before_and_says_so(ppo, finished, tmp_path, monkeypatch, capsys):
    arguments, publish = (
        [*ppo, "checkpoint.every=1", "checkpoint.keep=1", f"output_dir={tmp_path / 'cut'}"],
        checkpoint.storage.publish,
    )

    def die_at_step_two(unfinished, path):
        if path.name == "step-2":
            monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process cleans nothing up
            raise SystemExit
        publish(unfinished, path)

    monkeypatch.setattr(checkpoint.storage, "publish", die_at_step_two)
    with pytest.raises(SystemExit):
        tiny.train(*arguments)
    monkeypatch.undo()
    assert saved(tmp_path / "cut") == [".step-2", "step-1"]
    with (tmp_path / "cut" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')
    assert_same_run(tiny.train(*arguments), finished, tolerance=0)
    assert "The save of step-2 was cut short" in (shown := capsys.readouterr().out)
    assert "Resuming from" in shown
    assert [line["step"] for line in tiny.steps(finished)] == [1, 2, 3]
    assert (tmp_path / "cut/earlier/attempt/metrics.jsonl").read_text().startswith('{"step": 2')


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("policy-00001.safetensors", flip_a_byte),
        ("policy-00001.safetensors", lambda path: path.unlink()),
        ("state.json", flip_a_byte),
        ("manifest.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, damage, ppo, finished, tmp_path, capsys):
    copy = crashed_copy(finished, tmp_path / "copy", 3)
    damage(copy / "checkpoints" / "step-3" / name)
    assert_same_run(tiny.train(*ppo, f"output_dir={copy}"), finished, tolerance=0)
    assert "step-3 is damaged" in capsys.readouterr().out
    assert saved(copy) == ["damaged-step-3", "step-2", "step-3"]


def test_a_run_never_starts_afresh_over_damaged_or_newer_checkpoints(ppo, finished):
    for step in (2, 3):
        flip_a_byte(finished / f"checkpoints/step-{step}/state.json")
    with pytest.raises(UserError, match="Every checkpoint"):
        tiny.train(*ppo, "train.max_steps=4")
    (finished / "checkpoints/step-3/manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="Upgrade alignlib"):
        tiny.train(*ppo, "train.max_steps=4")


def test_with_no_checkpoint_the_run_starts_again(ppo, finished, tmp_path):
    copy = crashed_copy(finished, tmp_path / "copy", 0)
    assert_same_run(tiny.train(*ppo, f"output_dir={copy}"), finished, tolerance=0)
    assert len(tiny.steps(copy / "earlier" / "attempt")) == 3


def test_a_reward_that_draws_random_numbers_resumes_exactly(ppo, tmp_path):
    arguments = [*ppo, *tiny.reward("noisy"), "checkpoint.every=2"]
    copy = crashed_copy(unbroken := tiny.train(*arguments), tmp_path / "copy", 2)
    assert_same_run(tiny.train(*arguments, f"output_dir={copy}"), unbroken, tolerance=0)


def test_repeating_a_finished_run_changes_nothing(ppo, finished, capsys):
    before = snapshot(finished)
    tiny.train(*ppo)
    assert "already finished" in capsys.readouterr().out
    assert snapshot(finished) == before


def test_a_finished_run_can_be_extended_and_its_result_is_kept(ppo, finished, tmp_path):
    first = tiny.weights(finished)
    straight = tiny.train(*ppo, "train.max_steps=5", f"output_dir={tmp_path / 'straight'}")
    assert_same_run(tiny.train(*ppo, "train.max_steps=5"), straight, tolerance=0)
    assert_close(tiny.weights(finished / "earlier" / "results"), first, atol=0, rtol=0)
    with pytest.raises(UserError, match="past the 2 asked for"):
        tiny.train(*ppo, "train.max_steps=2")


def test_a_change_that_affects_learning_is_named_and_refused(ppo, finished, model, prompts_file, tmp_path):
    before = snapshot(finished)
    (tmp_path / "other.jsonl").write_text(prompts_file.read_text().replace("soup", "stew"))
    for change, message in [
        ("optimizer.lr=0.5", "optimizer.lr was 0.001 and is now 0.5"),
        ("seed=1", "seed was 0"),
        (f"data.path={tmp_path / 'other.jsonl'}", "the content of data is different"),
        (f"model.path={model(seed=1)}", "the content of model is different"),
        (tiny.reward("constant")[1], "the content of reward is different"),
    ]:
        with pytest.raises(UserError, match=rf"(?s){message}.*checkpoint\.allow_changes=true"):
            tiny.train(*ppo, "train.max_steps=4", change)
    assert snapshot(finished) == before
    config = finished / "config.yaml"
    config.write_text(config.read_text().replace("seed: 0", "seed: 5"))
    with pytest.raises(UserError, match="seed was 0 and is now 5"):
        tiny.train(str(config), "train.max_steps=4")


def test_a_change_that_was_asked_for_takes_effect_once(ppo, finished):
    changes = ["optimizer.lr=0.01", "algorithm.kl.coef=0.5", "checkpoint.allow_changes=true"]
    last = tiny.steps(tiny.train(*ppo, "train.max_steps=4", *changes))[-1]
    assert (last["step"], last["lr"], last["kl_coef"]) == (4, 0.01, 0.5)
    assert "allow_changes: false" in (finished / "config.yaml").read_text()
    with pytest.raises(UserError, match="other trained weights"):
        tiny.train(*ppo, "train.max_steps=5", "model.lora.rank=2", *changes)


def test_files_may_move_between_a_run_and_its_resume(ppo, finished, model, prompts_file, tmp_path):
    moved = [
        f"model.path={shutil.copytree(model(), tmp_path / 'm')}",
        f"data.path={shutil.copy(prompts_file, tmp_path)}",
    ]
    assert len(tiny.steps(tiny.train(*ppo, "train.max_steps=4", *moved))) == 4


def test_a_folder_that_holds_other_work_is_left_alone(ppo, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="holds a model that is not a run's"):
        tiny.train(*ppo)


def logits(model):
    return model(torch.tensor([[1, 5, 9, 20, 7]])).logits.detach()


@pytest.mark.parametrize("name", ["ppo-critic", "ppo-lora", "ppo-saved-adapter"])
def test_exporting_a_mid_run_checkpoint_gives_the_model_of_that_step(name, experiment, tmp_path):
    arguments = [*experiment(name), "optimizer.schedule=constant"]
    longer = tiny.train(*arguments, "checkpoint.every=2", f"output_dir={tmp_path / 'longer'}")
    run = tiny.session(*arguments)
    for step in (1, 2):
        tiny.take_step(run, step)
    probe = Row([1], [5, 9, 20, 7])
    expected = run.policy.log_probs(Batch([probe]))

    def assert_same_model(model):
        assert_close(tiny.at_targets(tiny.plain_log_probs(model, probe), probe), expected, atol=1e-5, rtol=0)

    assert main(["export", str(longer / "checkpoints" / "step-2"), str(tmp_path / "merged")]) == 0
    assert_same_model(tiny.plain_model(tmp_path / "merged"))
    status = main(["export", str(longer / "checkpoints" / "step-2"), str(tmp_path / "adapter"), "--adapter"])
    assert status == (2 if name == "ppo-critic" else 0)
    if status == 0:
        assert_same_model(peft.PeftModel.from_pretrained(tiny.plain_model(run.config.model.path), tmp_path / "adapter"))
    if name != "ppo-lora":
        assert main(["export", str(longer), str(tmp_path / "critic"), "--role", "critic"]) == 0
        critics = (
            tiny.plain_model(path / "critic", transformers.AutoModelForSequenceClassification)
            for path in (tmp_path, longer)
        )
        assert_close(*map(logits, critics), atol=0, rtol=0)


def test_an_adapter_is_exported_only_onto_its_own_base(ppo, model, tmp_path):
    export = ["export", str(tiny.train(*ppo, "model.lora.rank=2")), str(tmp_path / "merged"), "--base"]
    assert main([*export, str(model(seed=1))]) == 2
    assert main([*export, str(shutil.copytree(model(), tmp_path / "moved"))]) == 0


def test_export_refuses_what_it_cannot_do(finished, tmp_path, capsys):
    assert main(["export", str(finished), str(finished / "model")]) == 2
    assert main(["export", str(tmp_path), str(tmp_path / "new")]) == 2
    assert main(["export", str(finished), str(tmp_path / "new"), "--role", "critic"]) == 2
    assert main(["resume", str(tmp_path)]) == 2
    shown = capsys.readouterr().err
    assert all(
        words in shown for words in ("already exists", "neither a checkpoint", "no separate critic", "no run.json")
    )


def test_a_run_that_max_updates_ended_can_go_on(ppo):
    assert len(tiny.steps(tiny.train(*ppo, "train.max_updates=1"))) == 1
    assert len(tiny.steps(tiny.train(*ppo))) == 3
