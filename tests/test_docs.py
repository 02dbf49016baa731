"""The commands and settings that the docs tell users to type are valid."""

import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import tiny
from support.pages import DOCS, plugin_files, shown_files

from alignlib import compose
from alignlib.cli.main import COMMANDS, main
from alignlib.config import paths
from alignlib.config.compose.request import Request
from alignlib.config.compose.spellings import GROUPS
from alignlib.config.keys import all_keys
from alignlib.planning.dry_run import checked
from alignlib.sweeps.request import SweepRequest


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("adapter").mkdir()
    names = "prompts.jsonl pairs.jsonl corpus.jsonl held-out.jsonl rewards.py task.jinja ds_config.json"
    for name in [*names.split(), "tools.py", "game.py", "adapter/adapter_model.safetensors"]:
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
    unused = ["teacher=gpt2-xl"] if "algorithm=sft" in setting else []
    assert compose([*(word for word in command if word not in unused), *setting]).model.path


def commands():
    for page in (*sorted(DOCS.glob("*.md")), DOCS.parent / "README.md", DOCS.parent / "CONTRIBUTING.md"):
        for block in re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.S):
            for line in re.findall(r"(?:^|-m |\$\(|^\S+=\S+ |^srun )alignlib( [^;\n]*)", block, re.M):
                yield pytest.param(shlex.split(line.removesuffix(')"'), comments=True), id=f"{page.stem}:{line[:40]}")


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """What `init` writes, the examples, and each file that a page shows under its name."""
    folder = tmp_path_factory.mktemp("reader")
    assert main(["init", str(folder)]) == 0
    shutil.copytree(DOCS.parent / "examples", folder / "examples")
    for page in DOCS.glob("*.md"):
        for name, text in shown_files(page, "yaml").items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    for name, path in plugin_files().items():
        if not (folder / name).exists():
            (folder / name).symlink_to(path)
    return folder


@pytest.mark.parametrize("words", list(commands()))
def test_every_command_of_the_docs_composes(words, readers_folder, monkeypatch, capsys):
    monkeypatch.chdir(readers_folder)
    monkeypatch.setattr(paths, "check", lambda *_: None)  # the reader's data and models
    command = words.pop(0) if words[0] in COMMANDS else None
    with contextlib.suppress(SystemExit):
        main([command, "--help"] if command else ["--help"])
    usage = capsys.readouterr().out
    assert [word for word in words if word.startswith("--") and word not in usage] == []
    settings = [word for word in words if re.match(r"[\w./+-]+=", word)]
    files = [word for word in words if word.endswith(".yaml")]
    if command in ("eval", "generate", "resume"):  # their other settings come from a run
        known = {*GROUPS, *(key.name.removeprefix("eval.") for key in all_keys())}
        assert {word.partition("=")[0].removeprefix("eval.") for word in settings} <= known
    elif command in (None, "check", "plan", "inspect", "precompute"):
        folder = words[words.index("--config-dir") + 1] if "--config-dir" in words else None
        for own in [[file] for file in files] or [[]]:
            sweep = SweepRequest.of(Request.parse([*own, *settings], folder))
            assert all(checked(sweep.job(words)) for words in sweep.grid())


def test_the_config_reference_is_current():
    result = tiny.command(DOCS / "make_reference.py", launcher=[sys.executable])
    assert result.stdout == (DOCS / "reference.md").read_text(), "run `make docs`"


def test_the_contributors_example_trains(ppo, tmp_path):
    code = (DOCS.parent / "CONTRIBUTING.md").read_text().partition("```python\n")[2].partition("```")[0]
    (tmp_path / "best.py").write_text(code)
    lines = tiny.steps(tiny.train(*ppo, f"plugins=[{tmp_path / 'best.py'}]", "algorithm=best-of-n"))
    assert all(line["grad_norm"] > 0 for line in lines)
