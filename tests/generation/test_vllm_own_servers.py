"""Runs that start their own real servers."""

import re
import subprocess
import sys
import time

import psutil
import pytest
from support import tiny
from support.vllm_servers import LONG_PROMPTS, PROGRAM, SHAPE, servers_below

from alignlib.core.errors import RunError
from alignlib.launch import machine

pytestmark = pytest.mark.vllm


@pytest.fixture
def own(model, tmp_path):
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", LONG_PROMPTS)
    run = ["algorithm=grpo", "algorithm.group_size=2", *tiny.reward("vowels"), "sampling.max_new_tokens=8"]
    run += [f"model.path={model('llama', **SHAPE)}", f"data.path={prompts}", "train.batch_size=4", "optimizer.lr=1e-2"]
    return [*run, "generator=vllm", f"generator.command={PROGRAM}", f"output_dir={tmp_path / 'run'}"]


def until(condition, process):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_a_server_that_dies_is_restarted_and_none_outlives_the_run(own, tmp_path):
    """The template adds tokens, so the server starts on a model that the run has written."""
    words = [*own, "data.template=chatml", "train.max_steps=10000", "generator.lag=1"]
    command = [sys.executable, "-m", "alignlib", *words]
    metrics = tmp_path / "run/metrics.jsonl"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 2, run)
            first = servers_below(run.pid)
            listening = [each for process in first for each in process.net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
            assert {process.environ()["VLLM_NO_USAGE_STATS"] for process in first[:1]} == {"1"}
            next(process for process in first if "EngineCore" in process.name()).kill()
            steps = metrics.read_text().count("\n")
            until(lambda: metrics.read_text().count("\n") >= steps + 4, run)
            second = servers_below(run.pid)
        finally:
            run.kill()
    assert len(second) > 2 and not set(first) & set(second)
    _, left = psutil.wait_procs([*first, *second], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    lines = tiny.steps(tmp_path / "run")
    assert [(line["step"], line["staleness"]) for line in lines[1:]] == [(step, 1) for step in range(2, len(lines) + 1)]
    assert len(re.findall("--served-model-name", (tmp_path / "run/logs/vllm-0.log").read_text())) == 2


def test_the_wrong_log_prob_mode_stops_the_run_and_its_server(own):
    with pytest.raises(RunError, match="--logprobs-mode processed_logprobs"):
        tiny.train(*own, "generator.arguments=['--logprobs-mode=raw_logprobs']", "generator.tolerance=10")
    assert not servers_below(psutil.Process().pid)


def test_the_doctors_trial_syncs_a_server(tmp_path):
    machine.save_trial_inputs(tmp_path)
    result = machine.take_trial_step(tmp_path, [*machine.VLLM_TRIAL, f"generator.command={PROGRAM}"], devices=1)
    assert result.final["mismatch/probe"] < 1e-3


def test_a_server_that_cannot_start_says_why(own):
    with pytest.raises(RunError, match=r"did not start: .*unrecognized arguments: --no-such-flag\nIts log is .*vllm-0"):
        tiny.train(*own, "generator.arguments=['--no-such-flag']")
