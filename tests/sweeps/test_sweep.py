"""`alignlib -m`, with Hydra's real sweepers and launchers."""

import csv
import json
import re

import pytest
import yaml
from support import tiny
from support.wandb_files import wandb_records

from alignlib.cli.main import main

PLUGIN = """
import alignlib, dataclasses, os

@alignlib.register("loss", "fragile")
@dataclasses.dataclass
class Fragile(alignlib.PreferenceLoss):
    def per_pair(self, chosen, rejected):
        self.calls = getattr(self, "calls", 0) + 1
        if self.beta == 0.2 and self.calls == 3 and not os.path.exists("fixed"):
            raise ZeroDivisionError
        return self.beta + (self.reward(rejected) - self.reward(chosen)) * 1e-3
"""

# A Hydra callback that holds the first job back until the second has started, as a Slurm queue may.
FIRST_STARTS_LAST = """
import os, time
from hydra.experimental.callback import Callback

class Hold(Callback):
    def on_job_start(self, config, **_):
        for _ in range(4000):
            if config.hydra.job.num == 1 or os.path.exists("out/1") or os.path.exists("out/0"):
                return
            time.sleep(0.05)
"""


@pytest.fixture
def sweep(offline, model, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "team.yaml").write_text(f"plugins: [plugin.py]\nalgorithm: dpo\nloss: fragile\nmodel.path: {model()}")
    return lambda *words, **options: tiny.command("-m", "team.yaml", *offline, *words, cwd=tmp_path, **options)


def table(folder):
    with (folder / "comparison.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_failure_stops_no_other_job_and_the_same_command_resumes_it(sweep, tmp_path):
    words = ["loss.beta=0.3,0.2,0.1", "checkpoint.every=2", "sweep.jobs=2", "log.wandb=true"]
    result = sweep(*words, env={"WANDB_MODE": "offline"})
    (folder,) = (tmp_path / "runs").iterdir()
    assert result.returncode == 1
    assert re.match(
        r"Job 1 \(loss.beta=0.2\) failed: ZeroDivisionError(.|\n)*1 of the sweep's jobs failed", result.stderr
    )
    assert "ZeroDivisionError" in (folder / "1/logs/rank-0.log").read_text()
    assert [(row["run"], row["status"]) for row in table(folder)] == [
        ("2", "finished"),
        ("0", "finished"),
        ("1", "failed"),
    ]
    assert re.search(r"By loss, lowest first\s+run +status +steps +loss.beta +loss", result.stdout)
    assert result.stdout.index("Job 1 (loss.beta=0.2) starts") < result.stdout.index("has finished")

    (tmp_path / "fixed").touch()
    finished = (folder / "0/metrics.jsonl").read_text()
    result = sweep(*words, env={"WANDB_MODE": "offline"})
    assert result.returncode == 0, result.stderr
    assert [row["loss.beta"] for row in table(folder)] == ["0.1", "0.2", "0.3"]
    assert (folder / "0/metrics.jsonl").read_text() == finished
    assert "Resuming from" in (folder / "1.log").read_text()

    # Each job is one wandb run of its own, and each attempt at it is closed with its true status.
    attempts = [wandb_records(folder / job) for job in "012"]
    assert [[each["exit"] for each in own] for own in attempts] == [[0], [1, 0], [0]]
    assert [len({each["id"] for each in own}) for own in attempts] == [1, 1, 1]
    assert len({own[0]["id"] for own in attempts}) == 3
    assert [(own[0]["group"], own[0]["config"]["loss"]["beta"]) for own in attempts] == [
        (folder.name, beta) for beta in (0.3, 0.2, 0.1)
    ]


def test_optuna_gets_the_metric_and_its_direction(sweep, tmp_path):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "sweep.jobs=2", "loss.beta=tag(log,interval(1,9))"]
    result = sweep(*search, "sweep.metric=grad_norm", "output_dir=search")
    assert result.returncode == 0, result.stderr
    best, rows = yaml.safe_load((tmp_path / "search/optimization_results.yaml").read_text()), table(tmp_path / "search")
    assert best["best_value"] == float(rows[0]["grad_norm"]) > float(rows[1]["grad_norm"])
    assert list(best["best_params"].values()) == [float(rows[0]["loss.beta"])]


def test_submitit_keeps_the_grids_order_runs_several_ranks_and_reports_a_failure(sweep, tmp_path):
    (tmp_path / "queue_order.py").write_text(FIRST_STARTS_LAST)
    launcher = ["hydra/launcher=submitit_local", "+hydra.callbacks.hold._target_=queue_order.Hold"]
    result = sweep(*launcher, "loss.beta=0.1,0.2", "parallel=zero3", "parallel.devices=2", "output_dir=out")
    assert result.returncode == 1
    assert "Job 1 (loss.beta=0.2) failed: ZeroDivisionError" in result.stderr
    facts = [json.loads((tmp_path / "out" / job / "run.json").read_text()) for job in "01"]
    assert [(each["status"], each["ranks"]) for each in facts] == [("finished", 2), ("failed", 2)]
    assert any((tmp_path / "out/.submitit").iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer.lr=interval(0,1)", "add hydra/sweeper=optuna"),
        ("hydra/sweeper=optuna optimizer.lr=interval(0,1)", "Set sweep.metric"),
        ("seed=1,2 sweep.metrik=a", "sweep.metrik is not a key"),
        ("output_dir=a,b", "cannot be swept"),
        ("seed=1,2 hydra/launcher=submitit_local hydra.launcher.timeout_mins=1", "timeout_mins"),
        ("seed=1,2 hydra/launcher=submitit_local sweep.jobs=2", "sweep.jobs is for alignlib's own launcher"),
    ],
)
def test_a_sweep_that_cannot_work_starts_no_job(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["-m", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
