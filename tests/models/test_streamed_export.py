"""The streamed export, against loading the whole model and merging with peft."""

import json
import logging
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import tiny
from support.shortcuts import shortcuts
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from alignlib.core.errors import UserError
from alignlib.data.tokenizer_changes import TokenizerChanges
from alignlib.models import shards, stored_weights
from alignlib.models.export import prepare_export
from alignlib.models.loading import ModelSpec, load_network
from alignlib.models.rounding import Overflow
from alignlib.models.settings import LoraSettings, TrainedModelSettings
from alignlib.models.source import ModelSource

TOKENS = torch.tensor([[1, 5, 9, 20, 7]])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

OTHERS = {
    "mixtral": {**tiny.MODERN, "num_local_experts": 11},  # renamed and fused as it loads; as text, 10 sorts before 2
    "hrm_text": {**tiny.SHAPE, "intermediate_size": 48, "head_dim": 8},  # q, k and v are one tensor on disk
}


@pytest.fixture(autouse=True)
def quick():
    with shortcuts(), pytest.MonkeyPatch.context() as patch:
        for name, options in OTHERS.items():
            patch.setitem(tiny.ARCHITECTURES, name, options)
        yield


class Trained:
    """A role loaded whole, as training loads it, with noise added to the weights that it would train."""

    def __init__(self, base, task="lm", new_tokens=(), lora=None, **settings):
        lora = LoraSettings() if lora is None else LoraSettings(rank=2, alpha=3, **lora)
        source = ModelSource("model", TrainedModelSettings(path=str(base), lora=lora, **settings))
        source.adopt(TokenizerChanges(special_tokens=new_tokens))
        self.spec = ModelSpec(source, task)
        self.network = load_network(self.spec, torch.float32, torch.device("cpu"))
        torch.manual_seed(0)
        for weight in self.network.trained_weights().values():
            weight.data += 0.1 * torch.randn_like(weight)
        self.weights = {name: weight.data.clone() for name, weight in self.network.trained_weights().items()}

    def export(self, folder, dtype=torch.float32):
        prepare_export(self.spec, ((name, each.clone()) for name, each in self.weights.items()), dtype).save_model(
            folder
        )
        return folder

    def logits(self):
        self.network.model.set_attn_implementation("eager")
        return logits(self.network.model)

    def saved_whole(self, folder):
        """What peft and transformers write by themselves."""
        adapter = self.network.adapter
        (adapter.merge_and_unload() if adapter else self.network.model).save_pretrained(folder)
        return folder


def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, use_cache=False, **decoder).logits.detach()


def read_json(file):
    return json.loads(file.read_text())


def assert_same_files(ours, theirs):
    assert_close(load_file(ours / "model.safetensors"), load_file(theirs / "model.safetensors"), atol=0, rtol=0)
    assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()
    assert read_json(ours / "config.json") == read_json(theirs / "config.json")


def assert_same_model(trained, folder, load=tiny.plain_generator):
    assert_close(logits(load(folder)), trained.logits(), atol=2e-5, rtol=1e-5)


def save_adapter(base, folder, embeddings=False, **options):
    model = peft.get_peft_model(tiny.plain_model(base), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    if embeddings:
        model.get_input_embeddings().weight.data += 1
    model.save_pretrained(folder, save_embedding_layers=embeddings)
    return str(folder)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", ["gpt2", "opt", "gpt_neox", "t5", "mixtral", "hrm_text"])
def test_the_files_are_those_that_peft_and_transformers_write(architecture, lora, model, tmp_path):
    trained = Trained(model(architecture), lora=lora)
    ours = trained.export(tmp_path / "ours")
    assert_same_model(trained, ours)
    theirs = trained.saved_whole(tmp_path / "theirs")
    assert_same_files(ours, theirs)
    assert read_json(ours / "generation_config.json") == read_json(theirs / "generation_config.json")


@pytest.mark.parametrize("settings", [{}, {"lora": {}}, {"frozen_layers": 1}, {"new_tokens": ["<new>"]}])
def test_a_t5_whose_head_differs_from_the_embedding_that_its_config_ties(settings, model, tmp_path):
    trained = Trained(model("t5", tied=False), **settings)
    assert_same_model(trained, trained.export(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"lora": {"target_modules": ["wte", "c_attn"]}}),
        ("gemma2", {"lora": {"target_modules": ["embed_tokens"]}}),
        ("gpt2", {"lora": {"modules_to_save": ["lm_head"]}}),
        ("gpt2", {"lora": {"modules_to_save": ["wte", "lm_head", "ln_f"]}, "new_tokens": ["<a>", "<b>"]}),
        ("t5", {"lora": {"modules_to_save": ["lm_head"]}}),
        ("t5", {"lora": {"target_modules": ["embed_tokens", "q"]}}),
        ("phi", {"new_tokens": ["<a>"], "frozen_layers": 1}),
        ("gpt2", {"new_tokens": ["<a>"], "frozen_layers": 1}),
    ],
)
def test_adapted_tied_and_grown_embeddings(architecture, settings, model, tmp_path):
    trained = Trained(model(architecture), **settings)
    assert_same_model(trained, trained.export(tmp_path))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 5}}),
        ("opt", {"bias": "all"}),
        ("opt", {"lora_bias": True}),
        ("gpt2", {"embeddings": True}),
        ("gpt2", {"embeddings": True, "target_modules": ["wte"]}),
        ("gpt2", {"trainable_token_indices": [5, 9]}),
        ("gpt2", {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_saved_adapters_of_pefts_other_kinds(architecture, options, model, tmp_path, caplog):
    trained = Trained(model(architecture), adapter=save_adapter(model(architecture), tmp_path / "adapter", **options))
    assert_same_model(trained, trained.export(tmp_path / "merged"))
    assert "whole model" not in caplog.text


def test_an_adapter_that_rewrites_its_base_is_exported_whole(model, tmp_path, caplog):
    trained = Trained(model("llama"), adapter=save_adapter(model("llama"), tmp_path / "a", init_lora_weights="pissa"))
    assert_same_model(trained, trained.export(tmp_path / "merged"))
    assert "loads the whole model into memory" in caplog.text
    halved = load_file(trained.export(tmp_path / "half", torch.bfloat16) / "model.safetensors")
    whole = load_file(tmp_path / "merged/model.safetensors")
    assert_close(halved, {name: weight.bfloat16() for name, weight in whole.items()}, atol=0, rtol=0)


def test_a_base_that_is_stored_quantised_is_exported_whole(model, tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    base = shutil.copytree(model("llama"), tmp_path / "base")
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    transformers.AutoModelForCausalLM.from_pretrained(model("llama"), **options).save_pretrained(base)
    trained = Trained(base, lora={})
    ours = tiny.plain_model(trained.export(tmp_path / "ours"))
    assert "is stored quantised" in caplog.text
    assert_close(ours.state_dict(), trained.network.adapter.merge_and_unload().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("task", ["critic", "reward"])
def test_a_new_score_head(task, lora, model, tmp_path):
    trained = Trained(model("llama"), task, lora=lora)
    trained.export(tmp_path)
    assert_same_model(
        trained, tmp_path, lambda at: tiny.plain_model(at, transformers.AutoModelForSequenceClassification)
    )
    embedding = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    assert len(embedding) == len(tiny.TOKENS) + (task == "reward")
    if task == "reward":  # its padding token
        assert_close(embedding[-1], embedding[:-1].mean(0))


@pytest.mark.parametrize("form", ["no prefix", "shards", "bin", "old bin", "bin shards"])
def test_other_forms_of_the_base_give_the_same_export(form, model, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_weights, "MAPPED_BYTES", 10_000)
    base = shutil.copytree(model(), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    whole = tiny.plain_model(model())
    state = whole.state_dict()  # with both of the tied weights
    if form == "no prefix":  # as GPT-2's own, which also has masks that the model has no place for
        save_file(whole.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1)}, base / "model.safetensors")
    elif form == "shards":
        whole.save_pretrained(base, max_shard_size="20KB")
    elif form == "bin shards":
        files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
        for file in set(files.values()):
            torch.save({name: state[name] for name in state if files[name] == file}, base / file)
        (base / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    else:
        torch.save(state, base / "pytorch_model.bin", _use_new_zipfile_serialization=form == "bin")
    lora = {"target_modules": ["wte", "c_proj"]} if form == "bin" else {}
    ours = Trained(base, lora=lora).export(tmp_path / "ours")
    assert_same_files(ours, Trained(model(), lora=lora).export(tmp_path / "usual"))
    assert [file.name for file in ours.glob("*model*")] == ["model.safetensors"]


def test_a_large_model_is_written_in_shards_with_an_index(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    trained = Trained(model("mixtral"), lora={})
    assert_same_model(trained, trained.export(tmp_path))
    files = {file.name: load_file(file) for file in tmp_path.glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in files.values()]
    assert len(files) > 2 and max(sizes) <= 100_000
    assert read_json(tmp_path / "model.safetensors.index.json") == {
        "metadata": {"total_size": sum(sizes)},
        "weight_map": {name: file for file, tensors in files.items() for name in tensors},
    }


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_no_more_than_a_few_weights_are_held_at_once(lora, model, tmp_path, monkeypatch):
    trained = Trained(model("llama"), lora=lora)
    storages, held = [], []

    def watched(tensor):
        storages.append(StorageWeakRef(tensor.untyped_storage()))
        held.append(sum(not storage.expired() for storage in storages))
        return tensor

    read = stored_weights.WeightFiles.read
    monkeypatch.setattr(stored_weights.WeightFiles, "read", lambda files, name: watched(read(files, name)))
    weights = ((name, each.clone() if lora == {} else watched(each.clone())) for name, each in trained.weights.items())
    prepare_export(trained.spec, weights, torch.float32).save_model(tmp_path)
    assert len(held) == len(load_file(tmp_path / "model.safetensors")) == 21
    assert max(held) <= 2


@pytest.mark.parametrize(("architecture", "dtype"), [("llama", torch.bfloat16), ("t5", torch.float16)])
def test_the_merge_is_in_fp32_and_is_rounded_once(architecture, dtype, model, tmp_path):
    trained = Trained(model(architecture), lora={})
    ours = trained.export(tmp_path / "ours", dtype)
    kind = type(trained.network.model)
    # transformers' own rounding, which in fp16 leaves T5's `wo` in fp32.
    kind.from_pretrained(trained.saved_whole(tmp_path / "whole"), dtype=dtype).save_pretrained(tmp_path / "theirs")
    assert_same_files(ours, tmp_path / "theirs")
    assert kind.from_pretrained(ours).dtype == dtype


def test_a_weight_that_fp16_cannot_hold_is_named(model, tmp_path):
    trained = Trained(model("llama"))
    trained.weights["model.model.norm.weight"][3] = -70000
    with pytest.raises(Overflow, match=r"model.norm.weight has a value of 70000, and float16 ends at 65504"):
        trained.export(tmp_path / "fp16", torch.float16)
    assert (
        load_file(trained.export(tmp_path / "bf16", torch.bfloat16) / "model.safetensors")["model.norm.weight"][3] < 0
    )


def test_weights_of_another_model_are_refused(model, tmp_path):
    trained = Trained(model("llama"))
    trained.spec = Trained(model("llama", intermediate_size=40)).spec
    with pytest.raises(UserError, match=r"is not the model that was trained: model.layers.0.mlp"):
        trained.export(tmp_path)


def test_a_stale_special_tokens_map_does_not_change_the_exports_tokenizer(model, tmp_path):
    base = shutil.copytree(model(), tmp_path / "base")
    config = read_json(base / "tokenizer_config.json") | {"added_tokens_decoder": {}}  # as transformers 4 wrote it
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    (base / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')
    ours = Trained(base).export(tmp_path / "ours")
    assert [transformers.AutoTokenizer.from_pretrained(each).eos_token for each in (base, ours)] == ["</s>"] * 2


def test_a_hub_models_licence_is_downloaded_and_kept(hub, model, tmp_path):
    legal = dict.fromkeys(["COPYING", "license", "LICENSES/MIT.txt", "CITATION.cff", "USE_POLICY.md"], b"text")
    hub.publish("org/base", {file.name: file.read_bytes() for file in model().iterdir()} | legal)
    ours = Trained("org/base", lora={}).export(tmp_path / "ours")
    assert {name: (ours / name).read_bytes() for name in legal} == legal
    assert_same_files(ours, Trained(model(), lora={}).export(tmp_path / "usual"))


LEGAL = ["LICENSE", "Notice.txt", "USE_POLICY.md", "LICENSES/Apache-2.0.txt"]
LASTING = ["preprocessor_config.json", "processor_config.json", "spiece.model", "vocab.json", "merges.txt"]
STALE = ["README.md", "pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "model.gguf", "license.py"]
STALE += ["modeling_own.py", "onnx/model.onnx", "original/tokenizer.model", ".env", "training.yaml"]


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({}, ["special_tokens_map.json", "chat_template.json"]),
        ({"special_tokens": ["<new>"]}, ["chat_template.json"]),
        ({"chat_template": "new"}, ["special_tokens_map.json"]),
    ],
)
def test_the_bases_files_are_kept_while_they_apply(changes, kept, tmp_path, caplog):
    tokenizer = tiny.make_tokenizer(chat_template={"default": "usual", "tool_use": "with tools"})
    base = tiny.save_model(tmp_path / "base", "llama", tokenizer=tokenizer, auto_map={"AutoModel": "modeling_own.Own"})
    written = {file.relative_to(base).as_posix() for file in base.rglob("*.*")}
    for name in (*LEGAL, *LASTING, *STALE, "special_tokens_map.json", "chat_template.json", "private.jsonl"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    (base / "generation_config.json").write_text('{"temperature": 0.1, "eos_token_id": 2}')  # refused by transformers
    trained = Trained(base, new_tokens=changes.get("special_tokens", ()))
    trained.spec.source.adopt(TokenizerChanges(**changes))
    with caplog.at_level(logging.INFO, "alignlib"):
        ours = trained.export(tmp_path / "ours")

    if "chat_template" in changes:
        written.remove("additional_chat_templates/tool_use.jinja")
    found = {file.relative_to(ours).as_posix() for file in ours.rglob("*") if file.is_file()}
    assert found == {*written, *LEGAL, *LASTING, *kept}
    assert f"leaves out these files of {base}: private.jsonl\n" in caplog.text
    assert read_json(ours / "generation_config.json")["temperature"] == 0.1
    assert "auto_map" in read_json(base / "config.json") and "auto_map" not in read_json(ours / "config.json")
    assert transformers.AutoTokenizer.from_pretrained(ours).chat_template == trained.spec.source.tokenizer.chat_template
