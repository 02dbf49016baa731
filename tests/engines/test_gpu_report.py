"""The command behind `make test-gpu`, and its report. `make rehearse-gpu` runs the rest of it on a pretend GPU."""

import socket
import sys

import gpu_report
import prove_gpu
import pytest
from gpu_report import CHECKOUT, Check, Report, anonymous, read_junit
from support import tiny


@pytest.fixture
def identity(monkeypatch):
    monkeypatch.setenv("LOGNAME", "mkowal")
    monkeypatch.setenv("HOME", "/home/Maria Kowal")
    monkeypatch.setattr(socket, "gethostname", lambda: "dgx-07")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'File "/opt/acme/lib/python3.12/site-packages/torch/cuda/graphs.py", line 7',
            'File "torch/cuda/graphs.py", line 7',
        ),
        (f'File "{CHECKOUT}/src/alignlib/models/head.py", line 7', 'File "src/alignlib/models/head.py", line 7'),
        ("tests/engines/test_gpu.py:12: in result", "tests/engines/test_gpu.py:12: in result"),
        ("No such file: '/home/Maria Kowal/secret-project/x.py'", "No such file: '<path>'"),
        ("where PosixPath('/tmp/pytest-of-mk...al/zero3/model').exists", "where PosixPath('<path>').exists"),
        ("owal/cut-short/run.json is missing", "<path> is missing"),
        ("output_dir=/scratch/team/run", "output_dir=<path>"),
        ("host : dgx-07.lab.acme.example", "host : <host>"),
        (
            "DGX-07:412:412 NCCL WARN 192.0.2.7<4021> fe80::1c2d:3e4f:5a6b:7c8d",
            "<host>:412:412 NCCL WARN <address><4021> <address>",
        ),
        ("torchinductor_mkowal is not writable by mkowal", "torchinductor_<user> is not writable by <user>"),
        ("on GPU-8f6c1b2a-0d3e-4f5a-9b7c-1234567890ab", "on <gpu>"),
        ("eval/reward is 0.25 at 12:30:45 in torch 2.13.0", "eval/reward is 0.25 at 12:30:45 in torch 2.13.0"),
    ],
)
def test_an_error_keeps_nothing_that_identifies_its_machine(text, expected, identity):
    assert anonymous(text) == expected


def test_a_report_counts_skips_as_failures_and_has_the_errors(tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import pytest\n"
        "def test_good(): pass\n"
        "def test_bad(): open(__file__ + '.missing')\n"
        "def test_broken(no_such_fixture): pass\n"
        "def test_hidden(): pytest.skip('needs a GPU')\n"
        f"def test_split(): pytest.skip({gpu_report.ALLOWED_SKIP!r})\n"
    )
    launcher, bare = [sys.executable, "-m", "pytest"], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    tiny.command("--junit-xml=results.xml", launcher=launcher, cwd=tmp_path, env=bare)
    report = Report(checks=read_junit(tmp_path / "results.xml"), is_complete=True)
    assert [check.name for check in report.failures] == ["test_bad", "test_broken", "test_hidden"]
    assert report.verdict == "FAILED: 1 passed, 3 failed, 1 skipped"
    assert "No such file or directory: '<path>'" in report.markdown()
    assert tmp_path.name not in report.markdown()


def test_a_report_that_was_cut_short_does_not_pass():
    assert Report(checks=[Check("test_good", "passed")]).verdict.startswith("UNFINISHED")


def test_with_no_gpu_the_command_fails_and_still_writes_its_report(tmp_path):
    assert prove_gpu.main([f"--report={tmp_path / 'report.md'}"]) == 1
    report = (tmp_path / "report.md").read_text()
    assert all(part in report for part in ("FAILED", "torch finds no GPU", "deepspeed 0.", "GPU: none"))
