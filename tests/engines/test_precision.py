"""Half precision, overflow and quantisation, on every engine."""

import functools
import json

import pytest
import torch
from support import (
    plugins,  # noqa: F401
    tiny,
)
from support.together import run_together
from torch.testing import assert_close

from alignlib import RunError
from alignlib.store.checkpoint import Checkpoint

LAYOUTS = ["single", "zero0", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload", "tp2"]
HALVES = [(layout, precision) for layout in LAYOUTS for precision in ("bf16", "fp16")]
OVERFLOWS = [
    (layout, role) for layout in ("single", "zero0", "zero1", "zero2", "zero3") for role in ("policy", "critic")
]
QUANTISED = [(layout, bits) for layout in ("zero0", "zero2") for bits in ("4bit", "8bit")]
SPLITS = ["qwen3", "mistral", "gemma", "gemma2"]  # the layout test has Llama, Qwen2 and OPT


@pytest.fixture(scope="module")
def run(small, model, tmp_path_factory):
    """A function from a job's name to its folder. Jobs on `single` run here, and the rest share a launch."""
    common = [*small, f"model.path={model('llama')}", *tiny.reward("vowels"), "train.micro_batch_tokens=30"]
    fixed = [*common, "algorithm=fixed-rows"]
    overflowing = [*common, "algorithm=overflowing", "algorithm.steps=[2]", f"critic.path={model('llama')}"]
    overflowing += ["parallel.precision=fp16", "optimizer.schedule=linear", "checkpoint.every=1", "checkpoint.keep=3"]
    jobs = {"single-fp32": fixed}
    for layout, precision in HALVES:
        jobs[f"{layout}-{precision}"] = [*fixed, f"parallel={layout}", f"parallel.precision={precision}"]
    for layout, role in OVERFLOWS:
        jobs[f"{layout}-{role}"] = [*overflowing, f"parallel={layout}", f"algorithm.role={role}"]
    for layout, bits in [*QUANTISED, ("single", "4bit"), ("single", "8bit")]:
        jobs[f"{layout}-{bits}"] = [*fixed, f"parallel={layout}", f"model.quantization={bits}", "model.lora.rank=2"]
    for layout in ("single", "tp2"):
        jobs |= {f"{layout}-{name}": [*fixed, f"parallel={layout}", f"model.path={model(name)}"] for name in SPLITS}
    home = tmp_path_factory.mktemp("precision")
    finished = run_together(2, {name: job for name, job in jobs.items() if not name.startswith("single")}, home)

    @functools.cache
    def folder_of(name):
        return tiny.train(*jobs[name], f"output_dir={home / name}") if "single" in name else finished(name)

    return folder_of


def column(folder, name):
    return [line[name] for line in tiny.steps(folder)]


@pytest.mark.parametrize(("layout", "precision"), HALVES)
def test_half_precision_has_the_gradient_norm_of_fp32(layout, precision, run):
    half, full = run(f"{layout}-{precision}"), run("single-fp32")
    assert column(half, "grad_norm") == pytest.approx(column(full, "grad_norm"), rel=0.02)
    assert column(half, "loss") != pytest.approx(column(full, "loss"), abs=1e-5)
    # The result comes from the fp32 masters, which hold more than half precision can.
    weight = tiny.weights(half)["model/lm_head.weight"]
    assert not torch.equal(weight, weight.to({"bf16": torch.bfloat16, "fp16": torch.float16}[precision]).float())


@pytest.mark.parametrize(("layout", "role"), OVERFLOWS)
def test_an_overflow_in_one_model_skips_both(layout, role, run):
    folder = run(f"{layout}-{role}")
    checkpoints = [Checkpoint(folder / "checkpoints" / f"step-{step}") for step in (1, 2, 3)]
    for name in ("policy", "critic"):
        first, second, third = ({(key, slot): value for key, slot, value in each.tensors(name)} for each in checkpoints)
        assert_close(second, first, atol=0, rtol=0)
        assert any(not torch.equal(third[key], first[key]) for key in first)
        assert checkpoints[2].state["learners"][name]["loss_scale"]["value"] == (128 if name == role else 256)
    assert column(folder, "skipped_updates") == [0, 1, 0]
    assert column(folder, "lr") == pytest.approx([1e-3, 2e-3 / 3, 2e-3 / 3])


def test_a_run_of_overflows_is_fatal(ppo):
    with pytest.raises(RunError, match=r"20 updates in a row overflowed.*parallel\.precision=bf16"):
        tiny.train(*ppo, "algorithm=overflowing", "algorithm.steps=[2]", "buffer.epochs=20", "parallel.precision=fp16")


def test_in_fp32_a_gradient_that_is_not_finite_is_fatal_and_the_checkpoint_stays(ppo, tmp_path):
    with pytest.raises(RunError, match=r"(?s)not finite.*checkpoint of step 1: alignlib resume"):
        tiny.train(*ppo, "algorithm=overflowing", "algorithm.steps=[2]", "checkpoint.every=1")
    assert Checkpoint(tmp_path / "run" / "checkpoints" / "step-1").damage() is None
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "failed"


@pytest.mark.parametrize(("layout", "bits"), QUANTISED)
def test_a_quantised_base_trains_alike_on_every_layout(layout, bits, run):
    actual, expected = run(f"{layout}-{bits}"), run(f"single-{bits}")
    assert column(actual, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.02)
    assert column(expected, "loss")[0] != pytest.approx(column(run("single-fp32"), "loss")[0], abs=1e-4)
    assert tiny.plain_model(actual / "model").lm_head.weight.dtype == torch.float32


@pytest.mark.parametrize("name", SPLITS)
def test_the_other_splittable_architectures(name, run):
    actual, expected = run(f"tp2-{name}"), run(f"single-{name}")
    assert column(actual, "grad_norm") == pytest.approx(column(expected, "grad_norm"), abs=1e-4)
    assert_close(tiny.weights(actual), tiny.weights(expected), atol=1e-4, rtol=0)


def test_each_role_has_its_own_precision_and_quantisation(small, model):
    roles = ["reward=model", f"reward_model.path={model('llama', labels=1)}", "reward_model.quantization=8bit"]
    roles += ["critic.precision=fp32", "reference.quantization=4bit", "parallel.precision=bf16"]
    run = tiny.session(*small, f"model.path={model('llama')}", *roles)
    kinds = [
        role.engine.network.model.model.layers[0].mlp.up_proj.weight.dtype
        for role in (run.policy, run.critic, run.reference)
    ]
    assert kinds == [torch.bfloat16, torch.float32, torch.uint8]
    assert tiny.take_step(run, 1)["critic_grad_norm"] > 0
