"""Mistakes in `environment` are found before any weights load."""

import pytest
from support import tiny
from support.scripted import CODE

from alignlib import UserError, compose
from alignlib.cli.main import main
from alignlib.config.build import build_config

TOOLS = f"environment=tools environment.tools=[{CODE}:add]"
GUESS = f"environment=custom environment.target={CODE}:Guess"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("environment=tools", "environment.tools needs a value"),
        ("environment=custom", "environment.target needs a value"),
        ("environment=mcp", "either environment.command or environment.url"),
        ("environment=openenv environment.url=localhost", "environment.url must look like"),
        ("environment=by-column", "environment.choices needs a value"),
        ("environment=by-column environment.choices.a.name=custom", "environment.choices.a.target needs a value"),
        ("environment=by-column environment.choices.a.targt=x", "environment.choices.a.targt is not a key"),
        ("environment=tool", "Did you mean tools"),
        ("environment.tools=[add]", "must look like file.py:name"),
        ("environment.tools=[missing.py:add]", "environment.tools: there is no file missing.py"),
        (f"{TOOLS} environment.max_turn=3", "Did you mean environment.max_turns"),
        (f"{TOOLS} algorithm=gkd", "cannot learn from episodes"),
        (f"{TOOLS} data.formatted=true", "remove data.formatted"),
        (f"{TOOLS} eval.sampling.beams=2", "Beam search cannot play episodes"),
        ("reward=environment", "reward=environment needs one"),
    ],
)
def test_a_wrong_setting_is_refused_by_its_key(words, message):
    with pytest.raises(UserError, match=message):
        compose(words.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (GUESS, "Guess.reset takes secret, which is not a column of the data"),
        (f"environment=custom environment.target={CODE}:SEVERAL", "Guess.reset takes secret"),
        (f"environment=by-column environment.choices.a.tools=[{CODE}:add]", "environment.column: environment is not a"),
        (
            f"environment=by-column environment.column=stars environment.choices.s0.tools=[{CODE}:add]",
            "line 1: stars is 0",
        ),
        (f"{TOOLS} environment.max_context=4000", "more than the 2048 tokens that the models read"),
        (f"{TOOLS} environment.max_context=100", "With its tools, even a short prompt has"),
        (f"{TOOLS} generator.lag=1 reward=function reward.target={CODE}:goals", "goals takes environments"),
    ],
)
def test_a_mistake_that_needs_the_code_or_the_data_is_found_by_the_plan(words, message, small, model):
    with pytest.raises(UserError, match=message):
        tiny.plan(*small, f"model.path={model('bytes')}", *words.split()).settle()


@pytest.mark.parametrize(
    ("words", "warned"),
    [
        (GUESS, []),
        (TOOLS, ["reward"]),
        (f"{TOOLS} reward=environment", []),
        (f"{GUESS} environment.url=http://127.0.0.1:1", ["environment.url"]),
        (f"{GUESS} algorithm=sft", ["environment"]),
        (f"{GUESS} eval.sampling.no_repeat_ngram=6", ["eval.sampling.no_repeat_ngram"]),
    ],
)
def test_warnings(words, warned):
    assert [each.key for each in tiny.plan(*words.split()).config.warnings] == warned


def test_an_environment_takes_the_place_of_the_demos_reward_until_it_is_taken_away():
    assert compose(GUESS.split()).reward.name == "environment"
    assert compose([*GUESS.split(), "environment=none"]) == compose([])


def test_a_file_names_tools_and_servers_from_its_own_folder(tmp_path):
    for name in ("tools.py", "server.py"):
        (tmp_path / name).touch()
    (tmp_path / "agent.yaml").write_text(
        "environment: by-column\nenvironment.tools: tools.py:add\n"
        "environment.choices: {a: {name: mcp, command: python server.py --root tools.py}}\n"
    )
    environment = build_config(tiny.Request.parse([str(tmp_path / "agent.yaml")]).compose()).environment
    assert environment.tools == [f"{tmp_path}/tools.py:add"]
    assert environment.choices["a"].command == ["python", f"{tmp_path}/server.py", "--root", "tools.py"]


def test_check_names_every_mistake_and_starts_no_server(small, model, tmp_path, capfd):
    words = ["check", *small, f"model.path={model('bytes')}", "reward=length"]
    assert main([*words, "environment=mcp", f"environment.command='touch {tmp_path / 'started'}'"]) == 0
    assert not (tmp_path / "started").exists()
    assert main([*words, "environment.tools=[missing.py:add]", "optimizer.lr=-1"]) != 0
    said = "".join(capfd.readouterr())
    assert "missing.py" in said and "optimizer.lr" in said
