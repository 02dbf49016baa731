"""Every config key, preset, command and import path of the release is still there. More may be added."""

import json
import pkgutil
import tomllib
from pathlib import Path

import pytest
from release import surface

import alignlib

RELEASED = json.loads(surface.RECORD.read_text())
# Defaults that were corrected since. The release kept the highest value of any metric, even of a loss.
# It also left gradient checkpointing off where a run could not fit without it.
CORRECTED = {"checkpoint.best_is": None, "model.gradient_checkpointing": None, "critic.gradient_checkpointing": None}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def missing(released, now):
    """For each name, what it has lost of its list."""
    lost = {name: [each for each in listed if each not in now.get(name, ())] for name, listed in released.items()}
    return {name: items if name in now else "gone" for name, items in lost.items() if items or name not in now}


@pytest.mark.parametrize("command", RELEASED["configs"], ids=lambda command: command or "no settings")
def test_a_preset_composes_to_the_same_keys_and_values(command):
    now, released = surface.settings(command), RELEASED["configs"][command]
    if sources := released.get("data.sources"):  # each has gained a key, which is null
        released = released | {"data.sources": [source | {"revision": None} for source in sources]}
    corrected = {key: value for key, value in CORRECTED.items() if key in released and now.get(key) == value}
    assert {key: now.get(key, "missing") for key in released} == released | corrected


def test_every_key_still_accepts_its_choices():
    assert missing(RELEASED["keys"], surface.schema_keys()) == {}


@pytest.mark.parametrize("kind", RELEASED["components"])
def test_every_registered_name_is_there_with_its_fields(kind):
    assert missing(RELEASED["components"][kind], surface.components(kind)) == {}


def test_every_command_has_its_options():
    assert missing(RELEASED["commands"], {command: surface.options(command) for command in RELEASED["commands"]}) == {}


def test_the_installed_script_and_the_training_commands_options_work(tmp_path, capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert RELEASED["scripts"].items() <= project["scripts"].items()
    main = pkgutil.resolve_name(RELEASED["scripts"]["alignlib"])
    (tmp_path / "model").mkdir()
    (tmp_path / "model/ours.yaml").write_text("path: our/model")
    for show, folder in (("--cfg", "--config-dir"), ("-c", "-cd")):
        assert main(["--local_rank=0", "model=ours", show, "job", folder, str(tmp_path)]) == 0
        assert "path: our/model" in capsys.readouterr().out
    for flag in ("--help", "-h"):
        assert main([flag]) == 0
    for flag in ("--multirun", "-m"):  # argparse would exit on an option that it does not know
        assert main([flag, "seed=1,2", "no_such_key=1"]) == 2
        assert "no_such_key" in capsys.readouterr().err


def breaks_callers(released, now):
    """Whether a call that suited the released parameters could fail, or mean something else, with today's."""
    by_name = {name: (kind, default) for name, kind, default in now}
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            matches = [(each, default) for _, each, _ in now if each == kind]
        elif kind in POSITIONAL:
            same_place = [each for each in now[place : place + 1] if each[1] in POSITIONAL]
            same_name = [each for each in same_place if each[:2] == [name, kind] or kind == "POSITIONAL_ONLY"]
            matches = [each[1:] for each in same_name]
        else:
            matches = [by_name[name]] if name in by_name else []
        if not matches or default not in ("required", matches[0][1]):
            return True
    places, names = sum(kind in POSITIONAL for _, kind, _ in released), {name for name, _, _ in released}
    added = [each for each in now[places:] if each[0] not in names and not each[1].startswith("VAR_")]
    return any(default == "required" for _, _, default in added)


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (lambda a, b=1, *, c=2: None, False),
        (lambda a=0, b=1, new=None, *, c=2, **more: None, False),
        (lambda a, new=None, b=1, *, c=2: None, True),
        (lambda renamed, b=1, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=1, *, c=2, new: None, True),
    ],
)
def test_the_comparison_of_signatures_tells_an_addition_from_a_break(now, breaks):
    assert breaks_callers(surface.parameters(lambda a, b=1, *, c=2: None), surface.parameters(now)) == breaks


def test_every_import_path_is_there_with_its_members_and_their_parameters():
    broken = {}
    for path, released in RELEASED["names"].items():
        try:
            found = surface.find(path)
        except (ImportError, AttributeError) as error:
            broken[path] = str(error)
            continue
        if released is not None and breaks_callers(released, now := surface.parameters(found)):
            broken[path] = f"took {released}, and now takes {now}"
    assert broken == {}
    exported = {
        path.partition(":")[2] for path in RELEASED["names"] if path.startswith("alignlib:") and "." not in path
    }
    assert exported <= set(alignlib.__all__)


def test_a_value_that_is_assigned_to_a_composed_config_is_used(offline, model, tmp_path):
    config = alignlib.compose([*offline, "algorithm=sft", f"model.path={model()}"])
    config.train.max_steps, config.optimizer.lr, config["output_dir"] = 1, 0.25, str(tmp_path / "run")
    assert alignlib.Run(config).train() == tmp_path / "run"
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["lr"] == 0.25
