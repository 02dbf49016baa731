"""Which folder each job of a sweep gets, and how often it is composed. The jobs train in the test's own process."""

import json
from pathlib import Path
from unittest import mock

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from support.isolation import train_in_this_process

from alignlib.cli.main import main
from alignlib.core import storage
from alignlib.launch.run import Run

RATES = "optimizer.lr=1e-3,2e-3,3e-3"


@pytest.fixture
def sweep(model, pairs_file, tmp_path, monkeypatch):
    """Runs a sweep of one-step jobs into `out`."""
    monkeypatch.chdir(tmp_path)
    train_in_this_process(monkeypatch)
    Path("base.yaml").write_text(
        f"algorithm: sft\nmodel.path: {model()}\ndata.path: {pairs_file}\ntrain: {{max_steps: 1, batch_size: 2}}"
    )

    def run(*words):
        assert main(["-m", "base.yaml", "output_dir=out", *words]) == 0

    return run


@pytest.fixture
def started(monkeypatch):
    """Makes `hydra/launcher=basic` a queue that starts the last job first. Lists the jobs as they start."""
    basic = next(each for each in Plugins.instance().discover(Launcher) if each.__name__ == "BasicLauncher")
    launch, order = basic.launch, []

    def last_first(launcher, jobs, initial_job_idx):
        returns = []
        for index, words in reversed(list(enumerate(jobs, initial_job_idx))):
            order.append(float(words[0].partition("=")[2]))
            returns.insert(0, launch(launcher, [words], index)[0])
        return returns

    monkeypatch.setattr(basic, "launch", last_first)
    return order


@pytest.fixture
def compositions(monkeypatch):
    """Gets an entry each time that Hydra composes a run's settings."""
    load, calls = ConfigLoaderImpl.load_configuration, []

    def counted(loader, config_name, *arguments, **options):
        if config_name == "alignlib_primary":
            calls.append(config_name)
        return load(loader, config_name, *arguments, **options)

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", counted)
    return calls


def rates_by_folder():
    files = sorted(Path("out").glob("*/run.json"))
    return {int(file.parent.name): json.loads(file.read_text())["config"]["optimizer"]["lr"] for file in files}


def test_folder_n_holds_job_n_though_the_first_job_starts_last(sweep, started):
    sweep("hydra/launcher=basic", RATES)
    assert started == [3e-3, 2e-3, 1e-3]
    assert rates_by_folder() == {0: 1e-3, 1: 2e-3, 2: 3e-3}


def test_a_searchs_trials_are_numbered_in_order_too_and_composed_once(sweep, started, compositions):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=2", "sweep.metric=loss"]
    sweep("hydra/launcher=basic", *search, "optimizer.lr=interval(1e-4,1e-3)")
    assert rates_by_folder() == {0: started[1], 1: started[0]}
    assert len(compositions) == 1  # the trials differ in no preset


def test_a_sweep_folder_of_the_release_keeps_its_numbers_as_its_grid_grows(sweep, started):
    released = [
        {
            "settings": [f"optimizer.lr={rate}"],
            "label": f"Job {number} (optimizer.lr={rate})",
            "attempt": "0123456789abcdef0123456789abcdef",
            "status": "unfinished",
            "error": None,
            "result": "",
        }
        for number, rate in enumerate([0.003, 0.002])
    ]
    Path("out").mkdir()
    Path("out/sweep.json").write_text(json.dumps({"format_version": 1, "jobs": released}))
    sweep("hydra/launcher=basic", f"{RATES},4e-3")
    assert rates_by_folder() == {0: 3e-3, 1: 2e-3, 2: 1e-3, 3: 4e-3}


def test_each_stage_is_composed_once_for_all_the_jobs(sweep, compositions):
    Path("stages.yaml").write_text("stages: {first: {seed: 1}, second: {model: 'stage:first'}}")
    sweep("stages.yaml", "optimizer.lr=1e-3,2e-3")
    assert len(compositions) == 2
    config = json.loads(Path("out/1/second/run.json").read_text())["config"]
    assert (config["model"]["path"], config["optimizer"]["lr"]) == (str(Path("out/1/first/model").absolute()), 2e-3)


def test_the_work_before_the_first_job_does_not_grow_with_the_grid(sweep):
    def work_until_first_job(*words):
        with (
            mock.patch.object(ConfigLoaderImpl, "load_configuration", autospec=True, side_effect=load) as loads,
            mock.patch.object(storage, "replace_text", wraps=storage.replace_text) as writes,
            mock.patch.object(Run, "do", side_effect=SystemExit),
            pytest.raises(SystemExit),
        ):
            sweep(*words)
        return loads.call_count, writes.call_count

    load = ConfigLoaderImpl.load_configuration
    assert work_until_first_job("seed=range(200)") == work_until_first_job("seed=range(2)")
