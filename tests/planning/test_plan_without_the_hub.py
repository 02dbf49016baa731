"""`alignlib plan` on shipped presets, whose models and data the tests cannot download."""

import re

import pytest
import torch
import transformers
from support import tiny

from alignlib.cli.main import main
from alignlib.config.compose.experiment import SHIPPED
from alignlib.config.compose.yaml_files import load_yaml
from alignlib.models.classes import language_model_class, tower_weights
from alignlib.planning.shapes import SHAPES, shape_of

MILLIONS = {  # of weights, for the models whose names do not say
    "distilgpt2": 82,
    "gpt2": 124,
    "gpt2-medium": 355,
    "gpt2-large": 774,
    "gpt2-xl": 1558,
    "t5-small": 60,
    "t5-base": 223,
    "t5-large": 738,
    "flan-t5-small": 77,
    "flan-t5-base": 248,
    "flan-t5-large": 783,
    "flan-t5-xl": 2850,
    "flan-t5-xxl": 11135,
    "Llama-3.2-1B": 1236,
    "Mistral-Nemo-2407": 12248,
    "Mixtral-8x7B-v0.1": 46703,
    "phi-4": 14660,
    "Phi-4-mini-instruct": 3836,
    "Phi-3.5-mini-instruct": 3821,
    "Qwen3-VL-4B": 4438,
    "granite-3.1-1b-a400m-instruct": 1335,
}
H100S = ["--memory", "80", "--devices", "8"]


@pytest.fixture(autouse=True)
def empty_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def test_every_preset_has_a_shape():
    paths = [load_yaml(file)["path"] for file in (SHIPPED / "model").glob("*.yaml")]
    assert paths and [path for path in paths if not shape_of(path)] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", SHAPES)
def test_a_shape_has_the_weights_that_its_name_says(path):
    config, name = transformers.AutoConfig.for_model(**SHAPES[path]), path.partition("/")[2]
    with torch.device("meta"):
        model = language_model_class(config).from_config(config)
    millions = model.num_parameters() / 1e6
    if name.startswith("Qwen3.5"):  # whose names do not count the tower
        millions -= sum(model.get_parameter(each).numel() for each in tower_weights(model)) / 1e6
    if name.startswith("flan"):  # transformers unties its head only once it has seen the weights
        millions += config.vocab_size * config.d_model / 1e6
    if name in MILLIONS:
        assert millions == pytest.approx(MILLIONS[name], rel=0.01)
    elif name == "gemma-4-E2B-it":  # Google gives 5.1 billion, with towers that the shape leaves out
        assert millions == pytest.approx(5100, rel=0.1)
    else:
        size, unit = re.search(r"-([\d.]+)([bm])", name.lower()).groups()
        assert millions == pytest.approx(float(size) * (1000 if unit == "b" else 1), rel=0.1)


def test_a_preset_on_a_preset_data_set_is_planned_with_its_assumptions_said(capfd):
    words = ["algorithm=grpo", "model=llama-3.1-70b-instruct", "data=gsm8k", "reward=math", "data.max_prompt_length=99"]
    assert main(["plan", *words, "model.lora.rank=16", *H100S]) == 0
    shown = capfd.readouterr().out
    assumed = re.findall("Assumed: (.*)", shown)
    assert [each.split()[0] for each in assumed] == ["openai/gsm8k", "meta-llama/Llama-3.1-70B-Instruct", "Every"]
    assert "Every prompt has 99 tokens" in shown and "again for every token" in shown
    held = float(re.search(r"zero3 \* .* ([\d.]+) +[\d.]+ +[\d.]+ +yes", shown)[1])
    assert held == pytest.approx((2 * 70_553_706_496 + 18 * 207_093_760) / 8 / 2**30, abs=0.01)


def test_a_preset_on_local_rows_counts_them_and_still_reports_their_mistakes(pairs_file, tmp_path, capfd):
    words = ["plan", "algorithm=kd", "model=qwen3-0.6b", "teacher.path=Qwen/Qwen3-8B", "train.batch_size=1", *H100S]
    assert main([*words, f"data.path={pairs_file}"]) == 0
    shown = capfd.readouterr().out
    assert f"{len(tiny.PAIRS)} steps of 1 examples" in shown and "learnt from the data's first rows" in shown
    assert main([*words, f"data.path={tiny.write_rows(tmp_path / 'rows.jsonl', [{'title': 'a', 'body': 'b'}])}"]) == 2
    assert "rows.jsonl, line 1" in capfd.readouterr().err


def test_a_model_that_is_no_preset_is_not_guessed(pairs_file, capfd):
    assert main(["plan", "algorithm=sft", "model.path=someone/llama-8b", f"data.path={pairs_file}", *H100S]) == 2
    assert "could not download" in capfd.readouterr().err
