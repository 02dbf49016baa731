"""Two nodes, as two launchers on the loopback address."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import tiny
from support.experiments import assert_same_run

from alignlib.distributed.ranks import is_launched


def launcher_of(kind, node, port, folder):
    """The command and the variables of one node."""
    if kind == "slurm":
        variables = {"SLURM_PROCID": node, "SLURM_LOCALID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_JOB_ID": 7}
        return [sys.executable, "-m"], variables | {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": port}
    meeting = [f"--node_rank={node}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    if kind == "torchrun":
        return [Path(sys.executable).with_name("torchrun"), "--nnodes=2", *meeting, "-m"], {}
    (folder / "hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    return [
        Path(sys.executable).with_name("deepspeed"),
        f"--hostfile={folder / 'hosts'}",
        "--no_ssh",
        *meeting,
        "--module",
    ], {}


def on_two_nodes(kind, arguments, folder, seconds_apart=0):
    port, nodes = tiny.free_port(), []
    try:
        for node in (0, 1):
            time.sleep(node * seconds_apart)
            words, variables = launcher_of(kind, node, port, folder)
            environment = (
                os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | {key: str(value) for key, value in variables.items()}
            )
            with (folder / f"node-{node}.out").open("w") as output:
                nodes.append(
                    subprocess.Popen(
                        [*words, "alignlib", *arguments], cwd=folder, env=environment, stdout=output, stderr=output
                    )
                )
        codes = [node.wait(200) for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    return codes, "".join((folder / f"node-{node}.out").read_text() for node in (0, 1))


@pytest.mark.parametrize("kind", ["torchrun", pytest.param("deepspeed", marks=pytest.mark.slow), "slurm"])
def test_two_nodes_that_start_seconds_apart_share_one_folder_and_train_the_same_model(kind, ppo, tmp_path):
    if kind == "deepspeed" and shutil.which("nvidia-smi"):
        pytest.skip("this launcher would give both nodes the same GPU, which NCCL refuses")
    codes, output = on_two_nodes(kind, [*ppo, "parallel=zero3", "output_dir=null"], tmp_path, seconds_apart=2)
    assert codes == [0, 0], output
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "run.json").read_text())["ranks"] == 2
    assert_same_run(folder, tiny.train(*ppo, f"output_dir={tmp_path / 'single'}"))


def test_a_failure_on_one_node_stops_the_other_and_is_shown_once(ppo, tmp_path):
    codes, output = on_two_nodes("slurm", [*ppo, *tiny.reward("raises_on_the_last_rank")], tmp_path)
    assert codes == [1, 2]
    assert [line[:26] for line in output.splitlines() if "Error" in line] == ["Error: The reward function"]
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "failed"


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],b", "gpu03"), ("a,b[1-2]", "a"), ("r[1-2]n[07,9]", "r1n07")]
)
def test_slurms_first_node_is_the_meeting_place(nodes, first, monkeypatch):
    slurm = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_ID": "12345"}
    monkeypatch.setattr(os, "environ", slurm | {"SLURM_STEP_NODELIST": nodes})
    assert is_launched()
    assert [os.environ[key] for key in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE")] == [
        first,
        "22345",
        "3",
        "4",
    ]
