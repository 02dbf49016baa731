"""CUDA and NCCL, against the CPU. The other tests see no GPU, so that they compare like with like."""

import functools
import json
import os
import sys

import pytest
from support import (
    plugins,  # noqa: F401
    tiny,
)
from support.experiments import assert_same_run
from support.pretend_gpu import FALLBACK
from support.pretend_gpu_jobs import with_wide_heads
from support.together import run_together

VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES_FOR_TESTS"]}
LAYOUTS = {name: f"parallel={name}" for name in ("zero0", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload")}
LAYOUTS["offload-frozen"] = "parallel=zero1 parallel.offload_frozen=true parallel.max_memory_gb=4"


@functools.cache
def gpus():
    return int(
        tiny.command(
            "import torch; print(torch.cuda.device_count())", launcher=[sys.executable, "-c"], env=VISIBLE
        ).stdout
    )


@pytest.fixture(scope="module")
def jobs(experiment, small, model):
    wide = with_wide_heads(model, key_heads=2)  # one for each rank of tp2
    policy, scorer = wide("llama"), wide("llama", labels=1, seed=1, initializer_range=0.05)
    ppo = [*experiment("ppo-critic"), f"model.path={policy}", f"reward_model.path={scorer}"]
    fixed = [*small, f"model.path={policy}", *tiny.reward("vowels"), "algorithm=fixed-rows"]
    return {"fp32": ppo, "bf16": fixed, "fp16": fixed}


@pytest.fixture(scope="module")
def on_gpu(jobs, tmp_path_factory):
    if not gpus():
        pytest.skip("needs a GPU")
    home, listed = tmp_path_factory.mktemp("gpu"), {}
    for layout, words in (LAYOUTS | {"tp2": "parallel=tp2"} if gpus() > 1 else LAYOUTS).items():
        for precision, arguments in jobs.items():
            job = [*arguments, *words.split(), f"parallel.precision={precision}", "checkpoint.every=2"]
            listed[f"{layout}-{precision}"] = job
        listed[f"{layout}-resumed"] = [*listed[f"{layout}-fp32"], f"crashed={home / f'{layout}-fp32'}:2"]
    return run_together(min(gpus(), 2), listed, home, env=VISIBLE)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("layout", [*LAYOUTS, "tp2"])
def test_a_gpu_trains_as_the_cpu_does(layout, precision, on_gpu, jobs, tmp_path):
    if layout == "tp2" and gpus() < 2:
        pytest.skip("needs two GPUs")
    actual, expected = on_gpu(f"{layout}-{precision}"), tiny.train(*jobs[precision], f"output_dir={tmp_path}")
    warnings = json.loads((actual / "run.json").read_text())["warnings"]
    assert [warning for warning in warnings if FALLBACK in warning] == []
    if precision == "fp32":
        assert_same_run(actual, expected)
        assert_same_run(on_gpu(f"{layout}-resumed"), expected)
    else:
        mine, theirs = ([line["grad_norm"] for line in tiny.steps(folder)] for folder in (actual, expected))
        assert mine == pytest.approx(theirs, rel=0.02)
