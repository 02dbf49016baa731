"""How a sweep's command is taken apart, and what makes two jobs the same."""

from pathlib import Path

from alignlib.config.compose.request import Request
from alignlib.sweeps.request import SweepRequest


def sweep_of(*words):
    return SweepRequest.of(Request.parse(words))


def test_a_job_is_the_same_when_a_fixed_value_becomes_one_of_a_list():
    fixed, swept = sweep_of("optimizer.lr=1e-5"), sweep_of("optimizer.lr=1e-5,1")
    assert fixed.identity([]) == swept.identity(["++optimizer.lr=1e-05"]) == ["optimizer.lr=1e-05"]


def test_the_default_folder_is_the_releases_whatever_the_layout_and_length():
    words = ["algorithm=sft", "seed=1,2"]
    assert sweep_of(*words).folder() == Path("runs/sweep-c0ee9bea")
    assert sweep_of(*words, "parallel=zero3", "train.max_steps=2").folder() == sweep_of(*words).folder()
    assert sweep_of(*words, "model=gpt2").folder() != sweep_of(*words).folder()


def test_the_paths_in_a_files_grid_are_found_beside_it(tmp_path):
    (tmp_path / "a.txt").touch()
    (tmp_path / "grid.yaml").write_text("hydra: {sweeper: {params: {data.path: 'a.txt,team/rows'}}}")
    sweep = sweep_of(str(tmp_path / "grid.yaml"))
    jobs = map(sweep.job, sweep.grid())
    assert [job.compose()["data"]["path"] for job in jobs] == [str(tmp_path / "a.txt"), "team/rows"]


def test_naming_our_own_launcher_is_the_same_as_naming_none():
    assert sweep_of("hydra/launcher=alignlib", "seed=1,2").plugins == sweep_of("seed=1,2").plugins == {}
