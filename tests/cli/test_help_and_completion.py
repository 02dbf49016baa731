"""`--help`, and completion in the shell."""

import subprocess
import sys
from pathlib import Path

import pytest

from alignlib.cli.main import main


def test_help_fits_a_screen_and_lists_the_choices(capsys):
    assert main(["--help"]) == 0
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 30 and max(map(len, shown.splitlines())) <= 100
    assert all(word in shown for word in ("minillm-kd", "zero3-nvme", "hh-rlhf", "opt-*", "distilgpt2", "doctor"))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("comp", "compare completion"),
        ("algorithm=di", "distillm distillm2"),
        ("plan a.yaml optimizer.cl", "optimizer.clip_norm="),
        ("parallel.precision=f", "fp16 fp32"),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        PATH={Path(sys.executable).parent}:$PATH
        eval "$(alignlib completion bash)"
        COMP_LINE="alignlib {typed}" COMP_TYPE=9 COMP_WORDBREAKS=' =:'; COMP_POINT=${{#COMP_LINE}}
        _python_argcomplete alignlib; echo "${{COMPREPLY[@]}}"
    """
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert sorted(result.stdout.split()) == offered.split()
