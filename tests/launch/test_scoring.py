"""What `alignlib eval` takes from a model's run, and what it leaves in its folder."""

import json

import pytest
from support import tiny
from support.isolation import train_in_this_process
from support.scripted import CODE

from alignlib.cli.main import main
from alignlib.launch.run import Run

TOOLS = ["environment=tools", f"environment.tools=[{CODE}:add]"]


@pytest.mark.parametrize(
    ("trained_with", "typed", "limits"),
    [
        ([], TOOLS, (512, 2**31, 0)),
        (["eval.sampling.max_new_tokens=9"], TOOLS, (9, 2**31, 0)),
        (["eval.sampling.max_new_tokens=9"], ["environment=none"], (9, 512, 6)),
    ],
)
def test_an_added_environment_changes_only_the_limits_that_the_run_left_alone(
    trained_with, typed, limits, ppo, monkeypatch
):
    run, configs = tiny.train(*ppo, "train.max_steps=1", *trained_with), []
    monkeypatch.setattr(Run, "do", lambda run, job, isolated: configs.append(run._config))
    assert main(["eval", str(run), *typed]) == 0
    sampling = configs[0].eval.sampling
    assert (sampling.max_new_tokens, sampling.max_length, sampling.no_repeat_ngram) == limits


def test_an_earlier_comparison_is_set_aside_and_anothers_is_left_alone(model, pairs_file, tmp_path, monkeypatch, capfd):
    train_in_this_process(monkeypatch)
    scoring = [f"data.path={pairs_file}", "eval.metrics=[perplexity]"]
    compare = ["eval", str(model()), str(model()), *scoring, f"output_dir={tmp_path}"]
    file = tmp_path / "b/comparison.json"
    assert main(compare) == 0
    first = file.read_text()
    assert json.loads(first)["models"] == [str(model())] * 2

    assert main(["eval", str(model()), *scoring, f"output_dir={tmp_path / 'b'}"]) == 0
    assert not file.exists()
    assert (tmp_path / "b/earlier/attempt/comparison.json").read_text() == first

    file.write_text('{"mine": 1}')
    capfd.readouterr()
    assert main(compare) == 0
    assert file.read_text() == '{"mine": 1}'
    assert "is left alone" in capfd.readouterr().out


def test_two_runs_may_differ_in_their_tokens_and_a_possible_leak_is_named(
    model, pairs_file, tmp_path, monkeypatch, capfd
):
    train_in_this_process(monkeypatch)
    same = ["algorithm=sft", f"data.path={pairs_file}", "data.eval_fraction=0.3", "train.max_steps=1"]
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["the"])
    other = tiny.save_model(tmp_path / "other", "llama", tokenizer=tokenizer, vocab_size=len(tokenizer))
    runs = [
        str(tiny.train(*same, f"model.path={path}", f"seed={seed}", f"output_dir={tmp_path / name}"))
        for name, path, seed in (("first", model(), 0), ("alike", other, 0), ("reseeded", model(), 1))
    ]
    for second, may_leak in ((runs[1], False), (runs[2], True)):
        capfd.readouterr()
        assert main(["eval", runs[0], second, "eval.metrics=[perplexity]", f"output_dir={tmp_path / 'out'}"]) == 0
        assert ("may have trained on them" in capfd.readouterr().out) == may_leak
    assert main(["eval", runs[0], "runs/a/typo", f"output_dir={tmp_path / 'none'}"]) == 2
    assert not (tmp_path / "none").exists()
