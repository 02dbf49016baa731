"""Experiment files in a team's repository: the files that they build on, presets and plugins."""

from unittest import mock

import pytest
from support import tiny
from support.team_files import write
from torch.testing import assert_close

from alignlib import UserError, compose
from alignlib.config.compose.request import SHIPPED
from alignlib.core.registry import registered


def test_the_docs_loss_trains_alike_on_two_ranks(offline, model, tmp_path):
    page = (SHIPPED.parent / "docs/plugins.md").read_text()
    code = page.partition("```python\n")[2].partition("```")[0]
    assert len(code.splitlines()) < 20
    write(tmp_path / "losses.py", code)
    file = write(tmp_path / "a.yaml", "plugins: losses.py\nalgorithm: dpo\nloss: square\nloss.target: 3")
    arguments = [str(file), *offline, f"model.path={model()}"]
    result = tiny.command(*arguments, "parallel.devices=2", f"output_dir={tmp_path / 'two'}")
    assert result.returncode == 0, result.stderr
    with mock.patch.dict(registered("loss")):
        registered("loss").pop("square", None)  # another test may have loaded its own copy of the page's file
        one = tiny.train(*arguments, f"output_dir={tmp_path / 'one'}")
        assert tiny.steps(one)[0]["loss"] == pytest.approx(9, abs=1e-3)  # no margin yet
        assert_close(tiny.weights(tmp_path / "two"), tiny.weights(one), atol=1e-4, rtol=0)
        write(tmp_path / "losses.py", code.replace("** 2", "** 4"))
        with pytest.raises(UserError, match=r"content of loss\.code is different"):
            tiny.train(str(one / "config.yaml"))


def test_a_file_extends_one_in_another_folder_with_its_presets_and_paths(tmp_path):
    write(tmp_path / "common/rows.txt", "a")
    write(tmp_path / "common/data/ours.yaml", "path: ../rows.txt")
    write(tmp_path / "common/base.yaml", "data: ours\nmodel: {path: a/b, lora: {rank: 4}}\noutput_dir: runs/a")
    config = compose([write(tmp_path / "mine/a.yaml", "extends: ../common/base.yaml\nmodel: gpt2")])
    assert (config.data.path, config.output_dir) == (f"{tmp_path}/common/rows.txt", f"{tmp_path}/common/runs/a")
    assert (config.model.path, config.model.lora.rank) == ("openai-community/gpt2", 4)


def test_another_component_keeps_the_keys_that_it_has_too(tmp_path):
    write(
        tmp_path / "base.yaml",
        "algorithm: dpo\nloss: sigmoid\nloss.label_smoothing: 0.1\nloss.beta: 0.5\noptimizer.lr: 1",
    )
    write(tmp_path / "optimizer/slow.yaml", "name: sgd\nlr: 0.25")
    file = write(tmp_path / "a.yaml", "extends: base\nloss: ipo\noptimizer: slow")
    config = compose([file])
    assert (config.loss.name, config.loss.beta, config.optimizer.name, config.optimizer.lr) == ("ipo", 0.5, "sgd", 0.25)
    assert compose([str(tmp_path / "base.yaml"), "loss=ipo", "optimizer=slow"]) == config


def test_a_preset_builds_on_a_shipped_one_and_on_one_beside_it(tmp_path):
    write(tmp_path / "model/adapted.yaml", "lora: {rank: 4}")
    write(tmp_path / "model/ours.yaml", "defaults: [gpt2, adapted]")
    config = compose(["model=ours"], config_dir=tmp_path)
    assert (config.model.path, config.model.lora.rank) == ("openai-community/gpt2", 4)
