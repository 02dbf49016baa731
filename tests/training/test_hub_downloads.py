"""Models and data sets from a hub whose `main` moves."""

import json
import os
import shutil
import subprocess
import sys

import datasets
import pytest
import transformers
from support import tiny
from support.data_rows import prompts
from support.hub import set_offline
from support.isolation import train_in_this_process
from support.together import crashed_copy
from torch.testing import assert_close

from alignlib import UserError
from alignlib.cli.main import main
from alignlib.models.settings import FrozenModelSettings
from alignlib.models.source import ModelSource

STEPS = ["train.batch_size=5", "train.max_steps=3", "optimizer.lr=1e-3", "checkpoint.every=2"]
DPO = ["algorithm=dpo", "model.path=org/base", "data.path=org/pairs", "data.eval_split=test", *STEPS]


def rows_of(**splits):
    return {f"{name}.jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode() for name, rows in splits.items()}


def publish(hub, model, seed):
    pairs = tiny.PAIRS[seed:]
    return {
        "org/base@main": hub.publish("org/base", model("llama", seed=seed)),
        "datasets/org/pairs@main": hub.publish("datasets/org/pairs", rows_of(train=pairs, test=pairs[:3])),
    }


def facts(run):
    return json.loads((run / "run.json").read_text())


def test_resume_export_and_eval_use_the_commits_that_the_run_started_with(hub, model, tmp_path, monkeypatch):
    train_in_this_process(monkeypatch)
    pins, words = publish(hub, model, 0), [*DPO, "model.lora.rank=2", "eval.metrics=[reference-kl]"]
    whole = tiny.train(*words, f"output_dir={tmp_path / 'whole'}")
    assert facts(whole)["revisions"] == pins
    adapter = json.loads((whole / "adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/base", pins["org/base@main"])

    moved = publish(hub, model, 1)
    assert facts(tiny.train(*words, f"output_dir={tmp_path / 'new'}"))["revisions"] == moved != pins
    shutil.rmtree(tmp_path / "hf")  # as on another machine
    resumed = tiny.train(*words, f"output_dir={crashed_copy(whole, tmp_path / 'resumed', 2)}")
    assert_close(tiny.weights(resumed), tiny.weights(whole), atol=0, rtol=0)
    assert facts(resumed)["revisions"] == pins

    alone = shutil.copytree(whole / "checkpoints/step-3", tmp_path / "taken/out/step-3")
    assert main(["export", str(alone), str(tmp_path / "later/model")]) == 0
    merged = {name: weight for name, weight in tiny.weights(whole).items() if name.startswith("model/")}
    assert_close(tiny.weights(tmp_path / "later"), merged, atol=0, rtol=0)

    logged = tiny.read_lines(whole / "metrics.jsonl")[-1]
    assert main(["eval", str(whole), f"output_dir={tmp_path / 'eval'}"]) == 0
    assert facts(tmp_path / "eval")["revisions"] == pins
    results = json.loads((tmp_path / "eval/results.json").read_text())["metrics"]
    assert results["reference_kl"] == pytest.approx(logged["eval/reference_kl"], rel=0.01)

    again = tiny.train(str(whole / "model/training.yaml"), f"output_dir={tmp_path / 'again'}")
    assert_close(tiny.weights(again), tiny.weights(whole), atol=0, rtol=0)
    with pytest.raises(UserError, match="the content of model is different"):
        tiny.train(*words, f"model.revision={moved['org/base@main']}", f"output_dir={resumed}")


def test_a_run_of_the_first_release_is_pinned_by_its_fingerprints(hub, model, offline, tmp_path):
    words = ["algorithm=dpo", "model.path=org/base", "model.lora.rank=2", "checkpoint.every=2", *offline]
    commit = hub.publish("org/base", model("llama"))
    whole = tiny.train(*words, f"output_dir={tmp_path / 'whole'}")
    old = crashed_copy(whole, tmp_path / "old", 2)
    (old / "run.json").write_text(json.dumps({key: value for key, value in facts(old).items() if key != "revisions"}))
    hub.publish("org/base", model("llama", seed=1))
    assert_close(tiny.weights(tiny.train(*words, f"output_dir={old}")), tiny.weights(whole), atol=0, rtol=0)
    assert facts(old)["revisions"] == {"org/base@main": commit}


def test_a_training_job_uses_the_commits_of_its_rollout_job(hub, model, small, tmp_path):
    pins = {"org/base@main": hub.publish("org/base", model("llama"))}
    pins["org/judge@main"] = hub.publish("org/judge", model("llama", labels=1))
    roles = ["model.path=org/base", "reward=model", "reward_model.path=org/judge"]
    words = [*small, *roles, "buffer=disk", "train.max_steps=1", f"output_dir={tmp_path / 'run'}"]
    tiny.train(*words, "buffer.job=rollout")
    hub.publish("org/base", model("llama", seed=1))
    hub.publish("org/judge", model("llama", labels=1, seed=1))
    finished = facts(tiny.train(*words, "buffer.job=train"))
    assert (finished["status"], finished["revisions"]) == ("finished", pins)


def test_a_folder_that_has_not_trained_takes_the_fixed_model(hub, model, offline, tmp_path):
    words = ["algorithm=sft", "model.path=org/base", *offline, f"output_dir={tmp_path / 'run'}"]
    files = {file.name: file.read_bytes() for file in model("llama").iterdir()}
    hub.publish("org/base", files | {"model.safetensors": b"cut short"})
    with pytest.raises(UserError, match="could not load the weights of org/base"):
        tiny.train(*words)
    commit = hub.publish("org/base", files)
    assert facts(tiny.train(*words))["revisions"] == {"org/base@main": commit}


def test_offline_a_warm_cache_gives_the_pinned_commits_and_not_the_newest(hub, model, tmp_path, monkeypatch):
    publish(hub, model, 0)
    whole = tiny.train(*DPO, f"output_dir={tmp_path / 'whole'}")
    moved = publish(hub, model, 1)
    newer = tiny.train(*DPO, f"output_dir={tmp_path / 'newer'}")
    set_offline(True, monkeypatch)
    hub.requests.clear()
    resumed = tiny.train(*DPO, f"output_dir={crashed_copy(whole, tmp_path / 'resumed', 2)}")
    assert_close(tiny.weights(resumed), tiny.weights(whole), atol=0, rtol=0)
    fresh = tiny.train(*DPO, f"output_dir={tmp_path / 'fresh'}")
    assert_close(tiny.weights(fresh), tiny.weights(newer), atol=0, rtol=0)
    assert facts(fresh)["revisions"] == moved and not hub.requests
    set_offline(False, monkeypatch)
    hub.hangs_up = True
    assert facts(tiny.train(*DPO, "train.max_steps=1", f"output_dir={tmp_path / 'cut-off'}"))["revisions"] == moved


def test_offline_a_cache_that_other_programs_filled_serves_or_is_refused(hub, model, tmp_path, monkeypatch):
    old = publish(hub, model, 1)["datasets/org/pairs@main"]
    pins = publish(hub, model, 0)
    transformers.AutoModelForCausalLM.from_pretrained("org/base")
    transformers.AutoTokenizer.from_pretrained("org/base")
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # which is on another host
    datasets.load_dataset("org/pairs")
    set_offline(True, monkeypatch)
    assert facts(tiny.train(*DPO, f"output_dir={tmp_path / 'run'}"))["revisions"] == pins
    with pytest.raises(UserError, match=f"the cache has commit {pins['datasets/org/pairs@main']} in place of {old}"):
        tiny.inputs(*DPO, f"data.revision={old}")
    with pytest.raises(UserError, match="v9 is not in the cache"):
        tiny.inputs(*DPO, "data.revision=v9")


@pytest.mark.parametrize("refused", [None, "/(tree|revision)/[0-9a-f]{40}"], ids=["hub", "mirror-that-lists-no-commit"])
def test_only_the_files_that_are_loaded_are_downloaded(refused, hub, model, tmp_path):
    hub.fails = refused
    shutil.copytree(model("llama"), tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.plain_model(model("llama")).save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    files = {file.name: file.read_bytes() for file in (tmp_path / "sharded").iterdir()}
    unused = ["pytorch_model.bin", "consolidated.safetensors", "modeling.py", "onnx/config.json"]
    hub.publish("org/base", files | dict.fromkeys(unused, b"unused"))
    source = ModelSource("model", FrozenModelSettings("org/base"))
    assert source.tokenizer.name_or_path == source.config.name_or_path == "org/base"
    assert not list(source.folder.glob("*.safetensors"))
    loaded = source.load(transformers.AutoModelForCausalLM, "weights")
    assert_close(loaded.state_dict(), tiny.plain_model(model("llama")).state_dict(), atol=0, rtol=0)
    assert {file.name for file in source.folder.iterdir()} == files.keys() and len(files) > 6


def test_a_download_that_breaks_off_is_not_taken_for_the_whole_model(hub, model):
    files = {file.name: file.read_bytes() for file in model("llama").iterdir()}
    hub.publish("org/base", files | {"chat_template.jinja": b"{{ messages }}"})
    hub.fails = "chat_template"
    with pytest.raises(UserError, match=r"model\.path: could not download"):
        _ = ModelSource("model", FrozenModelSettings("org/base")).tokenizer
    hub.fails = None
    assert ModelSource("model", FrozenModelSettings("org/base")).tokenizer.chat_template == "{{ messages }}"
    with pytest.raises(UserError, match="it has no revision v9"):
        _ = ModelSource("model", FrozenModelSettings("org/base", "v9")).config


@pytest.mark.parametrize(
    ("words", "trained", "held_out"),
    [
        ("data.path=org/rows data.revision=v1 data.eval_split=test", "a", "b"),
        ("data.path=org/rows data.revision=v1 data.eval_path=org/rows data.eval_split=test", "a", "b"),
        ("data.path=org/rows data.eval_path=org/rows data.eval_split=test data.eval_revision=v1", "c", "b"),
        ("data.sources=[{path:org/rows,revision:v1}] data.eval_split=test", "a", "b"),
        ("data.path=org/rows data.revision=v1 data.eval_split=test data.streaming=true train.max_steps=1", "a", "b"),
    ],
)
def test_each_key_that_names_a_data_set_takes_a_revision(words, trained, held_out, hub, read):
    old = hub.publish("datasets/org/rows", rows_of(train=[{"text": "a"}], test=[{"text": "b"}]))
    hub.publish("datasets/org/rows", rows_of(train=[{"text": "c"}], test=[{"text": "d"}]))
    hub.repositories["datasets/org/rows"].refs["v1"] = old
    data = read(None, "ppo", *words.split()).data
    assert prompts(data.train.take(1, 1) + data.held_out) == [trained, held_out]


def test_every_source_of_a_run_is_pinned(hub, model, ppo, tmp_path):
    names, text = ("first", "second", "held", "corpus"), [{"text": prompt} for prompt in tiny.PROMPTS]
    pins = {f"datasets/org/{name}@main": hub.publish(f"datasets/org/{name}", rows_of(train=text)) for name in names}
    sources = ["data.sources=[org/first,org/second]", "data.eval_path=org/held", "pretrain.path=org/corpus"]
    words = [*(word for word in ppo if not word.startswith("data.path")), *sources, "pretrain.max_length=8"]
    run = tiny.train(*words, "train.max_steps=1")
    assert facts(run)["revisions"] == pins
    hub.requests.clear()
    assert facts(tiny.train(*words, "train.max_steps=2"))["last_step"] == 2 and not hub.requests


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.revision=v1", "data.revision is for a data set on the hub, and data.path=builtin:demo is not one"),
        ("data.path=FILE data.revision=v1", "data.revision is for a data set on the hub"),
        ("data.sources=[org/rows] data.revision=v1", "Give each of data.sources its own"),
        ("data.sources=[{path:FILE,revision:v1}]", "data.sources.0.revision is for a data set on the hub"),
        ("data.eval_revision=v1", "data.eval_path is not set"),
        ("pretrain.path=FILE pretrain.revision=v1", "pretrain.revision is for a data set on the hub"),
    ],
)
def test_a_revision_that_cannot_apply_is_refused(words, message, prompts_file):
    with pytest.raises(UserError, match=message):
        tiny.plan(*words.replace("FILE", str(prompts_file)).split())


def test_with_two_ranks_no_file_is_fetched_twice_and_one_push_is_made(hub, model, tmp_path):
    publish(hub, model, 0)
    words = [*DPO, "parallel=zero2", "train.max_steps=1", "export.hub=me/tuned", f"output_dir={tmp_path / 'run'}"]
    shared = {"WORLD_SIZE": "2", "ALIGNLIB_STORE": str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "alignlib", *words],
            env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK", "HF_HUB_USER_AGENT_ORIGIN"), rank),
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert all("model.safetensors" in request.path for request in hub.requests if request.origin == "1")
    fetched = [request.path for request in hub.requests if request.method == "GET" and "/resolve/" in request.path]
    assert len(fetched) == len(set(fetched)) and any(path.endswith("model.safetensors") for path in fetched)
    pushed = hub.repositories["me/tuned"]
    assert len(pushed.commits) == 2  # the first is that of making it
    assert pushed.files["model.safetensors"] == (tmp_path / "run/model/model.safetensors").read_bytes()
