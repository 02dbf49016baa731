"""CUDA and NCCL, against the CPU. `make test-gpu` runs these. Other tests see no GPU, to compare like with like."""

import collections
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
from support.gpu_kernels import CHECKS
from support.together import run_together

from alignlib.launch.machine import fallbacks
from alignlib.store.results import Result

pytestmark = pytest.mark.slow

VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES_FOR_TESTS"]}
PRESETS = ("single", "zero0", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload", "tp2")
LAYOUTS = {name: f"parallel={name}" for name in PRESETS}
LAYOUTS["offload-frozen"] = "parallel=zero1 parallel.offload_frozen=true parallel.max_memory_gb=4"
WITH_EVERY_JOB = ("single", "zero3")
# Heads as narrow as FlexAttention accepts, a key head for each rank of tp2, and room for rows of several blocks.
SHAPE = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024}
LONG = [" ".join([prompt] * 300)[: 150 + 30 * index] for index, prompt in enumerate(tiny.PROMPTS)]


@functools.cache
def gpus():
    counting = "import torch; print(torch.cuda.device_count())"
    return int(tiny.command(counting, launcher=[sys.executable, "-c"], env=VISIBLE).stdout)


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not gpus():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module")
def jobs(model, tmp_path_factory):
    """The arguments of each job, less its layout, and its precision on the GPU."""
    llama, scorer = model("llama", **SHAPE), model("llama", labels=1, seed=1, initializer_range=0.05, **SHAPE)
    gemma = model("gemma2", **SHAPE, sliding_window=200)  # with capped scores and logits
    rows = [pair | {"prompt": prompt} for pair, prompt in zip(tiny.PAIRS, LONG, strict=True)]
    data = tiny.write_rows(tmp_path_factory.mktemp("data") / "long.jsonl", rows)
    common = f"data.path={data} train.batch_size=5 train.max_steps=3 train.micro_batch_tokens=700"
    common += f" optimizer.lr=1e-3 optimizer.eps=1e-6 model.path={llama}"
    sampled = f"{common} sampling.max_new_tokens=12"
    vowels = " ".join(tiny.reward("vowels"))
    critic = f"reward=model reward_model.path={scorer} critic_optimizer.lr=1e-3 critic_optimizer.eps=1e-6"
    ppo = f"{sampled} algorithm=ppo buffer.epochs=1 {critic} algorithm.kl.estimator=full"
    fixed = f"{sampled} {vowels} algorithm=fixed-rows"
    listed = {
        "fp32": (f"{ppo} critic.gradient_checkpointing=true", "fp32"),
        "bf16": (fixed, "bf16"),
        "fp16": (fixed, "fp16"),
        "grpo": (f"{sampled} {vowels} algorithm=grpo algorithm.group_size=3 model.path={gemma}", "bf16"),
        "dpo": (f"{common} algorithm=dpo model.path={gemma} train.max_steps=1", "bf16"),
        "kd": (f"{common} algorithm=kd loss=jsd teacher.path={gemma} train.max_steps=1", "bf16"),
    }
    return {name: (words.split(), precision) for name, (words, precision) in listed.items()}


@pytest.fixture(scope="module")
def on_cpu(jobs, tmp_path_factory):
    """A function from a job's name to its run folder, in fp32."""
    return functools.cache(lambda name: tiny.train(*jobs[name][0], f"output_dir={tmp_path_factory.mktemp('cpu')}"))


@pytest.fixture(scope="module")
def on_gpu(jobs, tmp_path_factory):
    """A function from a layout and a job to its run folder, and the kernels that it reached on every rank.

    Each layout has a launch of its own, so one that hangs or crashes takes no other with it.
    """

    @functools.cache
    def launch(layout):
        home, listed = tmp_path_factory.mktemp(layout), {}
        ranks = 1 if layout == "single" else min(gpus(), 2)
        common = [*LAYOUTS[layout].split(), "checkpoint.every=2", f"plugins=[{tiny.SUPPORT / 'gpu_watch.py'}]"]
        for name, (arguments, precision) in jobs.items():
            if name == precision or layout in WITH_EVERY_JOB:
                listed[name] = [*arguments, *common, f"parallel.precision={precision}"]
        listed["resumed"] = [*listed["fp32"], f"crashed={home / 'fp32'}:2"]
        try:
            return ranks, run_together(ranks, listed, home, env=VISIBLE)
        except Exception as error:  # kept, or each test of the layout would wait for the same timeout
            return ranks, error

    def result(layout, name):
        if layout == "tp2" and gpus() < 2:
            pytest.skip("needs two GPUs")
        ranks, finished = launch(layout)
        if isinstance(finished, Exception):
            raise finished
        folder = finished(name)
        assert not (warnings := fallbacks(Result.read(folder))), "\n".join(warnings)
        files = [folder.with_name(f"{name}.rank-{rank}.json") for rank in range(ranks)]
        counts = [collections.Counter(json.loads(file.read_text())) for file in files]
        reached = functools.reduce(collections.Counter.__and__, counts)  # the least of any rank
        assert reached["FlexAttention"]
        assert layout != "single" or reached["passes with no wait"]
        return folder, reached

    return result


def column(folder, name):
    return [line[name] for line in tiny.steps(folder)]


@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_in_bf16_equals_a_naive_one(name):
    launcher = [sys.executable, "-m", "support.gpu_kernels"]
    result = tiny.command(name, launcher=launcher, cwd=tiny.SUPPORT.parent, env=VISIBLE, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ppo_in_fp32_trains_and_resumes_as_on_the_cpu(layout, on_gpu, on_cpu):
    folder, reached = on_gpu(layout, "fp32")
    assert_same_run(folder, on_cpu("fp32"))
    assert_same_run(on_gpu(layout, "resumed")[0], on_cpu("fp32"))
    assert layout == "tp2" or reached["graph replays"] > 10  # the self-check takes three


@pytest.mark.parametrize(
    ("layout", "name"),
    [(layout, name) for layout in LAYOUTS for name in ("bf16", "fp16")]
    + [(layout, name) for layout in WITH_EVERY_JOB for name in ("dpo", "kd")],
)
def test_half_precision_has_the_gradient_norms_of_the_cpu(layout, name, on_gpu, on_cpu):
    folder, reached = on_gpu(layout, name)
    assert column(folder, "grad_norm") == pytest.approx(column(on_cpu(name), "grad_norm"), rel=0.02)
    assert reached["products into fp32"] > 1  # the self-check takes one


@pytest.mark.parametrize("layout", WITH_EVERY_JOB)
def test_in_bf16_the_recorded_decoding_step_agrees_with_the_update(layout, on_gpu):
    """The two reach their log-probs through different kernels: a CUDA graph over a cache, and FlexAttention."""
    folder, reached = on_gpu(layout, "grpo")
    assert max(column(folder, "sampler_gap")) < 0.02
    assert min(column(folder, "grad_norm")) > 0
    assert reached["graph replays"] > 10
