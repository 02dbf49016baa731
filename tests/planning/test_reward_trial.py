"""`alignlib check` tries the reward on the data's own answers."""

import pytest
from support import tiny

from alignlib.cli.main import main

FUNCTIONS = """
import os, pathlib

def right(responses, gold):
    pathlib.Path(__file__).with_name("called").touch()
    return [float(f"boxed{{{each}}}" in response) for response, each in zip(responses, gold)]

def backwards(responses, gold):
    return [float(str(each) not in response) for response, each in zip(responses, gold)]

def exits(responses):
    os._exit(0)

def hangs(responses):
    while True:
        pass
"""


@pytest.fixture
def check(model, tmp_path, capfd):
    """Checks GRPO on rows whose reply is a number, and returns the status and the output."""
    rows = [
        {"question": f"q{n}", "answer": f"{n}1", "gold": 10 * n + 1, "level": 1, "root": f"\\sqrt{n}"}
        for n in range(1, 9)
    ]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    (tmp_path / "own.py").write_text(FUNCTIONS)

    def run(*arguments):
        given = [each.replace("OWN", str(tmp_path / "own.py")) for each in arguments]
        base = ["algorithm=grpo", f"model.path={model('bytes')}", f"data.path={path}", "sampling.max_new_tokens=8"]
        return main(["check", *base, "data.eval_fraction=0", *given]), capfd.readouterr().out

    return run


def test_a_built_in_check_is_always_tried_and_a_function_only_when_asked(check, tmp_path):
    parts = ["good={name:math,column:gold}", "wrong={name:number,column:level}", "symbolic={name:number,column:root}"]
    mix = ["reward=mix", *(f"reward.parts.{part}" for part in [*parts, "own={target:'OWN:right'}"])]
    status, shown = check(*mix)
    assert status == 0
    assert "reward.parts.good scores 8 of the data's own answers 1.00, and wrong ones 0.00." in shown
    assert "Warning: reward.parts.wrong scores right answers no better than wrong ones" in shown
    assert "Warning: reward.parts.symbolic scores right answers no better than wrong ones" in shown
    assert not (tmp_path / "called").exists()
    assert "reward.parts.own scores 8 of the data's own answers 1.00" in check(*mix, "--try-reward")[1]


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("backwards", 0, "own get 0.00 on average, and other rows' get 1.00"),
        ("exits", 2, "exits ended the process with status 0"),
        ("hangs", 2, "hangs gave no answer in 0.2 seconds"),
    ],
)
def test_a_faulty_function_is_reported(name, status, message, check):
    found, shown = check("reward=function", f"reward.target=OWN:{name}", "reward.timeout=0.2", "--try-reward")
    assert found == status
    assert message in shown
