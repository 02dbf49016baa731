"""The memory model's counts against real networks, and the choices that a run makes from it."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
from support import tiny
from support.experiments import assert_same_run

from alignlib.core.batch import Row
from alignlib.core.bounds import GIB
from alignlib.distributed.hardware import Hardware
from alignlib.engines import advice, auto
from alignlib.engines.anatomy import Anatomy
from alignlib.engines.offloading import pinned_bytes
from alignlib.engines.settings import ParallelSettings
from alignlib.engines.workload import Passes, Sampling, Workload
from alignlib.generation.paged_decoding import PagedDecoder
from alignlib.generation.scheduler import Draft
from alignlib.models.kernels.llama_layers import fuse_llama_layers
from alignlib.models.loading import ModelSpec, load_network
from alignlib.models.settings import FrozenModelSettings, LoraSettings, TrainedModelSettings
from alignlib.models.source import ModelSource
from alignlib.planning.shapes import shape_of

CPU = torch.device("cpu")
LLAMA_8B, LLAMA_70B, OPT = "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-70B", "facebook/opt-1.3b"


def spec_of(folder, task="lm", **settings):
    return ModelSpec(ModelSource("model", TrainedModelSettings(str(folder), **settings)), task)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("llama", {"frozen_layers": 1}),
        ("gpt2", {"frozen_layers": 1}),
        ("gpt2", {"lora": LoraSettings(3)}),
        ("opt", {"lora": LoraSettings(16, target_modules=["q_proj", "fc1"])}),
        ("llama", {"lora": LoraSettings(5, target_modules=r".*\.0\.mlp\..*proj", modules_to_save=["lm_head"])}),
        ("llama", {"adapter": True}),
        ("flan-t5", {}),
        ("t5", {"lora": LoraSettings(2, target_modules="v")}),
    ],
)
def test_the_weights_are_counted_as_transformers_and_peft_make_them(architecture, settings, model, adapter):
    folder = model("t5", tied=False) if architecture == "flan-t5" else model(architecture)
    spec = spec_of(folder, **({"adapter": str(adapter)} if "adapter" in settings else settings))
    network, anatomy = load_network(spec, torch.float32, CPU), Anatomy(spec)
    assert anatomy.weights == sum(weight.numel() for weight in network.parameters())
    trained = sum(weight.numel() for weight in network.trained_weights().values())
    assert anatomy.trained_weights == pytest.approx(trained, abs=2 * anatomy.config.hidden_size)  # the last norm


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("lora", [LoraSettings(), LoraSettings(1), LoraSettings(64), LoraSettings(4, dropout=0.1)])
def test_the_activations_are_counted_as_autograd_saves_them(architecture, lora, model):
    spec = spec_of(model(architecture, num_hidden_layers=6), lora=lora)
    network, saved = load_network(spec, torch.float32, CPU), {}
    if spec.source.architecture.llama_layers:  # as the engine does
        fuse_llama_layers(network)
    for module in network.modules():
        if hasattr(module, "lora_dropout"):
            module.lora_dropout.train()

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = network.at_targets([Row([number], [5] * 50) for number in (3, 4)])
    for weight in network.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    assert 4 * len(hidden) * Anatomy(spec).saved_activations == pytest.approx(sum(saved.values()), rel=0.15)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_the_cache_is_counted_as_the_sampler_allocates_it(architecture, model):
    spec = spec_of(model(architecture))
    decoder = PagedDecoder(load_network(spec, torch.float32, CPU), pages=2, page_size=7)  # and a scratch page
    decoder.prefill([(Draft(0, [3, 4], 1, None, pages=[1]), 0)])
    assert 3 * 7 * Anatomy(spec).cached == sum(each.numel() for pair in decoder.cache.layers.values() for each in pair)


def test_pinned_weights_waste_little_although_allocations_are_powers_of_two():
    sizes = [2 * 3584 * 18944] * 84 + [2 * 152064 * 3584] * 2  # Qwen2.5-7B's largest, each just above a power of two
    assert sum(sizes) <= pinned_bytes(sizes) < 1.2 * sum(sizes) < sum(2 ** size.bit_length() for size in sizes)


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    """What a run of a large model would choose on some GPUs."""
    sources = {}

    def choose(name, gpus, gib, workload=None, parallel=None, reference=True, host_gib=1000, **settings):
        if name not in sources:
            folder = tmp_path_factory.mktemp("shape")
            transformers.AutoConfig.for_model(**shape_of(name)).save_pretrained(folder)
            sources[name] = spec_of(folder).source
        known = sources[name]
        roles = {"model": TrainedModelSettings(known.path, **settings), "reference": FrozenModelSettings(known.path)}
        anatomies = []
        for key in ["model", "reference"] if reference else ["model"]:
            source = known.for_role(key, roles[key])
            source.weight_shapes = known.weight_shapes
            anatomies.append(Anatomy(ModelSpec(source, "lm")))
        hardware = Hardware.of_gpus(gpus, gib * GIB, host_gib * GIB)
        return auto.choose(parallel or ParallelSettings(), anatomies, workload or rows_of(512), hardware)

    return choose


def rows_of(length, **changes):
    return Workload(step_rows=512, step_tokens=512 * length, longest_row=length, longest_example=length, **changes)


def sampled(rows, length, cache_tokens=None):
    return rows_of(length, samplings=(Sampling(("model",), rows, length, 100 * rows, cache_tokens),))


@pytest.mark.parametrize(
    ("gpus", "gib", "lora", "expected"),
    [
        (1, 80, 0, "single"),
        (4, 80, 0, "zero2"),
        (8, 24, 0, "zero2"),
        (8, 10, 0, "zero3"),
        (1, 16, 0, "zero2-offload"),
        (1, 8, 0, "zero3-offload"),
        (1, 16, 8, "single"),
    ],
)
def test_auto_takes_the_first_layout_that_fits_and_says_why(gpus, gib, lora, expected, chosen):
    estimate = chosen(OPT, gpus, gib, lora=LoraSettings(lora))
    assert estimate.fits
    assert re.search(rf"chose {expected}, with .* needs about [\d.]+ GiB", auto.explain(ParallelSettings(), estimate))


def test_a_lora_rank_costs_its_weights_with_their_gradients_masters_and_moments(chosen):
    low, high = (chosen(LLAMA_8B, 1, 999, lora=LoraSettings(rank)).roles["model"] for rank in (1, 512))
    assert high - low == 511 * 2_621_440 * 18  # peft reports 41,943,040 trained weights at rank 16


def test_long_rows_turn_checkpointing_on_and_short_ones_do_not(chosen):
    short, long = (chosen(LLAMA_8B, 8, 80, rows_of(length)) for length in (512, 32768))
    assert (short.passes.checkpointing, long.passes.checkpointing, short.fits, long.fits) == (False, True, True, True)
    assert short.passes.scoring_tokens >= 4 * short.passes.training_tokens


def test_what_the_user_set_is_kept_and_named_if_it_does_not_fit(chosen):
    asked = ParallelSettings(zero_stage=2)
    estimate = chosen(LLAMA_8B, 8, 80, rows_of(512, micro_batch_tokens=20000), asked, gradient_checkpointing=False)
    assert (estimate.settings, estimate.passes) == (asked, Passes(20000, 20000, checkpointing=False))
    assert "a lower train.micro_batch_tokens, model.gradient_checkpointing=true" in advice.shortage(estimate)
    assert chosen(LLAMA_8B, 8, 80, rows_of(512, micro_batch_tokens=20000), asked).fits


def test_offloading_is_counted_on_the_host(chosen):
    estimate = chosen(LLAMA_8B, 8, 80, parallel=ParallelSettings(zero_stage=2, offload_optimizer="cpu"), host_gib=16)
    offloaded = estimate.host - chosen(LLAMA_8B, 8, 80, parallel=ParallelSettings(zero_stage=2)).host
    assert offloaded == pytest.approx(16 * 8_030_261_248 / 8)  # gradients, masters and two moments
    assert not estimate.fits and "of the host's memory" in advice.shortage(estimate)


def test_a_gpus_cache_takes_what_the_models_leave_free(chosen):
    small, large = (chosen(LLAMA_8B, 8, gib, sampled(8000, 4096), ParallelSettings(zero_stage=2)) for gib in (80, 140))
    more = large.cache_tokens(["model"]) - small.cache_tokens(["model"])
    assert more == pytest.approx(0.85 * 60 * GIB / 2**17, rel=0.05)  # a token of Llama-3.1-8B takes 128 KiB
    assert small.fits and small.peak == pytest.approx(0.85 * 80 * GIB, rel=0.01)


def test_weights_are_gathered_only_if_they_leave_room_for_the_cache(chosen):
    def gathers(cache_tokens):
        return chosen(LLAMA_8B, 8, 80, sampled(8000, 512, cache_tokens), ParallelSettings(zero_stage=3)).gathers(
            "model"
        )

    assert (gathers(None), gathers(100_000), gathers(300_000)) == (True, True, False)


def test_the_advice_on_slow_sampling_cures_it(chosen):
    slow = chosen(LLAMA_70B, 64, 80, sampled(512, 4096), reference=False)
    (warning,) = advice.slow_sampling(slow)
    ways = int(re.search(r"for every token.* parallel\.tensor_parallel=(\d)", warning)[1])
    split = chosen(LLAMA_70B, 64, 80, sampled(512, 4096), ParallelSettings(tensor_parallel=ways), reference=False)
    assert split.fits and not list(advice.slow_sampling(split))

    (warning,) = advice.slow_sampling(chosen(LLAMA_8B, 8, 80, sampled(512, 4096, cache_tokens=32768)))
    assert "holds 8 of a device's 64 rows" in warning and "Remove sampling.cache_tokens" in warning

    (warning,) = advice.slow_sampling(chosen(LLAMA_8B, 8, 80, sampled(512, 32768)))
    gpus = int(re.search(r"Try (\d+) devices", warning)[1])
    assert not list(advice.slow_sampling(chosen(LLAMA_8B, gpus, 80, sampled(512, 32768))))


def test_the_workload_has_the_longest_example_even_if_it_is_rare(model, tmp_path):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 5000
    rows[77] = {"prompt": "a" * 10, "chosen": "b" * 100, "rejected": "c" * 50}
    data = [f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}", "data.template=plain"]
    plan = tiny.inputs("algorithm=dpo", f"model.path={model('bytes')}", "optimizer=sgd", *data)
    longest = max(plan.data.train.examples(), key=lambda example: example.tokens)
    assert plan.workload.longest_example == longest.tokens > 160
    assert plan.workload.optimizer_states == {"model": 0}


def test_a_run_that_is_short_of_memory_checkpoints_and_learns_the_same(offline, model, tmp_path, monkeypatch):
    words = [*offline, "algorithm=dpo", f"model.path={model('llama', num_hidden_layers=6)}"]
    expected = tiny.train(*words, f"output_dir={tmp_path / 'roomy'}")
    roomy = tiny.inputs(*words).layout.estimate
    tight = replace(roomy.hardware, memory=(roomy.peak - 1) / 0.85)
    monkeypatch.setattr(Hardware, "measure", lambda _: tight)
    recomputed = []
    monkeypatch.setattr(
        "alignlib.models.blocks.checkpoint",
        lambda *given, **options: recomputed.append(1) or torch.utils.checkpoint.checkpoint(*given, **options),
    )
    assert_same_run(tiny.train(*words, f"output_dir={tmp_path / 'tight'}"), expected)
    assert recomputed


def test_a_released_config_that_saved_checkpointing_as_false_still_gets_a_value_head(ppo):
    assert tiny.inputs(*ppo, "critic.gradient_checkpointing=false").roles.policy.task == "lm-with-values"
