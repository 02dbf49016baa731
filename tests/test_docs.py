"""What the docs tell users to type."""

import re
import shlex
from pathlib import Path

import pytest

from alignlib import compose

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("adapter").mkdir()
    names = "prompts.jsonl pairs.jsonl corpus.jsonl held-out.jsonl rewards.py task.jinja ds_config.json"
    for name in [*names.split(), "adapter/adapter_model.safetensors"]:
        Path(name).touch()


def migrations():
    """Each setting in the second column, after its section's command."""
    for line in (DOCS / "migration.md").read_text().splitlines():
        if line.startswith("alignlib "):
            command = shlex.split(line)[1:]
        elif line.startswith("| "):
            for setting in re.findall(r"(?<!\[)`([^` ]+=[^`]+)`", line.split("|")[2]):
                yield pytest.param(command, shlex.split(setting), id=setting[:50])


@pytest.mark.parametrize(("command", "setting"), list(migrations()))
def test_every_setting_of_the_migration_page_composes(command, setting, users_folder):
    unused = ["teacher=gpt2-xl"] * ("algorithm=sft" in setting)
    assert compose([*(word for word in command if word not in unused), *setting]).model.path
