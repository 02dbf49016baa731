"""`alignlib export`: a model from any checkpoint."""

import shutil

import peft
import pytest
import torch
import transformers
from support import tiny
from torch.testing import assert_close

from alignlib.cli.main import main
from alignlib.core.batch import Batch, Row


@pytest.fixture
def finished(ppo):
    return tiny.train(*ppo, "checkpoint.every=1")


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
        words in shown
        for words in ("already exists", "neither a checkpoint", "no separate critic", "is not a run folder")
    )
