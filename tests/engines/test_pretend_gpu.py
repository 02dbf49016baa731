"""Our CUDA code and DeepSpeed's, on a pretend GPU. docs/gpu-testing.md says what that can and cannot show.

An entry of EXPERIMENTS joins by itself, and a layout with a line in LAYOUTS.
"""

import sys

import pytest
from support import experiments, plugins, tiny  # noqa: F401
from support.experiments import DROPOUT, EXPERIMENTS, SAMPLED, UNSHARDED, assert_same_run
from support.pretend_gpu_jobs import run_jobs, with_wide_heads

from alignlib.core.registry import is_built_in, registered

ON_ONE_GPU = [*EXPERIMENTS, *UNSHARDED, *DROPOUT]
LAYOUTS = {  # on two ranks: the arguments, and the experiments
    "zero0": ("parallel=zero0", ["ppo-value-head"]),
    "zero1": ("parallel=zero1 parallel.offload_frozen=true", ["dpo"]),
    "zero2": ("parallel=zero2", ["kd"]),
    "zero3": ("parallel=zero3", ["ppo-critic", "dropout"]),
    "zero2-offload": ("parallel=zero2-offload", ["reward-lora"]),
    "zero3-offload": ("parallel=zero3-offload", ["sft-chats"]),
    "tp2": ("parallel=tp2", ["reward-model"]),
}
SPLITS = {"pp2": ("parallel=pp2", ["grpo"]), "sp2": ("parallel=sp2", ["dpo"]), "ep2": ("parallel=ep2", ["sft-experts"])}
ON_TWO_GPUS = [(layout, name) for layout, (_, names) in (LAYOUTS | SPLITS).items() for name in names]
PREFETCHING = {  # under ZeRO-3, on a model whose head outweighs its blocks, as Llama-3's does
    "critic": "algorithm=ppo critic.path={model} buffer.epochs=1",
    "own-reference": "algorithm=ppo model.frozen_layers=1 buffer.epochs=2",
    "lora-checkpointed": "algorithm=ppo model.lora.rank=2 model.gradient_checkpointing=true buffer.epochs=1",
}
SHARED_SAVES = ["zero2", "zero3", "tp2"]  # each gathers a tensor in its own way
EVERY_LOSS = {  # what each family's algorithm needs
    "dpo": "eval.metrics=[preference-accuracy]",
    "kto": "",
    "reward-model": "",
    "kd": "teacher.path={model}",
    "ppo": "buffer.epochs=1",
    "grpo": "algorithm.group_size=2",
    "rloo": "",
}
FP32 = "parallel.precision=fp32"
SAVING = "checkpoint.every=2"
THREE_STEPS = "train.max_steps=3"  # so that one follows the checkpoint
PLANTED = {  # the arguments, and the kinds of fault that they must cause
    "mixed-devices": ("algorithm=mistaken algorithm.mistake=mixed_devices", {"mixed devices"}),
    "host-collective": (
        "algorithm=mistaken algorithm.mistake=host_collective parallel=zero0",
        {"host tensor in a collective"},
    ),
    "download": ("algorithm=mistaken algorithm.mistake=download", {"download"}),
    "forbidden-wait": ("algorithm=mistaken algorithm.mistake=forbidden_wait", {"wait"}),
    "narrow-heads": ("algorithm=ppo model.path={narrow}", {"fallback"}),
    "wait-in-a-graph": ("algorithm=waiting-model", {"wait", "fallback"}),
}


@pytest.fixture(scope="module")
def arguments(small, offline, model, prompts_file, pairs_file, adapter, tmp_path_factory):
    """The arguments of an experiment, with heads wide enough for FlexAttention."""
    sampled, given = [*small, f"data.eval_path={prompts_file}"], [*offline, f"data.eval_path={pairs_file}"]
    folder = tmp_path_factory.mktemp("experiments")
    usual = experiments.arguments_of(sampled, given, with_wide_heads(model), adapter, folder)
    shorter = ["train.max_steps=2", "sampling.max_new_tokens=6"]  # sampling is slow here
    return lambda name: usual(name) + shorter if name in SAMPLED else usual(name)


@pytest.fixture(scope="module")
def both_kernels(arguments, model):
    """GRPO on enough tokens for FlexAttention, with shared prompts, a sliding window and capped scores."""
    gemma = with_wide_heads(model)("gemma2")
    return [*arguments("grpo"), f"model.path={gemma}", "sampling.max_new_tokens=12", "buffer.mini_batch_size=15", FP32]


@pytest.fixture(scope="module")
def fixed_rows(small, model):
    """Nothing is sampled, so bf16 and fp32 learn from the same rows."""
    llama = with_wide_heads(model, key_heads=2)("llama")
    return [*small, f"model.path={llama}", *tiny.reward("vowels"), "algorithm=fixed-rows"]


@pytest.fixture(scope="module")
def loss_jobs(small, offline, pairs_file, model):
    """A step with each loss, in several micro-batches."""
    llama = with_wide_heads(model)("llama", num_hidden_layers=1)
    common = [f"plugins=[{tiny.SUPPORT / 'every_loss.py'}]", f"model.path={llama}", "train.max_steps=1"]
    common += ["train.batch_size=4", "train.micro_batch_tokens=24", "checkpoint.at_end=false"]
    sampled = [*small, *tiny.reward("vowels"), "sampling.max_new_tokens=3"]
    given = [*offline, f"data.eval_path={pairs_file}", "data.eval_limit=2"]
    return {
        f"losses-{name}": [
            *(sampled if name in ("ppo", "grpo", "rloo") else given),
            *common,
            f"algorithm={name}-every-loss",
            *words.format(model=llama).split(),
        ]
        for name, words in EVERY_LOSS.items()
    }


@pytest.fixture(scope="module")
def one_gpu(arguments, both_kernels, loss_jobs, small, offline, model, tmp_path_factory):
    jobs = {name: arguments(name) for name in ON_ONE_GPU} | loss_jobs
    jobs["both-kernels"] = both_kernels
    jobs["zero3"] = [*arguments("ppo-value-head"), "parallel=zero3"]
    dpo = [*offline, "algorithm=dpo", f"model.path={with_wide_heads(model)()}"]
    jobs |= {"resident": dpo, "offloaded": [*dpo, "parallel.offload_frozen=true"]}
    ppo = [*small, f"model.path={with_wide_heads(model)()}", *tiny.reward("vowels")]
    ppo += ["train.max_steps=1", "sampling.max_new_tokens=3"]
    for name, (words, _) in PLANTED.items():
        plugin = f"plugins=[{tiny.SUPPORT / 'pretend_gpu_faults.py'}]"
        jobs[name] = [*ppo, plugin, *words.format(narrow=model()).split()]
    jobs["waiting-loss"] = [*jobs["download"], "algorithm.mistake=blocking_copy"]
    return run_jobs(1, jobs, tmp_path_factory.mktemp("one-gpu"))


@pytest.fixture(scope="module")
def two_gpus(arguments, fixed_rows, loss_jobs, small, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-gpus")
    words_of = {layout: words.split() for layout, (words, _) in (LAYOUTS | SPLITS).items()}
    jobs = {f"{layout}-{name}": [*arguments(name), *words_of[layout], SAVING] for layout, name in ON_TWO_GPUS}
    jobs["fp32"] = [*arguments("ppo-value-head"), "parallel=zero3", FP32, SAVING, THREE_STEPS]
    jobs["fp32-resumed"] = [*jobs["fp32"], f"crashed={folder / 'fp32'}:2"]
    jobs["fixed-rows"] = [*fixed_rows, "parallel=zero2"]
    large = with_wide_heads(model, key_heads=2)("llama", vocab_size=4000)  # its weights dwarf all else that is copied
    for layout in SHARED_SAVES:
        jobs[f"saving-{layout}"] = [*fixed_rows, f"model.path={large}", f"parallel={layout}", "train.max_steps=1"]
    jobs |= {name: [*words, "parallel=zero3"] for name, words in loss_jobs.items()}
    large_head = with_wide_heads(model)("llama", vocab_size=2000, num_hidden_layers=4)
    ppo = [*small, f"model.path={large_head}", *tiny.reward("vowels"), "parallel=zero3", "sampling.max_new_tokens=2"]
    for name, words in PREFETCHING.items():
        jobs[f"prefetching-{name}"] = [*ppo, *words.format(model=large_head).split()]
    jobs["prefetching-two-steps"] = [*jobs["prefetching-critic"], "train.max_steps=2"]
    return run_jobs(2, jobs, folder)


@pytest.fixture(scope="module")
def resumes(arguments, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("resumes"), {}
    for layout, (words, names) in LAYOUTS.items():
        jobs[f"{layout}-whole"] = [*arguments(names[0]), *words.split(), SAVING, THREE_STEPS]
        jobs[f"{layout}-resumed"] = [*jobs[f"{layout}-whole"], f"crashed={folder / f'{layout}-whole'}:2"]
    return run_jobs(2, jobs, folder)


def assert_trained_in_bf16(outcome, allowed_waits=()):
    folder = outcome.check()
    assert any((line["grad_norm"] or 0) > 0 for line in tiny.steps(folder))  # it is None in a step with no update
    assert all(weight.isfinite().all() for weight in tiny.weights(folder).values())
    assert outcome.counts["matmuls in torch.bfloat16"]
    assert [wait for wait in waits_outside_deepspeed(outcome) if not any(each in wait for each in allowed_waits)] == []


def waits_outside_deepspeed(outcome):
    """DeepSpeed's own waits are not ours to remove. docs/performance.md lists them."""
    return {wait: count for wait, count in outcome.waits_in_passes.items() if ", at deepspeed/" not in wait}


@pytest.mark.parametrize("name", [*ON_ONE_GPU, "zero3"])
def test_an_experiment_trains_in_bf16_on_one_gpu(name, one_gpu):
    # These have a BERT or a BLOOM. Neither is packed, and transformers waits as it builds their masks.
    is_padded = name in ("ppo-padded", "rloo")
    in_towers = ["at transformers/"] if "vision" in name else []  # its code for images reads their sizes
    assert_trained_in_bf16(one_gpu[name], ["transformers/masking_utils.py"] if is_padded else in_towers)


@pytest.mark.parametrize(("layout", "name"), ON_TWO_GPUS)
def test_a_layout_trains_in_bf16_on_two_gpus(layout, name, two_gpus):
    outcome = two_gpus[f"{layout}-{name}"]
    assert_trained_in_bf16(outcome)
    assert outcome.counts["collectives"]


@pytest.mark.parametrize("launch", ["one_gpu", "two_gpus"])
def test_no_loss_makes_the_host_wait_in_a_pass(launch, request):
    outcomes, tried = request.getfixturevalue(launch), set()
    for name in EVERY_LOSS:
        outcome = outcomes[f"losses-{name}"]
        (step,) = tiny.steps(outcome.check())
        assert waits_outside_deepspeed(outcome) == {}
        tried |= {key.removeprefix("tried/") for key in step if key.startswith("tried/")}
    assert tried == {name for name, kind in registered("loss").items() if is_built_in(kind)}


def test_a_wait_in_a_pass_is_counted(one_gpu):
    (wait,) = waits_outside_deepspeed(one_gpu["waiting-loss"])
    assert wait.startswith("a blocking copy to the gpu") and "pretend_gpu_faults.py" in wait


def test_the_head_multiplies_into_fp32_on_a_gpu(one_gpu):
    assert one_gpu["kd"].counts["products into fp32"] > 10  # the self-check takes two


@pytest.mark.parametrize("name", PREFETCHING)
def test_zero3_prefetches_every_weight_once_it_has_seen_a_kind_of_pass(name, two_gpus):
    outcome = two_gpus[f"prefetching-{name}"]
    outcome.check()
    assert outcome.counts["traces dropped"] == outcome.counts["weights fetched late"] == 0
    assert outcome.counts["weights prefetched"]


@pytest.mark.parametrize("layout", SHARED_SAVES)
def test_a_rank_copies_to_its_host_only_the_tensors_that_it_writes(layout, two_gpus):
    outcome = two_gpus[f"saving-{layout}"]
    checkpoint = sum(file.stat().st_size for file in outcome.check().glob("checkpoints/step-1/*.safetensors"))
    exported = sum(weight.nbytes for weight in tiny.weights(outcome.folder).values())
    written, copied = (
        [counts[kind] for counts in outcome.counts_by_rank] for kind in ("bytes written", "bytes copied to the host")
    )
    assert sum(written) == checkpoint
    assert written == pytest.approx([checkpoint / 2] * 2, rel=0.02)
    # As it starts, ZeRO-3 defragments a rank's half of the bf16 weights through the host. The main rank exports.
    shard = exported / 4 if layout == "zero3" else 0
    assert copied == pytest.approx([written[0] + shard + exported, written[1] + shard], rel=0.02)


def test_zero3_traces_only_in_the_first_two_steps(two_gpus):
    two_steps, three_steps = (two_gpus[f"prefetching-{name}"].counts for name in ("two-steps", "critic"))
    assert three_steps["weights fetched while tracing"] == two_steps["weights fetched while tracing"] > 0


def test_an_offloaded_reference_comes_from_pinned_memory_and_is_copied_back_only_at_the_start(one_gpu, model):
    offloaded, resident = one_gpu["offloaded"], one_gpu["resident"]
    assert_same_run(offloaded.check(), resident.check(), tolerance=0)
    weights = list(tiny.plain_model(with_wide_heads(model)()).parameters())
    steps, bf16_bytes = len(tiny.steps(offloaded.folder)), 2 * sum(weight.numel() for weight in weights)
    assert offloaded.counts["bytes copied from pinned memory"] == steps * bf16_bytes
    assert offloaded.waits.total() - resident.waits.total() == len(weights)  # each copy to the host is a wait


def test_flex_attention_and_graphs_in_fp32_train_as_the_cpu_does(one_gpu, both_kernels, tmp_path):
    outcome = one_gpu["both-kernels"]
    assert_same_run(outcome.check(), tiny.train(*both_kernels, f"output_dir={tmp_path}"))
    assert outcome.counts["FlexAttention calls in a model"]
    assert outcome.waits_in_passes == {}
    assert outcome.counts["graph replays"] > 20  # the self-check takes only a few
    assert outcome.counts["graph captures"] <= 2 * len(tiny.steps(outcome.folder))  # batches of 16 and 8 in a rollout


def test_zero3_in_fp32_on_two_gpus_trains_and_resumes_as_the_cpu_does(two_gpus, arguments, tmp_path):
    expected = tiny.train(*arguments("ppo-value-head"), "parallel=single", THREE_STEPS, f"output_dir={tmp_path}")
    assert_same_run(two_gpus["fp32"].check(), expected)
    assert_same_run(two_gpus["fp32-resumed"].check(), expected)


def test_gradients_in_bf16_on_two_gpus_are_near_those_of_the_cpu(two_gpus, fixed_rows, tmp_path):
    assert_trained_in_bf16(two_gpus["fixed-rows"])
    folders = two_gpus["fixed-rows"].folder, tiny.train(*fixed_rows, f"output_dir={tmp_path}")
    actual, expected = ([line["grad_norm"] for line in tiny.steps(folder)] for folder in folders)
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_resumes_in_bf16(layout, resumes):
    assert_same_run(resumes[f"{layout}-resumed"].check(), resumes[f"{layout}-whole"].check(), tolerance=0)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught(name, one_gpu):
    outcome = one_gpu[name]
    assert outcome.kinds_of_fault == PLANTED[name][1], outcome.error
    with pytest.raises(AssertionError):
        outcome.check()


@pytest.mark.slow
def test_the_command_fails_on_a_fault_that_its_worker_survives(offline, model, tmp_path):
    narrow = [*offline, "algorithm=sft", f"model.path={model()}", "train.max_steps=1", f"output_dir={tmp_path}"]
    result = tiny.command(*narrow, launcher=[sys.executable, tiny.SUPPORT / "pretend_gpu.py"])
    assert result.returncode == 1 and "Pretend GPU: fallback: FlexAttention" in result.stderr, result.stderr
    assert tiny.weights(tmp_path)
