"""Signals, killed processes and exhausted machines. Whatever happens, the resumed run is the unbroken one."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import soak
from support import tiny
from support.experiments import assert_same_run

from alignlib import RunError, UserError
from alignlib.store.checkpoint import Checkpoint

TWO_RANKS = ["parallel=zero2", "parallel.devices=2"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN_FOLDER", str(tmp_path / "run"))
    return tmp_path / "run"


@pytest.fixture
def troubled(ppo, folder):
    return [*ppo, *tiny.reward("troubled"), "train.max_steps=5", "checkpoint.every=2"]


@pytest.fixture
def unbroken(troubled, tmp_path_factory):
    """Every test has the same folder, so only the first trains."""
    return tiny.train(*troubled, f"output_dir={tmp_path_factory.getbasetemp() / 'unbroken'}")


def status(folder):
    return json.loads((folder / "run.json").read_text())["status"]


@contextmanager
def waiting_in_step_three(arguments, folder):
    """The running command and its workers, one of which waits in the reward until a file `go` appears."""
    words, pipes = (
        [sys.executable, "-m", "alignlib", *arguments],
        {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE},
    )
    with subprocess.Popen(words, env=os.environ | {"TROUBLE": "wait"}, text=True, **pipes) as launcher:
        try:
            while not (folder / "troubled").exists():
                assert launcher.poll() is None, launcher.stderr.read()
                time.sleep(0.05)
            yield launcher, psutil.Process(launcher.pid).children()
        finally:
            launcher.kill()


def assert_gone(workers):
    psutil.wait_procs(workers, timeout=10)
    assert not [worker for worker in workers if worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_finishes_the_step_and_saves(name, troubled, folder, unbroken, monkeypatch, capsys):
    monkeypatch.setenv("TROUBLE", name)
    with pytest.raises(KeyboardInterrupt):
        tiny.train(*troubled)
    assert (status(folder), len(tiny.steps(folder))) == ("interrupted", 3)
    assert f"checkpoint of step 3: alignlib resume {folder}" in capsys.readouterr().err
    monkeypatch.delenv("TROUBLE")
    assert_same_run(tiny.train(*troubled), unbroken, tolerance=0)


def test_a_preempted_launch_saves_and_the_resume_command_goes_on_elsewhere(troubled, folder, unbroken):
    with waiting_in_step_three([*troubled, *TWO_RANKS], folder) as (launcher, workers):
        processes = [psutil.Process(launcher.pid), *workers]
        listening = [
            each.laddr.ip for process in processes for each in process.net_connections() if each.status == "LISTEN"
        ]
        assert listening
        assert all(ipaddress.ip_address(address).is_loopback for address in listening)
        with pytest.raises(UserError, match="Another process is writing"):
            tiny.train(*troubled)
        launcher.terminate()
        while "Finishing the step" not in launcher.stderr.readline():
            pass
        time.sleep(0.5)
        (folder / "go").touch()
        assert launcher.wait(60) == 128 + signal.SIGTERM
        assert f"checkpoint of step 3: alignlib resume {folder}" in launcher.stderr.read()
    assert status(folder) == "interrupted"
    moved = folder.rename(folder.with_name("moved"))
    result = tiny.command("resume", moved, "parallel=single")
    assert (result.returncode, status(moved)) == (0, "finished"), result.stderr
    assert_same_run(moved, unbroken)


def test_a_second_ctrl_c_stops_at_once(troubled, folder):
    with waiting_in_step_three(troubled, folder) as (launcher, workers):
        launcher.send_signal(signal.SIGINT)
        while "Finishing the step" not in launcher.stderr.readline():
            pass
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(10) == 130
        assert "checkpoint of step 2" in launcher.stderr.read()
    assert_gone(workers)
    assert status(folder) == "interrupted"


def test_no_worker_outlives_a_killed_launcher(troubled, folder):
    with waiting_in_step_three([*troubled, *TWO_RANKS], folder) as (launcher, workers):
        launcher.kill()
        assert len(workers) == 2
        assert_gone(workers)


@pytest.mark.parametrize(
    "layout", [TWO_RANKS, ["parallel=pp2"], pytest.param(["parallel=sp2"], marks=pytest.mark.slow)]
)
def test_a_killed_rank_is_the_one_cause_shown(layout, troubled, folder):
    result = tiny.command(*troubled, *layout, env={"TROUBLE": "SIGKILL"})
    assert (result.returncode, status(folder)) == (1, "failed")
    assert re.fullmatch(r"Error: Rank 1 was killed by SIGKILL.*\n.*checkpoint of step 2.*\n", result.stderr)


@pytest.mark.parametrize(
    ("trouble", "kind", "message"),
    [
        ("raise", UserError, "raised ValueError: trouble"),
        ("exit", UserError, "raised SystemExit"),
        ("fork", UserError, "the child ended with -15"),
        ("stuck-thread", RunError, "gave no answer"),
        ("wait", RunError, r"gave no answer in 1 seconds, and was at \S+reward_functions.py"),
    ],
)
def test_a_reward_that_raises_or_hangs_fails_the_run_which_then_resumes(
    trouble, kind, message, troubled, folder, unbroken, monkeypatch
):
    monkeypatch.setenv("TROUBLE", trouble)
    with pytest.raises(kind, match=rf"(?s){message}.*checkpoint of step 2"):
        tiny.train(*troubled, "reward.timeout=1")
    assert status(folder) == "failed"
    monkeypatch.delenv("TROUBLE")
    assert_same_run(tiny.train(*troubled), unbroken, tolerance=0)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("os-exit", "troubled ended the process with status 0"),
        ("compiled-loop", "troubled gave no answer in 1 seconds, and could not be interrupted"),
    ],
)
def test_a_worker_that_a_reward_ends_or_jams_fails_the_run(trouble, message, troubled, folder):
    result = tiny.command(*troubled, *TWO_RANKS, "reward.timeout=1", env={"TROUBLE": trouble})
    assert (result.returncode, status(folder)) == (1, "failed")
    assert re.fullmatch(rf"Error: The reward function \S+{message}.*\n.*checkpoint of step 2.*\n", result.stderr)
    assert ("in troubled" in (folder / "logs/rank-1.log").read_text()) == (trouble == "compiled-loop")


def test_a_jammed_rank_of_another_launcher_is_ended_too(troubled, folder):
    launched = {"TROUBLE": "compiled-loop", "RANK": "0", "WORLD_SIZE": "1"}
    result = tiny.command(*troubled, "reward.timeout=1", env=launched)
    assert (result.returncode, status(folder)) == (-signal.SIGKILL, "failed")
    assert "troubled gave no answer in 1 seconds, and could not be interrupted" in result.stderr


def test_a_full_disk_leaves_the_last_checkpoint(troubled, folder, unbroken):
    result = tiny.command(*troubled, "checkpoint.keep=1", env={"TROUBLE": "fill-disk"})
    assert (result.returncode, status(folder)) == (1, "failed")
    assert re.fullmatch(r"Error: The disk is full.*\n.*checkpoint of step 2.*\n", result.stderr)
    assert [Checkpoint(path).damage() for path in (folder / "checkpoints").iterdir()] == [None]
    assert_same_run(tiny.train(*troubled), unbroken, tolerance=0)


def test_running_out_of_memory_names_what_to_try(ppo, model):
    # The key-value cache of this run would take 26 GB.
    roomy = model("llama", max_position_embeddings=10**8)
    huge = [f"model.path={roomy}", "sampling.max_new_tokens=20000000", "sampling.cache_tokens=1000000000"]
    result = tiny.command(*ppo, *huge, "parallel.max_memory_gb=4")
    assert result.returncode == 1
    assert re.fullmatch(r"Error: Rank 0 ran out of memory\. Lower train\.micro_batch_tokens.*zero3.*\n", result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("kind", soak.KINDS)
def test_a_short_soak(kind, tmp_path):
    report = soak.soak(tmp_path, {kind: 2}, seed=1)[kind]
    assert (report.kills, report.different) == (2, 0)
    assert report.compared
