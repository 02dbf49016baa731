"""Repeating a sweep: which jobs are run again. The jobs train in the test's own process."""

import json
import shutil
from pathlib import Path

import pytest
from support import tiny
from support.isolation import train_in_this_process

from alignlib.cli.main import main
from alignlib.launch.run import Run


@pytest.fixture
def sweep(model, tmp_path, monkeypatch):
    """Runs a sweep of one-step jobs into `out`. Returns its exit status, and the runs that were started."""
    monkeypatch.chdir(tmp_path)
    train_in_this_process(monkeypatch)
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.PAIRS)
    Path("base.yaml").write_text(
        f"algorithm: sft\nmodel.path: {model()}\ndata.path: rows.jsonl\ntrain: {{max_steps: 1, batch_size: 2}}\n"
    )
    do, started = Run.do, []

    def counted(run, job, isolated):
        started.append(run._config.output_dir.removeprefix("out/"))
        return do(run, job, isolated)

    monkeypatch.setattr(Run, "do", counted)

    def run(*words):
        started.clear()
        return main(["-m", "base.yaml", "output_dir=out", *words]), list(started)

    return run


def append(name, text):
    Path(name).write_text(Path(name).read_text() + text)


@pytest.mark.parametrize("launcher", ["alignlib", "basic"])
def test_finished_jobs_start_nothing_and_stay_in_the_table(sweep, launcher, capsys):
    assert sweep("seed=0,1", f"hydra/launcher={launcher}") == (0, ["0", "1"])
    first = capsys.readouterr().out
    assert "Sweeping 2 jobs in out" in first
    assert "(1 of 2 done)" in first
    table = Path("out/comparison.csv").read_text()
    assert sweep("seed=0,1", f"hydra/launcher={launcher}", "log.every=5") == (0, [])
    assert Path("out/comparison.csv").read_text() == table
    assert "Job 1 (seed=1) had already finished: loss" in capsys.readouterr().out
    assert sweep("seed=2,1,0", f"hydra/launcher={launcher}") == (0, ["2"])
    assert "(3 of 3 done)" in capsys.readouterr().out


def test_a_search_gets_the_same_values_from_its_finished_trials(sweep):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "sweep.metric=loss", "seed=range(1000000)"]
    assert sweep(*search) == (0, ["0", "1"])
    best = Path("out/optimization_results.yaml").read_text()
    assert sweep(*search) == (0, [])
    assert Path("out/optimization_results.yaml").read_text() == best


def test_a_longer_run_goes_on_and_then_counts_as_finished(sweep):
    sweep("seed=range(1)")
    assert sweep("seed=range(1)", "train.max_steps=2") == (0, ["0"])
    assert len(tiny.steps("out/0")) == 2
    assert sweep("seed=range(1)", "train.max_steps=2") == (0, [])


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("base.yaml", "optimizer.lr: 0.5", "optimizer.lr was"),
        ("rows.jsonl", json.dumps(tiny.PAIRS[0]) + "\n", "content of data is different"),
    ],
)
def test_a_job_whose_settings_or_data_have_changed_is_not_taken_for_finished(sweep, file, line, message, capsys):
    sweep("seed=range(1)")
    append(file, line)
    assert sweep("seed=range(1)") == (1, ["0"])
    assert message in capsys.readouterr().err
    assert sweep("seed=range(1)", "checkpoint.allow_changes=true") == (0, ["0"])
    assert sweep("seed=range(1)") == (1, ["0"])


@pytest.mark.parametrize("target", ["scores.py:score", "scores_of_a_sweep:score"])
def test_nor_is_one_whose_reward_function_has_changed(sweep, target, tmp_path, monkeypatch, capsys):
    file = target.partition(":")[0].removesuffix(".py") + ".py"
    Path(file).write_text("def score(responses):\n    return list(map(len, responses))\n")
    monkeypatch.syspath_prepend(tmp_path)
    words = ["algorithm=ppo", "reward=function", f"reward.target={target}", "sampling.max_new_tokens=2"]
    sweep(*words)
    assert sweep(*words) == (0, [])
    append(file, "LIMIT = 1\n")
    assert sweep(*words) == (1, ["0"])
    assert "content of reward is different" in capsys.readouterr().err


def test_a_file_that_was_only_touched_and_a_sweep_json_of_the_release_each_cost_one_look(sweep):
    sweep("seed=range(1)")
    Path("rows.jsonl").touch()
    assert [sweep("seed=range(1)") for _ in range(2)] == [(0, ["0"]), (0, [])]
    saved = json.loads(Path("out/sweep.json").read_text())
    del saved["jobs"][0]["stamp"]
    Path("out/sweep.json").write_text(json.dumps(saved))
    assert [sweep("seed=range(1)") for _ in range(2)] == [(0, ["0"]), (0, [])]


@pytest.mark.parametrize("lost", ["", "model", "model/model.safetensors", "metrics.jsonl"])
def test_status_0_means_that_the_results_are_there(sweep, lost):
    sweep("seed=0,1")
    path = Path("out/1", lost)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    status, started = sweep("seed=0,1")
    assert started == ["1"]
    assert (status == 0) == (Path("out/1/model/model.safetensors").exists() and Path("out/1/metrics.jsonl").exists())


def test_every_stage_of_a_job_counts(sweep):
    append("base.yaml", "stages: {first: {seed: 1}, second: {model: 'stage:first'}}")
    assert sweep() == (0, ["0/first", "0/second"])
    assert sweep() == (0, [])
    shutil.rmtree("out/0/first")
    assert sweep() == (0, ["0/first", "0/second"])


def test_a_mistake_that_there_was_no_time_to_find_fails_its_job_alone(sweep, monkeypatch, capsys):
    monkeypatch.setattr("alignlib.sweeps.checks.EARLY_SECONDS", -1)
    assert sweep("seed=0,-1,2") == (1, ["0", "2"])
    output = capsys.readouterr()
    assert "The settings of 1 were checked" in output.out
    assert "(3 of 3 done, 1 failed)" in output.out
    assert "Job 1 (seed=-1) failed: seed=-1" in output.err


def test_another_export_dtype_exports_the_same_jobs_again(sweep):
    sweep("seed=range(1)")
    assert sweep("seed=range(1)", "export.dtype=fp32") == (0, [])
    assert [sweep("seed=range(1)", "export.dtype=bf16") for _ in range(2)] == [(0, ["0"]), (0, [])]
    assert json.loads(Path("out/0/model/config.json").read_text())["dtype"] == "bfloat16"
