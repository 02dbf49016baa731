"""Three steps and a resumed three equal six straight. A pair of layouts joins with a line in RESUMES."""

import functools

import pytest
from support import tiny
from support.experiments import EXPERIMENTS, NVME, UNSHARDED, assert_same_run
from support.together import crashed_copy, run_together

SIX = ["train.max_steps=6", "checkpoint.every=3"]
LAYOUTS = {  # all on two ranks, but for `single`
    "single": "parallel=single",
    "zero0": "parallel=zero0",
    "zero2": "parallel=zero2",
    "zero3": "parallel=zero3",
    "zero2-offload": "parallel=zero2-offload",
    "zero3-offload": "parallel=zero3-offload",
    "tp2": "parallel=tp2 parallel.zero_stage=1",
    "pp2": "parallel=pp2",
    "sp2": "parallel=sp2",
    "ep2": "parallel=ep2",
    "pp2-bf16": "parallel=pp2 parallel.precision=bf16",
    "ep2-zero3": "parallel=ep2 parallel.zero_stage=3",
    "zero0-bf16": "parallel=zero0 parallel.precision=bf16",
    "zero2-fp16": "parallel=zero2 parallel.precision=fp16",
    "zero3-bf16": "parallel=zero3 parallel.precision=bf16",
}
SPLITS = ["pp2", "sp2", "ep2"]
ELSEWHERE = ["ppo-saved-adapter", "ppo-t5", "lm-stream", "distillm", "dpo-vision"]
RESUMES = [  # the experiment, the layout that saves, and the layout that resumes
    *((name, "single", "single") for name in [*EXPERIMENTS, *UNSHARDED, "dropout"]),
    *((name, "single", "zero3") for name in ELSEWHERE),
    *(("ppo-critic", "zero3", then) for then in ("zero3", "single", "tp2")),
    *(("ppo-guarded", layout, layout) for layout in ("zero0", "zero2", "tp2")),
    *(("ppo-value-head", layout, layout) for layout in ("zero0-bf16", "zero2-fp16", "zero3-bf16")),
    ("ppo-lora", "zero3-offload", "zero3-offload"),
    ("ppo-lora", "zero3-offload", "single"),
    ("ppo-guarded", "zero2", "zero3"),
    ("ppo-guarded", "tp2", "single"),
    ("ppo-extras", "zero3", "zero2"),
    ("adafactor", "single", "zero0"),
    *(("sft-experts", first, then) for first in SPLITS for then in ("single", *SPLITS)),
    ("ppo-value-head", "pp2-bf16", "pp2-bf16"),
]
SLOW_RESUMES = [
    *((name, "single", "zero3") for name in EXPERIMENTS if name not in ELSEWHERE),
    *(("ppo-value-head", "zero3", then) for then in ("zero3", "single", "zero2")),
    ("ppo-guarded", "zero2-offload", "zero2-offload"),
    ("lamb", "single", "zero0"),
    *(("dpo-experts", first, then) for first, then in (("ep2-zero3", "ep2-zero3"), ("pp2", "ep2-zero3"))),
    *(("ppo-critic", first, then) for first in SPLITS[:2] for then in SPLITS[:2]),
    ("dropout", "zero2", "zero2"),
]


@pytest.fixture(scope="module")
def runs(experiment, tmp_path_factory, request):
    """A function from a case to its unbroken run and its resumed one."""
    home = tmp_path_factory.mktemp("resumes")
    items = [item for item in request.session.items if item.originalname == "test_a_resumed_run_equals_an_unbroken_one"]
    selected = [tuple(item.callspec.params[key] for key in ("name", "first", "then")) for item in items]

    def arguments(name, layout):
        return [*experiment(name), *SIX, *LAYOUTS[layout].split()]

    @functools.cache
    def unbroken(name, layout):
        if layout == "single":
            return tiny.train(*arguments(name, layout), f"output_dir={home / f'{name}-single'}")
        return launch()(f"{name}-{layout}")

    @functools.cache
    def launch():
        jobs = {f"{name}-{first}": arguments(name, first) for name, first, _ in selected if first != "single"}
        for name, first, then in selected:
            if then != "single":
                source = unbroken(name, first) if first == "single" else home / f"{name}-{first}"
                jobs[f"{name}-{first}-{then}"] = [*arguments(name, then), f"crashed={source}:3"]
        return run_together(2, jobs, home)

    def both(name, first, then):
        if then != "single":
            return unbroken(name, first), launch()(f"{name}-{first}-{then}")
        copy = crashed_copy(unbroken(name, first), home / f"{name}-{first}-{then}", 3)
        return unbroken(name, first), tiny.train(*arguments(name, then), f"output_dir={copy}")

    return both


@pytest.mark.parametrize(
    ("name", "first", "then"), [*RESUMES, *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW_RESUMES)]
)
def test_a_resumed_run_equals_an_unbroken_one(name, first, then, runs):
    unbroken, resumed = runs(name, first, then)
    assert_same_run(resumed, unbroken, tolerance=0 if first == then else 1e-4)
    # Steps 1 to 3 were not run again: their times are the unbroken run's.
    assert tiny.steps(resumed)[:3] == tiny.steps(unbroken)[:3]
    assert tiny.steps(resumed)[3] != tiny.steps(unbroken)[3]


@pytest.mark.slow
def test_a_run_on_nvme_resumes(experiment, tmp_path):
    arguments = [*experiment("ppo-guarded"), *SIX, *NVME.split()]
    finished = run_together(2, {"a": arguments, "b": [*arguments, f"crashed={tmp_path / 'a'}:3"]}, tmp_path)
    assert_same_run(finished("b"), finished("a"), tolerance=0)
