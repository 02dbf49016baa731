"""Four ranks share the work of saving and resuming. support/saving_jobs.py is what each of them does."""

import json
import sys

import pytest
from support import tiny
from support.experiments import assert_same_run
from support.run_files import checkpoint_names
from support.together import crashed_copy

from alignlib.store.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def arguments(offline, model):
    return [*offline, "algorithm=sft", f"model.path={model('llama')}", "checkpoint.every=2"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("four-ranks")


@pytest.fixture(scope="module")
def reports(arguments, home):
    """A function from a topic to what each rank says about it."""
    (home / "own-disk/unshared/logs").mkdir(parents=True)  # as an earlier run on that node would have left it
    words = ["-m", "support.saving_jobs", home, *arguments]
    result = tiny.command(*words, launcher=[sys.executable], cwd=tiny.SUPPORT.parent, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    found = [json.loads((home / f"rank-{rank}.json").read_text()) for rank in range(4)]
    return lambda topic: [report[topic] for report in found]


def assert_shared_out(counts, kind, folder, steps):
    """Each byte of these checkpoints' pieces was one rank's work, and no rank had more than 35% of them."""
    files = [file for step in steps for file in (folder / f"checkpoints/step-{step}").glob("*.safetensors")]
    total, shares = sum(file.stat().st_size for file in files), [each[kind] for each in counts]
    assert sum(shares) == total
    assert max(shares) <= 0.35 * total


def test_each_rank_writes_a_share_and_reads_nothing_back(reports, home):
    assert_shared_out(reports("zero3"), "bytes written", home / "zero3", [2, 3])
    assert [list(counts) for counts in reports("zero3")] == [["bytes written"]] * 4
    assert_shared_out(reports("resumed"), "bytes written", home / "resumed", [3])


@pytest.mark.parametrize("kind", ["bytes hashed", "bytes loaded"])
def test_each_rank_reads_a_share_in_a_resume(kind, reports, home):
    assert_shared_out(reports("resumed"), kind, home / "resumed", [2])


def test_the_checkpoint_goes_on_alike_on_one_rank_and_on_another_four(reports, home, arguments, tmp_path):
    unbroken = tiny.train(*arguments, f"output_dir={tmp_path / 'unbroken'}")
    alone = tiny.train(*arguments, f"output_dir={crashed_copy(home / 'zero3', tmp_path / 'alone', 2)}")
    for resumed in (alone, home / "resumed"):
        assert_same_run(resumed, unbroken)
        assert tiny.steps(resumed)[:2] == tiny.steps(home / "zero3")[:2]  # with their times, so they were not run again


def test_one_ranks_full_disk_is_every_ranks_error_and_leaves_the_checkpoint_before(reports, home):
    (error,) = set(reports("full disk"))
    assert "File too large" in error and ".step-2/policy-00003.safetensors" in error
    facts = json.loads((home / "full/run.json").read_text())
    assert facts["status"] == "failed" and facts["error"].startswith("The disk is full")
    assert checkpoint_names(home / "full") == ["step-1"]
    assert Checkpoint(home / "full/checkpoints/step-1").damage() is None


def test_every_rank_hears_of_damage_whichever_finds_it(reports):
    for found in reports("damage"):
        assert len(found) == 8
        assert found == {name: f"{name} is not as it was written" for name in found}


def test_a_node_with_its_own_copy_of_the_folder_is_refused_before_training(reports, home):
    assert set(reports("own disk")) == {
        "UserError: Not every node can see unshared. Put output_dir on a shared file system."
    }
    assert not (home / "unshared/metrics.jsonl").exists()


def test_a_checkpoint_that_only_one_node_cannot_read_is_not_called_damaged(reports):
    (error,) = set(reports("bad mount"))
    assert error.startswith("UserError") and "is sound on rank 0, but not on rank 2" in error


def test_the_store_and_every_group_wait_two_hours(reports):
    for seconds in reports("timeouts"):
        # The store, the world, DeepSpeed's copy of it, its two groups for tensor parallelism, and NCCL's default.
        assert len(seconds) >= 6
        assert set(seconds) == {7200}


def test_the_main_ranks_result_is_broadcast(reports):
    assert reports("on_main") == [["c10d::allreduce_", "c10d::broadcast_"]] * 4
