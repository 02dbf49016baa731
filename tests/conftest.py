import gc
import json
import os
import tempfile

# The tests make their own models and data. Set before any library reads them.
os.environ["HF_HUB_OFFLINE"] = "1"
gc.set_threshold(100_000)  # as a worker does
os.environ["OMP_NUM_THREADS"] = "1"
if hasattr(os, "SCHED_BATCH"):
    # On busy cores, gloo's reading thread preempts the thread whose lock it needs, and then spins. Under this policy,
    # which child processes inherit, a thread that wakes does not preempt.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ.setdefault("CUDA_VISIBLE_DEVICES_FOR_TESTS", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
CACHE = tempfile.TemporaryDirectory(prefix="alignlib-test-cache-")
os.environ["ALIGNLIB_CACHE"] = CACHE.name

import pytest

pytest.register_assert_rewrite("support")

import peft
import torch
from support import experiments, tiny, vision
from support.hub import serving_hub, use_hub


def pytest_collection_finish():
    gc.freeze()  # a collection need not pass over all that is imported


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Makes a tiny model's folder, once for each set of arguments."""
    made = {}

    def make(architecture="gpt2", **options):
        key = repr((architecture, options))
        if key not in made:
            folder = tmp_path_factory.mktemp(architecture)
            if architecture in vision.FAMILIES:
                made[key] = vision.save_model(folder, architecture, **options)
            elif architecture in ("t5", "bytes"):
                made[key] = (tiny.save_t5 if architecture == "t5" else tiny.save_byte_model)(folder, **options)
            else:
                made[key] = tiny.save_model(folder, architecture, **options)
        return made[key]

    return make


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "prompts.jsonl"
    rows = ({"prompt": prompt, "stars": index} for index, prompt in enumerate(tiny.PROMPTS))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", tiny.PAIRS)


@pytest.fixture(scope="session")
def offline(pairs_file):
    """The arguments of a run on pairs that takes a second, less its algorithm and model."""
    return [
        f"data.path={pairs_file}",
        "train.batch_size=5",
        "train.max_steps=3",
        "optimizer.lr=1e-3",
        "optimizer.eps=1e-6",
    ]


@pytest.fixture
def read(model, tmp_path):
    """Prepares some rows for an algorithm, under a tokenizer that can spell anything."""

    def prepare(rows, algorithm, *arguments, **tokenizer):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        source = [f"data.path={path}"] if path else []
        own = [f"algorithm={algorithm}", f"model.path={model('bytes', **tokenizer)}", "data.shuffle=false"]
        return tiny.inputs(*own, *source, *arguments)

    return prepare


@pytest.fixture(scope="session")
def small(prompts_file):
    """The arguments of a run that takes a second, less its model and reward."""
    return [
        f"data.path={prompts_file}",
        "train.batch_size=5",
        "train.max_steps=3",
        "sampling.max_new_tokens=12",
        "optimizer.lr=1e-3",
        "optimizer.eps=1e-6",
    ]


@pytest.fixture
def ppo(small, model, tmp_path):
    return [*small, f"model.path={model()}", *tiny.reward("vowels"), f"output_dir={tmp_path / 'run'}"]


@pytest.fixture(scope="session")
def adapter(model, tmp_path_factory):
    """A trained adapter for the tiny Llama, as plain peft saves one."""
    folder = tmp_path_factory.mktemp("adapter")
    config = peft.LoraConfig(
        r=2, lora_dropout=0.5, init_lora_weights=False, modules_to_save=["lm_head"], task_type="CAUSAL_LM"
    )
    base = tiny.plain_model(model("llama"))
    torch.manual_seed(0)
    wrapper = peft.get_peft_model(base, config)
    wrapper.get_output_embeddings().weight.data.mul_(0.9)
    wrapper.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def experiment(small, offline, model, prompts_file, pairs_file, adapter, tmp_path_factory):
    """The arguments of an entry of EXPERIMENTS."""
    sampled, given = [*small, f"data.eval_path={prompts_file}"], [*offline, f"data.eval_path={pairs_file}"]
    return experiments.arguments_of(sampled, given, model, adapter, tmp_path_factory.mktemp("experiments"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, which this process and its children use in place of the real one."""
    with serving_hub() as served:
        use_hub(served, tmp_path / "hf", monkeypatch)
        yield served
