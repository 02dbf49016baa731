"""Each rank gets a GPU of its own, or all are refused before NCCL would fail. The GPUs are pretend ones."""

import json
import sys

import pytest
from support import tiny


def torchrun(*visible):
    place = {"WORLD_SIZE": str(len(visible)), "LOCAL_WORLD_SIZE": str(len(visible))}
    return [
        place | {"RANK": str(rank), "LOCAL_RANK": str(rank), "CUDA_VISIBLE_DEVICES": gpus}
        for rank, gpus in enumerate(visible)
    ]


def slurm(*visible):
    step = {"SLURM_STEP_NUM_TASKS": str(len(visible)), "SLURM_JOB_ID": "7"}
    return [
        step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "CUDA_VISIBLE_DEVICES": gpus}
        for rank, gpus in enumerate(visible)
    ]


ACCEPTED = {  # the ranks' variables, and the index of each one's GPU
    "all-see-all": (torchrun("0,1", "0,1"), [0, 1]),
    "slurm-shows-each-its-own": (slurm("0", "1"), [0, 0]),
    "a-wrapper-shows-each-its-own": (torchrun("3", "5"), [0, 0]),
}
REFUSED = {  # the ranks' variables, and the number of GPUs
    "two-on-one": (torchrun("0", "0"), 1),
    "three-on-two": (torchrun("0,1", "0,1", "0,1"), 2),
    "two-tasks-on-one": (slurm("4", "4"), 1),
}


@pytest.fixture(scope="module")
def joined():
    launches = {name: ranks for name, (ranks, _) in (ACCEPTED | REFUSED).items()}
    words = ["-m", "support.gpu_launches", json.dumps(launches)]
    result = tiny.command(*words, launcher=[sys.executable], cwd=tiny.SUPPORT.parent)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ACCEPTED)
def test_ranks_with_a_gpu_each_join(name, joined):
    assert joined[name] == [f"cuda:{index}, LOCAL_RANK={index}" for index in ACCEPTED[name][1]]


@pytest.mark.parametrize("name", REFUSED)
def test_ranks_that_share_a_gpu_are_all_refused_before_any_collective(name, joined):
    ranks, gpus = REFUSED[name]
    (error,) = set(joined[name])
    assert f"({len(ranks)}) than they have GPUs ({gpus})" in error and "--nproc-per-node" in error
    assert error.endswith("Collectives: 0")
