"""`export.dtype` and `alignlib export --dtype`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from torch.testing import assert_close

from alignlib.cli.main import main
from alignlib.core.errors import UserError


def stated(folder):
    return json.loads((folder / "config.json").read_text())["dtype"]


@pytest.fixture
def sft(offline, model, tmp_path):
    return [*offline, "algorithm=sft", f"model.path={model()}", "train.max_steps=1", f"output_dir={tmp_path / 'run'}"]


def test_every_result_is_the_fp32_one_rounded(ppo, tmp_path):
    arguments = [*ppo, "model.lora.rank=2", "train.max_steps=1", "parallel.precision=bf16", "optimizer.ema_decay=0.5"]
    whole = tiny.train(*arguments)
    half = tiny.train(*arguments, "export.dtype=auto", f"output_dir={tmp_path / 'half'}")
    weights = tiny.weights(whole)
    assert {name.partition("/")[0] for name in weights} == {"model", "model-ema", "adapter", "adapter-ema", "critic"}
    assert_close(tiny.weights(half), {name: weight.bfloat16() for name, weight in weights.items()}, atol=0, rtol=0)
    assert (stated(whole / "model"), stated(half / "model")) == ("float32", "bfloat16")

    cases = [(half, [], half), (half, ["--dtype", "fp32"], whole), (whole, ["--dtype", "auto"], half)]
    for number, (run, options, same) in enumerate(cases):
        assert main(["export", str(run), str(target := tmp_path / str(number)), *options]) == 0
        assert (target / "model.safetensors").read_bytes() == (same / "model/model.safetensors").read_bytes()


def test_an_overflow_costs_a_run_only_the_smaller_files_and_stops_the_command(sft, tmp_path, caplog, capsys):
    base = tiny.save_model(tmp_path / "base", "gpt2")
    weights = load_file(base / "model.safetensors")
    weights["transformer.wpe.weight"][-1, 0] = 1e5  # a position that no row reaches
    save_file(weights, base / "model.safetensors")
    run = tiny.train(*sft, f"model.path={base}", "export.dtype=fp16")
    assert stated(run / "model") == "float32"
    assert all(weight.isfinite().all() for weight in tiny.weights(run).values())
    assert "float16 ends at 65504. So the results are written in fp32" in str(
        json.loads((run / "run.json").read_text())
    )
    assert main(["export", str(run), str(tmp_path / "half")]) == 2
    assert "Use --dtype bf16" in capsys.readouterr().err
    assert not list(tmp_path.glob("*half*"))


def test_another_dtype_exports_a_finished_run_again(sft):
    run = tiny.train(*sft)
    whole, metrics = tiny.weights(run), (run / "metrics.jsonl").read_text()
    tiny.train(*sft, "export.dtype=auto")  # which is fp32 here
    assert not (run / "earlier").exists()
    for _ in range(2):
        tiny.train(*sft, "export.dtype=fp16")
        assert_close(tiny.weights(run), {name: weight.half() for name, weight in whole.items()}, atol=0, rtol=0)
    (earlier,) = (run / "earlier").glob("results*")
    assert_close(tiny.weights(earlier), whole, atol=0, rtol=0)
    assert (run / "metrics.jsonl").read_text() == metrics


def test_another_dtype_is_refused_if_there_is_no_checkpoint(sft):
    run = tiny.train(*sft, "checkpoint.at_end=false")
    with pytest.raises(UserError, match=r"no checkpoint to export again. Set export.dtype=fp32"):
        tiny.train(*sft, "export.dtype=bf16")
    assert {weight.dtype for weight in tiny.weights(run).values()} == {torch.float32}
