"""Commands whose disk is full, or whose reader has gone."""

import json
import os
import re
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import tiny
from support.run_files import snapshot

from alignlib import UserError
from alignlib.cli.generate import _deliver
from alignlib.cli.main import main
from alignlib.core import storage


@contextmanager
def no_file_beyond(size):
    """The kernel refuses a longer write, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def run(offline, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return str(tiny.train(*offline, "algorithm=sft", f"model.path={model()}", f"output_dir={folder}"))


@pytest.mark.parametrize("size", [0, 1000, 10_000])
@pytest.mark.parametrize("command", ["export", "compare"])
def test_a_full_disk_gives_a_message_leaves_nothing_and_can_be_tried_again(command, size, run, tmp_path, capsys):
    words = [command, run, *(["--output"] if command == "compare" else []), str(tmp_path / "new/result")]
    with no_file_beyond(size):
        status = main(words)
    assert status and "File too large" in capsys.readouterr().err
    assert snapshot(tmp_path) == {}
    assert main(words) == 0


def test_a_run_that_cannot_start_on_a_full_disk_starts_once_there_is_room(ppo, tmp_path):
    with no_file_beyond(100), pytest.raises(UserError, match="cannot be written to"):
        tiny.train(*ppo)
    assert [name for name, content in snapshot(tmp_path / "run").items() if content] == []
    assert len(tiny.steps(tiny.train(*ppo))) == 3


def test_responses_that_cannot_be_delivered_are_kept(tmp_path):
    responses, output = tmp_path / "responses", tmp_path / "output"
    responses.write_text("a" * 200)
    with no_file_beyond(100), pytest.raises(UserError, match=f"The responses are in {responses}"):
        _deliver(responses, output)
    assert list(snapshot(tmp_path)) == ["responses"]
    output.write_text("it appeared while the model wrote")
    with pytest.raises(UserError, match="File exists"):
        _deliver(responses, output)
    assert output.read_text() == "it appeared while the model wrote"


def test_init_writes_all_or_nothing_and_finishes_the_work_of_one_that_was_killed(tmp_path):
    folder = tmp_path / "new/team"
    for size in (0, 100_000):  # at the first file, and at the last
        with no_file_beyond(size):
            result = tiny.command("init", folder)
        assert (result.returncode, snapshot(tmp_path)) == (2, {})
        assert re.fullmatch(r"Error: .*File too large.*\n", result.stderr)
    assert tiny.command("init", folder).returncode == 0
    whole = snapshot(folder)
    for name in ("alignlib.schema.json", "sweep.yaml"):
        (folder / name).unlink()
    assert tiny.command("init", folder).returncode == 0
    assert snapshot(folder) == whole


def test_an_export_clears_what_a_killed_one_left_but_not_the_work_of_a_live_one(run, tmp_path, capsys):
    words = ["export", run, str(tmp_path / "model")]
    with pytest.raises(KeyboardInterrupt), storage.exported_folder(tmp_path / "model") as unfinished:
        assert main(words) == 2
        assert "Another process is writing" in capsys.readouterr().err and unfinished.is_dir()
        raise KeyboardInterrupt
    unfinished.mkdir(parents=True)
    (unfinished / "half").write_text("left")
    assert main(words) == 0
    assert os.listdir(tmp_path) == ["model"] and not (tmp_path / "model/half").exists()


def with_no_reader(*words, stderr_too=False):
    """Runs Python with a pipe as stdout whose other end is closed, as `head` leaves it."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        errors = pipe if stderr_too else subprocess.PIPE
        return subprocess.run([sys.executable, *map(str, words)], stdout=pipe, stderr=errors, text=True, timeout=300)


def status(folder):
    return json.loads((folder / "run.json").read_text())["status"]


def test_stages_finish_with_no_one_reading(offline, model, tmp_path):
    (tmp_path / "one.yaml").write_text("stages: {sft: {algorithm: sft}}")
    result = with_no_reader("-m", "alignlib", tmp_path / "one.yaml", *offline, f"model.path={model()}", stderr_too=True)
    assert (result.returncode, status(tmp_path / "runs/one/sft")) == (0, "finished")


def test_a_script_finishes_with_no_one_reading(ppo, tmp_path):
    result = with_no_reader("-c", "import alignlib, sys; alignlib.Run(alignlib.compose(sys.argv[1:])).train()", *ppo)
    assert (result.returncode, status(tmp_path / "run")) == (0, "finished"), result.stderr


def test_other_commands_do_their_work_with_no_one_reading(run, tmp_path):
    for words in (["--help"], ["--cfg", "job"], ["compare", run, "--output", tmp_path / "table"]):
        result = with_no_reader("-m", "alignlib", *words)
        assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "table.csv").exists()


def test_output_that_is_the_result_fails_on_a_full_disk():
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "alignlib", "--cfg", "job"]
        result = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, timeout=300)
    assert result.returncode and result.stderr.startswith("Error: The disk is full")
    assert result.stderr.count("\n") == 1, result.stderr
