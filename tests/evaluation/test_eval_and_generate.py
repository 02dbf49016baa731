"""The `eval` and `generate` commands, on the results of real runs."""

import json

import pytest
from support import tiny
from support.isolation import train_in_this_process

from alignlib.cli.main import main


@pytest.fixture
def results_of(monkeypatch, capfd):
    """Runs `alignlib eval`, which starts workers only for several devices, and returns its metrics."""
    train_in_this_process(monkeypatch)

    def evaluate(*arguments, folder):
        status, shown = main(["eval", *map(str, arguments), f"output_dir={folder}"]), capfd.readouterr()
        assert status == 0, shown.err
        assert (folder / "results.txt").read_text() in shown.out
        return json.loads((folder / "results.json").read_text())["metrics"]

    return evaluate


@pytest.mark.parametrize(
    ("target", "step", "layout"), [("", 3, "parallel=zero3 parallel.devices=2"), ("checkpoints/step-2", 2, "")]
)
def test_eval_of_a_run_or_a_checkpoint_gives_what_training_logged(target, step, layout, finished, results_of, tmp_path):
    (logged,) = (
        line for line in tiny.read_lines(finished / "metrics.jsonl") if line["step"] == step and "loss" not in line
    )
    results = results_of(finished / target, *layout.split(), folder=tmp_path)
    assert results.pop("exposure_bias_curve") == pytest.approx(logged["eval/exposure_bias_curve"], abs=1e-2)
    assert results == pytest.approx({name: logged[f"eval/{name}"] for name in results}, rel=1e-4, abs=1e-4)
    assert results["reference_kl"] > 0


def test_eval_of_a_run_refuses_rows_that_it_trained_on_and_takes_a_new_teacher(
    offline, model, quick, results_of, tmp_path, capfd
):
    padded = [f"model.path={model(vocab_size=64)}", "data.eval_fraction=0.3", f"output_dir={tmp_path / 'run'}"]
    run = tiny.train(*offline, "algorithm=sft", *padded)
    assert main(["eval", str(run), "seed=1", f"output_dir={tmp_path / 'refused'}"]) == 2
    assert "not the rows that the run held out" in capfd.readouterr().err
    assert results_of(run, f"teacher.path={model()}", *quick, folder=tmp_path / "out")["teacher_kl"] > 0


def test_eval_of_a_model_takes_every_metric_that_its_rows_allow(model, pairs_file, results_of, tmp_path):
    results = results_of(model(), f"data.path={pairs_file}", "sampling.max_new_tokens=4", folder=tmp_path)
    assert {"perplexity", "rouge_l", "rouge_l_std", "preference_accuracy"} <= results.keys()
    assert results["response_length"] <= 4
    assert len(tiny.read_lines(tmp_path / "eval_samples.jsonl")) == 2 * 5 * 7  # with and without the n-gram ban


def test_generate_answers_a_file_and_a_typed_prompt_alike(finished, prompts_file, tmp_path, monkeypatch, capfd):
    greedy = ["sampling.greedy=true", "sampling.max_new_tokens=6"]
    train_in_this_process(monkeypatch)
    monkeypatch.chdir(tmp_path)
    status = main(["generate", str(finished), f"data.path={prompts_file}", *greedy, "--output", "out.jsonl"])
    assert (status, capfd.readouterr().out) == (0, "")
    lines = tiny.read_lines(tmp_path / "out.jsonl")
    assert [line["row"] for line in lines] == tiny.read_lines(prompts_file)
    result = tiny.command("generate", finished / "model", "--prompt", tiny.PROMPTS[2], *greedy, cwd=tmp_path)
    assert (result.stdout, result.stderr) == (lines[2]["response"] + "\n", "")
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]
