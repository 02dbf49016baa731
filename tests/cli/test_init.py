"""`alignlib init`: the starter files and their JSON Schema."""

import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml
from support import tiny
from support.team_files import write

from alignlib.cli.main import main
from alignlib.config.compose.request import SHIPPED


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team") / "our repo"
    assert tiny.command("init", folder).returncode == 0
    return folder


def test_the_starters_files_pass_the_check_from_another_folder(repo, model, tmp_path):
    base = write(tmp_path / "model/distilgpt2.yaml", f"path: {model('bytes')}")
    copy = shutil.copytree(repo, tmp_path / "copy")
    shutil.move(Path(base).parent, copy)  # a team's preset wins over the shipped one
    result = tiny.command("check", *sorted(copy.glob("[es]*.yaml")), cwd="/")
    assert (result.returncode, result.stdout.count(": ok")) == (0, 3), result.stdout
    assert not (copy / "runs").exists()


def test_the_starter_exports_in_the_precision_of_training(repo):
    # In a process of its own, since another test's copy of the starter may have registered its loss here.
    assert "export:\n  dtype: auto\n" in tiny.command(repo / "experiment.yaml", "--cfg", "job").stdout


def test_init_overwrites_nothing(repo, capsys):
    assert main(["init", str(repo)]) == 2
    assert "would be overwritten" in capsys.readouterr().err


def test_the_schema_accepts_real_files_and_finds_mistakes(repo):
    validator = jsonschema.Draft7Validator(json.loads((repo / "alignlib.schema.json").read_text()))
    for file in (*repo.glob("*.yaml"), *SHIPPED.glob("experiment/*.yaml"), *SHIPPED.parent.glob("examples/*.yaml")):
        validator.validate(yaml.safe_load(file.read_text()))
    assert validator.is_valid({"loss": {"name": "square", "target": 2}})
    for wrong in ("optimizer: {lrr: 1}", "train.batch_size: 0", "stages: {a: {parallel: {precision: fp8}}}"):
        assert not validator.is_valid(yaml.safe_load(wrong))
