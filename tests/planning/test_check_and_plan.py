"""`alignlib check` and `alignlib plan`, which load no weights."""

import re
import shutil
from pathlib import Path

import pytest
import transformers
from support import tiny, vision

from alignlib.cli.main import main
from alignlib.config.build import build_config
from alignlib.config.compose.request import Request
from alignlib.core.errors import Problems
from alignlib.distributed.hardware import Hardware
from alignlib.planning.check import preflight


@pytest.fixture
def no_weights(model, tmp_path):
    def copy(name, *arguments, **options):
        return shutil.copytree(
            model(*arguments, **options), tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors")
        )

    return copy


def check(tmp_path, capfd, *texts):
    files = [tmp_path / f"{number}.yaml" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_text(text)
    return main(["check", *map(str, files)]), capfd.readouterr().out


def test_check_reports_every_kind_of_problem_at_once(no_weights, tmp_path, capfd):
    no_weights("policy", "gpt2")
    no_weights("other", "bytes")
    tiny.write_rows(tmp_path / "rows.jsonl", [{"title": "a", "body": "b"}])
    text = """
        model: {path: policy}
        reference: {path: other}
        reward: {name: function, target: "missing.py:f"}
        optimizer: {lrr: 1, clip_norm: -1}
        parallel: tp2
        buffer: on-polcy
        data: {path: rows.jsonl, template: chat, max_prompt_length: 500}
    """
    status, shown = check(tmp_path, capfd, text, "seed: [")
    expected = [
        "optimizer.lrr is not a key",
        "optimizer.clip_norm=-1",
        "buffer=on-polcy is not a preset",
        "there is no file missing.py",
        "has no chat template",
        "has another tokenizer",
        "the models read at most 128",
        "cannot be split",
        "rows.jsonl, line 1",
        "not valid YAML",
    ]
    assert (status, [each for each in expected if each not in shown]) == (2, []), shown
    assert shown.count("\n  - ") == len(expected), shown


def test_check_goes_on_past_missing_data_and_a_missing_model(no_weights, tmp_path, capfd):
    no_weights("policy", "gpt2")
    (tmp_path / "score.py").write_text("def f(responses): ...")
    tiny.write_rows(tmp_path / "rows.jsonl", [{"title": "a", "body": "b"}])
    no_data = (
        "model.path: policy\ndata: {path: gone.jsonl, max_length: 999}\nreward: {name: function, target: 'score.py:g'}"
    )
    _, shown = check(tmp_path, capfd, no_data, "algorithm: sft\nmodel.path: ./gone\ndata.path: rows.jsonl")
    assert re.findall(r"yaml: (\d) problems", shown) == ["3", "2"], shown


def test_check_knows_what_an_earlier_stage_will_give(no_weights, pairs_file, tmp_path, capfd):
    no_weights("policy", "llama")
    text = f"model.path: policy\ndata.path: {pairs_file}\nparallel: zero3-nvme\nparallel.precision: fp16\nstages:\n"
    text += "  a: {algorithm: FIRST}\n  b: {reward: model, reward_model: stage:a}"
    _, shown = check(tmp_path, capfd, text.replace("FIRST", "reward-model"), text.replace("FIRST", "sft"))
    assert "0.yaml: ok" in shown
    assert "Stage b: reward_model.path: stage:a/model is not a sequence classifier" in shown


def test_plan_needs_only_configs_and_follows_zeros_arithmetic(no_weights, prompts_file, capfd):
    folder = no_weights("large", "opt")
    shape = {"hidden_size": 2048, "ffn_dim": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
    transformers.OPTConfig(vocab_size=50272, **shape).save_pretrained(folder)  # 1,315,758,080 weights
    words = [
        f"model.path={folder}",
        f"data.path={prompts_file}",
        "reward=length",
        "train.batch_size=4",
        "train.epochs=3",
    ]
    assert main(["plan", *words, "parallel=zero3", "--memory", "16", "--devices", "4"]) == 0
    shown = capfd.readouterr().out
    rows = {
        row[0]: row[-5:] for row in map(str.split, shown.splitlines()) if row and row[-1] in ("yes", "no", "barely")
    }
    gib = 1_315_758_080 / 2**30
    # bf16 weights, with an fp32 gradient, master and two moments
    assert [float(each) for each in rows["zero0"][:2]] == pytest.approx([18 * gib, 2 * gib], abs=0.01)
    assert [float(each) for each in rows["zero3"][:2]] == pytest.approx([18 * gib / 4, 2 * gib / 4], abs=0.01)
    assert (rows["zero0"][-1], rows["zero3"][-1], "zero3 *" in shown) == ("no", "yes", True)
    tokens = 3 * sum(1 + len(prompt) + 32 for prompt in tiny.PROMPTS)
    said = re.search(r"6 steps of 4 examples, up to about ([\d,]+) tokens", shown)
    assert int(said[1].replace(",", "")) == pytest.approx(tokens, rel=0.05)


def test_check_loads_each_tokenizer_once(no_weights, prompts_file, monkeypatch):
    loaded, load = [], transformers.AutoTokenizer.from_pretrained

    def counted(path, **options):
        loaded.append(Path(path).name)
        return load(path, **options)

    policy, scorer = no_weights("policy", "gpt2"), no_weights("scorer", "bert", labels=1)
    words = [f"model.path={policy}", f"data.path={prompts_file}", "reward=model", f"reward_model.path={scorer}"]
    config, problems = build_config(Request.parse(words).compose()), Problems()
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", counted)
    roles = preflight(config, Hardware.of_gpus(8), problems)
    assert (problems.found, bool(roles.reference), sorted(loaded)) == ([], True, ["policy", "scorer"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algorithm: seqkd\nteacher: {path: policy, quantization: 8bit}\nparallel: zero3", "cannot be sharded"),
        ("buffer: {name: disk, job: rollout}\noutput_dir: x\noptimizer: lamb\nparallel: zero2", "each weight whole"),
    ],
)
def test_check_places_models_that_load_briefly_and_those_that_another_job_trains(
    text, message, no_weights, tmp_path, capfd
):
    no_weights("policy", "gpt2")
    reward = "" if "seqkd" in text else "reward: length\n"
    assert message in check(tmp_path, capfd, f"model.path: policy\n{reward}{text}")[1]


def test_plan_offers_no_split_that_a_run_with_images_refuses(model, pairs_file, tmp_path, capfd):
    pictures = tiny.write_rows(tmp_path / "rows.jsonl", vision.rows_with_images(tmp_path))
    words = ["plan", "algorithm=sft", f"model.path={model('llava')}", "--memory", "16", "--devices", "2"]
    assert main([*words, f"data.path={pairs_file}"]) == 0
    assert {"pp2", "sp2"} <= set(re.findall(r"\w+", capfd.readouterr().out))
    assert main([*words, f"data.path={pictures}"]) == 0
    assert not {"pp2", "sp2"} & set(re.findall(r"\w+", capfd.readouterr().out))
    assert main([*words, f"data.path={pictures}", "parallel=sp2"]) == 2
