"""Layout does not change learning. A layout joins with a line in LAYOUTS."""

import functools
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.experiments import EXPERIMENTS, NVME, SAMPLED, SPLITTABLE, UNSHARDED, WIDE, assert_same_run
from support.together import run_together
from torch.testing import assert_close

SMALL = "train.micro_batch_tokens=20"  # a row or two, so four or more micro-batches in a step
ONE_ROW = "train.micro_batch_tokens=1"
MIXED = "critic.zero_stage=1 critic.offload_optimizer=cpu reference.zero_stage=0 parallel.offload_frozen=true"
RAW = "parallel.deepspeed={zero_optimization:{zero_hpz_partition_size:2,sub_group_size:2000}}"

SOME = ["ppo-value-head", "ppo-critic", "ppo-unscored", "ppo-lora", "ppo-extras", "kd", "dpo-vision"]
# Another layout below runs each of these at stage 3, with offload, small micro-batches or no gathering.
ELSEWHERE_AT_STAGE_3 = [
    "ppo-guarded",
    "ppo-lora",
    "ppo-extras",
    "ppo-padded",
    "minillm",
    "dapo-t5",
    "dpo",
    "ppo-critic",
    "ppo-episodes",
    "dpo-experts",
    "grpo-routed",
    "sft-odd",
]
SIX = ["sft-odd", "reward-model", "dpo", "kd", "ppo-critic", "grpo"]  # one of each kind of algorithm
STAGED = [*SIX, "ppo-lora", "sft-experts", "minillm"]
UNPACKED = ("t5", "padded", "rloo", "vision")
PACKED = [name for name in EXPERIMENTS if not any(word in name for word in UNPACKED)]
WITH_EXPERTS = ["sft-experts", "dpo-experts", "grpo-routed"]
LAYOUTS = {  # the ranks, the arguments, and the experiments that it can run
    "single-small": (1, f"parallel=single {SMALL}", EXPERIMENTS | UNSHARDED),
    "zero3-one-rank": (1, "parallel=zero3", ["ppo-value-head"]),
    "zero0": (2, f"parallel=zero0 {SMALL}", [*SOME[:2], "adafactor"]),
    "zero1": (2, f"parallel=zero1 {SMALL}", [*SOME[1:3], "dpo-vision"]),
    "zero2": (2, f"parallel=zero2 {SMALL}", SOME),
    "zero3": (2, "parallel=zero3", [name for name in EXPERIMENTS if name not in ELSEWHERE_AT_STAGE_3]),
    "zero3-small": (2, f"parallel=zero3 {SMALL}", ["ppo-critic", "dpo", "wide", "sft-experts", "dpo-vision"]),
    "zero1-offload": (2, f"parallel=zero1 parallel.offload_optimizer=cpu {SMALL}", ["ppo-lora"]),
    "zero2-offload": (2, f"parallel=zero2-offload {SMALL}", ["ppo-guarded"]),
    # GRPO's mini-batches of eight rows, a row at a time: four micro-batches on each rank.
    "zero1-offload-rows": (2, f"parallel=zero1 parallel.offload_optimizer=cpu {ONE_ROW}", ["grpo"]),
    "zero2-offload-rows": (2, f"parallel=zero2-offload {ONE_ROW}", ["grpo"]),
    "zero3-offload": (2, f"parallel=zero3-offload {SMALL}", ["ppo-guarded", "ppo-lora", "ppo-extras"]),
    "zero3-ungathered": (
        2,
        f"parallel=zero3 parallel.gather_for_sampling=false {SMALL}",
        ["ppo-lora", "ppo-padded", "minillm", "dapo-t5", "ppo-episodes", "grpo-vision"],
    ),
    "sharded-teacher": (
        2,
        f"parallel=zero1 teacher.zero_stage=3 parallel.gather_for_sampling=false {SMALL}",
        ["minillm"],
    ),
    "whole-teacher": (2, "parallel=tp2 teacher.tensor_parallel=1", ["minillm"]),
    "per-role": (2, f"parallel=zero3 {MIXED}", ["ppo-critic"]),
    "tp2": (2, f"parallel=tp2 parallel.zero_stage=1 {SMALL}", SPLITTABLE[:3]),
    "tp2-zero0": (2, "parallel=tp2 parallel.zero_stage=0", ["ppo-guarded", "ppo-episodes"]),
    "tp2-zero3": (2, "parallel=tp2 parallel.zero_stage=3", ["ppo-extras"]),
    "tp2-lora": (2, "parallel=tp2", ["ppo-saved-adapter", "sft-experts"]),
    "pp2": (2, f"parallel=pp2 {SMALL}", STAGED),
    "pp2-one-pass": (2, "parallel=pp2", ["sft-odd"]),  # fewer micro-batches than stages
    "sp2": (2, f"parallel=sp2 {SMALL}", ["reward-model", "ppo-critic", "grpo-experts", "dpo-hybrid"]),
    "sp2-zero1": (2, "parallel=sp2 parallel.zero_stage=1", ["sft-odd"]),
    "sp2-zero3": (2, f"parallel=sp2 parallel.zero_stage=3 {SMALL}", ["dpo", "kd", "grpo"]),
    "ep2": (2, f"parallel=ep2 {SMALL}", WITH_EXPERTS[::2]),
    "ep2-zero3": (2, "parallel=ep2 parallel.zero_stage=3", WITH_EXPERTS[1:]),
    "pp2-dp2": (4, f"parallel=pp2 {SMALL}", ["grpo"]),
    "sp2-dp2": (4, f"parallel=sp2 {SMALL}", ["dpo"]),
    "ep2-dp2": (4, f"parallel=ep2 {SMALL}", ["sft-experts"]),
    "auto": (2, "parallel=auto", ["lamb"]),
    "tp2-dp2": (4, f"parallel=tp2 {SMALL}", ["ppo-guarded", "grpo-episodes"]),
}
SLOW_LAYOUTS = {  # the rest of the grid, and those that compile code
    "zero0-rest": (2, f"parallel=zero0 {SMALL}", SOME[2:]),
    "zero1-rest": (2, f"parallel=zero1 {SMALL}", [SOME[0], *SOME[3:-1]]),
    "zero2-rest": (2, f"parallel=zero2 {SMALL}", [name for name in EXPERIMENTS if name not in SOME]),
    "zero3-rest": (2, "parallel=zero3", ELSEWHERE_AT_STAGE_3),
    "zero1-offload-rest": (2, f"parallel=zero1 parallel.offload_optimizer=cpu {SMALL}", ["ppo-guarded"]),
    "zero2-offload-rest": (2, f"parallel=zero2-offload {SMALL}", ["ppo-lora"]),
    "auto-rest": (2, "parallel=auto", ["ppo-value-head"]),
    "tp2-rest": (2, f"parallel=tp2 parallel.zero_stage=1 {SMALL}", SPLITTABLE[3:]),
    "pp2-rest": (2, f"parallel=pp2 {SMALL}", [name for name in PACKED if name not in STAGED]),
    "sp2-rest": (2, f"parallel=sp2 {SMALL}", PACKED),
    "sp2-zero3-rest": (2, "parallel=sp2 parallel.zero_stage=3", SIX),
    "ep2-rest": (2, f"parallel=ep2 {SMALL}", WITH_EXPERTS[1:2]),
    "ep2-zero3-rest": (2, f"parallel=ep2 parallel.zero_stage=3 {SMALL}", WITH_EXPERTS[:1]),
    "pp2-dp2-rest": (4, f"parallel=pp2 {SMALL}", SIX),
    "sp2-dp2-rest": (4, f"parallel=sp2 parallel.zero_stage=3 {SMALL}", SIX),
    "sp4": (4, "parallel=sp2 parallel.sequence_parallel=4", ["sft-odd", "grpo"]),  # more ranks than key heads
    "pp3": (3, f"parallel=pp2 parallel.pipeline=3 {SMALL}", ["sft-odd"]),
    "ep2-dp2-rest": (4, f"parallel=ep2 {SMALL}", WITH_EXPERTS[1:]),
    "ep2-dp2-zero3": (4, "parallel=ep2 parallel.zero_stage=3", WITH_EXPERTS),
    "raw-zero++": (4, f"parallel=zero3 {RAW}", ["ppo-value-head"]),
    "tp2-dp2-zero3": (4, "parallel=tp2 parallel.zero_stage=3", ["ppo-unscored"]),
    "zero3-nvme": (2, f"{NVME} {SMALL}", ["ppo-guarded", "ppo-lora"]),
    "compiled": (1, f"parallel=single parallel.compile=true {SMALL}", ["ppo-value-head"]),
    "zero3-compiled": (2, "parallel=zero3 parallel.compile=true", ["ppo-unscored"]),
}


def cases(layouts, *marks):
    return [pytest.param(name, layout, marks=marks) for layout, (_, _, names) in layouts.items() for name in names]


def start_of(arguments):
    return next(word for word in arguments if word.startswith("model.path=")).partition("=")[2]


@pytest.fixture(scope="module")
def oracle(experiment, tmp_path_factory):
    @functools.cache
    def train(name):
        return tiny.train(*experiment(name), "parallel=single", f"output_dir={tmp_path_factory.mktemp('oracle')}")

    return train


@pytest.fixture(scope="module")
def trained(experiment, tmp_path_factory, request):
    """All the selected cases with one number of ranks share a launch."""
    layouts = LAYOUTS | SLOW_LAYOUTS
    items = [item for item in request.session.items if item.path == request.path and "trained" in item.fixturenames]
    selected = [(item.callspec.params["name"], item.callspec.params["layout"]) for item in items]

    @functools.cache
    def launch(ranks):
        mine = [(name, layout) for name, layout in selected if layouts[layout][0] == ranks]
        jobs = {f"{name}-{layout}": experiment(name) + layouts[layout][1].split() for name, layout in mine}
        folder = tmp_path_factory.mktemp("layouts")
        # A cache each, so that every layout tokenises and precomputes for itself.
        return run_together(
            ranks, {job: [*own, f"data.cache_dir={folder / 'cache' / job}"] for job, own in jobs.items()}, folder
        )

    return lambda name, layout: launch(layouts[layout][0])(f"{name}-{layout}")


@pytest.mark.parametrize(("name", "layout"), cases(LAYOUTS) + cases(SLOW_LAYOUTS, pytest.mark.slow))
def test_layout_does_not_change_learning(name, layout, oracle, trained):
    assert_same_run(trained(name, layout), oracle(name))


@pytest.mark.parametrize(("name", "layout"), [("ppo-saved-adapter", "zero3"), ("ppo-lora", "zero3-offload")])
def test_a_sharded_adapter_loads_in_plain_peft_and_gives_the_exports_logits(name, layout, trained, experiment):
    folder, ids = trained(name, layout), torch.tensor([[tiny.BOS, 5, 9, 3, 20, 7]])
    start = start_of(experiment(name))
    adapted = peft.PeftModel.from_pretrained(tiny.plain_model(start), folder / "adapter")
    assert_close(adapted(ids).logits, tiny.plain_model(folder / "model")(ids).logits, atol=1e-5, rtol=0)
    assert (adapted(ids).logits - tiny.plain_model(start)(ids).logits).abs().max() > 1e-2
    assert all(weight.any() for key, weight in adapted.named_parameters() if "lora_B" in key)


@pytest.mark.parametrize("name", EXPERIMENTS | UNSHARDED | WIDE)
def test_each_experiment_moves_its_weights_far_more_than_the_tolerance(name, oracle, experiment):
    start = start_of(experiment(name))
    before, after = load_file(f"{start}/model.safetensors"), load_file(oracle(name) / "model/model.safetensors")
    alike = [key for key in before.keys() & after.keys() if after[key].shape == before[key].shape]
    assert max((after[key] - before[key]).abs().max() for key in alike) > 1e-3
    assert (
        name not in SAMPLED
        or len({len(sample["response"]) for sample in tiny.read_lines(oracle(name) / "samples.jsonl")}) > 1
    )


@pytest.mark.parametrize(
    ("file", "key", "change"),
    [
        ("samples.jsonl", "response", lambda text: text + "a"),
        ("metrics.jsonl", "loss", lambda value: value + 2e-4),
        ("metrics.jsonl", "lr", lambda value: value * 1.001),
        ("metrics.jsonl", "kl", lambda value: value + 2e-5),  # the first step's is about 0
        ("model/model.safetensors", "transformer.ln_f.bias", lambda weight: weight + 2e-4),
    ],
)
def test_the_comparison_notices_a_small_difference(file, key, change, oracle, tmp_path):
    original = oracle("ppo-value-head")
    copy = shutil.copytree(original, tmp_path / "copy")
    assert_same_run(copy, original)
    if file.endswith(".jsonl"):
        lines = tiny.read_lines(copy / file)
        first = next(line for line in lines if key in line)
        first[key] = change(first[key])
        tiny.write_rows(copy / file, lines)
    else:
        weights = load_file(original / file)
        save_file(weights | {key: change(weights[key])}, copy / file)
    with pytest.raises(AssertionError):
        assert_same_run(copy, original)


def test_the_guarded_experiment_skips_an_update_and_then_goes_on(oracle):
    assert tiny.steps(oracle("ppo-guarded"))[0]["skipped_updates"] == 1
