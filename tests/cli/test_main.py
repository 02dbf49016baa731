"""How the entry point reads its arguments."""

import pytest

from alignlib.cli.main import main


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1"])
@pytest.mark.parametrize("command", [["seed=3", "--cfg", "job"], ["completion", "bash"]], ids=["train", "named"])
def test_the_local_rank_that_a_launcher_puts_first_is_ignored(flag, command, capsys):
    assert main(command) == 0
    expected = capsys.readouterr().out
    assert main([flag, *command]) == 0
    assert capsys.readouterr().out == expected != ""


def test_a_misspelt_command_gets_a_suggestion(capsys):
    assert main(["chek", "a.yaml"]) == 2
    assert "chek is not a command. Did you mean check?" in capsys.readouterr().err
