"""alignlib overwrites and removes only what it wrote."""

import json
import shutil

import pytest
from support import tiny
from support.experiments import assert_same_run
from support.isolation import train_in_this_process
from support.run_files import checkpoint_names, snapshot
from support.team_files import write

from alignlib import UserError
from alignlib.cli.main import main
from alignlib.store.sweep_folder import SweepFolder

ANOTHER_TOOL = {"run.json": '{"status": "done", "config": {}}', "config.yaml": "lr: 1", "metrics.jsonl": '{"step": 1}'}
ALONE = (
    *("run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "report.html"),
    *("checkpoints/step-1/weights.pt", "model/config.json", "adapter-ema", ".export/a", "earlier", "logs"),
    *("logs/rank-0.log", "logs/failure.json", "logs/.reserve", "profile/train-step-1-rank-0.json"),
)


@pytest.fixture
def sft(offline, model, tmp_path):
    return [*offline, "algorithm=sft", f"model.path={model()}", f"output_dir={tmp_path / 'out'}"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def fill(folder, files):
    for name, text in files.items():
        write(folder / name, text)
    return snapshot(folder)


@pytest.mark.parametrize(
    "files",
    [ANOTHER_TOOL, ANOTHER_TOOL | {"logs/.lock": ""}, {"run.json": "[]"}, *({name: "{}"} for name in ALONE)],
    ids=",".join,
)
def test_a_folder_with_anothers_files_is_refused_untouched(files, sft, out):
    before = fill(out, files)
    with pytest.raises(UserError, match=f"output_dir: {out} holds a .* that is not a run's"):
        tiny.train(*sft)
    assert snapshot(out) == before


def test_a_broken_link_and_a_copied_config_count_too(sft, out, tmp_path):
    run = tiny.train(*sft).rename(tmp_path / "first")
    out.mkdir()
    (out / "metrics.jsonl").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"holds a metrics\.jsonl"):
        tiny.train(*sft)
    shutil.copy(run / "config.yaml", out)
    with pytest.raises(UserError, match=r"holds a config\.yaml"):
        tiny.train(*sft)


def test_a_rollout_job_and_a_late_stage_are_refused_before_any_work(ppo, sft, out, tmp_path, capsys):
    before = fill(out, {f"second/{name}": text for name, text in ANOTHER_TOOL.items()})
    assert main([*ppo, "buffer=disk", "buffer.job=rollout", f"output_dir={out / 'second'}"]) == 2
    assert main([write(tmp_path / "two.yaml", "stages: {first: {seed: 1}, second: {seed: 2}}"), *sft]) == 2
    assert capsys.readouterr().err.count("second holds a run.json") == 2
    assert snapshot(out) == before


def test_files_of_other_names_stay_as_they_are(sft, out, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", secret := "a-long-secret-value-1234")
    names = ("notes.txt", "logs/slurm-7.log", "tensorboard/events.out", "earlier/attempt/run.json", "results.json")
    before = fill(out, dict.fromkeys(names, secret))
    tiny.train(*sft)
    tiny.train(*sft, "train.max_steps=4")
    assert before.items() <= snapshot(out).items()


@pytest.mark.parametrize("kept", [1, 2, 3, 4, 5])
def test_a_first_attempt_that_was_killed_at_any_point_leaves_a_usable_folder(kept, sft, out, tmp_path):
    whole = tiny.train(*sft).rename(tmp_path / "whole")
    facts = json.loads((whole / "run.json").read_text()) | {"status": "running"}
    in_order = {"logs/.lock": "", "logs/.reserve": "\0", ".run.json.77": "{", "run.json": json.dumps(facts)}
    in_order["config.yaml"] = (whole / "config.yaml").read_text()
    fill(out, dict(list(in_order.items())[:kept]))
    assert_same_run(tiny.train(*sft), whole, tolerance=0)


def test_what_a_user_put_in_a_run_folder_outlasts_pruning_and_resuming(sft, out, tmp_path, capsys):
    words = [*sft, "checkpoint.every=1", "checkpoint.keep=3"]
    tiny.train(*words)
    (out / "checkpoints/step-2").rename(tmp_path / "kept")
    (out / "checkpoints/step-2").symlink_to(tmp_path / "kept")
    linked = snapshot(tmp_path / "kept")
    names = ("step-1/notes.txt", "step-3/merged.safetensors", "step-3/export/config.json", ".step-notes/a", "step-x")
    own = {f"checkpoints/{name}": "mine" for name in names} | {"report.html": "<h1>mine</h1>"}
    fill(out, own)
    tiny.train(*words, "train.max_steps=5", "checkpoint.keep=1")
    shown = "".join(capsys.readouterr())
    assert f"Resuming from {out}/checkpoints/step-3" in shown and "report.html is not as alignlib wrote it" in shown
    assert {name: (out / name).read_text() for name in own} == own
    assert checkpoint_names(out) == [".step-notes", "step-1", "step-2", "step-3", "step-5", "step-x"]
    assert list(snapshot(out / "checkpoints/step-1")) == ["notes.txt"]
    assert snapshot(tmp_path / "kept") == linked


def test_what_a_user_put_in_a_folder_is_kept_even_if_no_step_was_taken_there(sft, out):
    with pytest.raises(UserError, match="plain text, with no reply"):
        tiny.train(*sft, f"data.path={tiny.write_rows(out.with_name('rows.jsonl'), [{'text': ''}])}")
    (out / "config.yaml").write_text("mine: 1")
    before = fill(out, {"model/weights.bin": "mine"})
    with pytest.raises(UserError, match="holds a model that is not a run's"):
        tiny.train(*sft)
    assert snapshot(out) == before
    shutil.rmtree(out / "model")
    tiny.train(*sft)
    assert (out / "earlier/attempt/config.yaml").read_text() == "mine: 1"


def test_eval_refuses_anothers_results_and_sets_its_own_aside(model, pairs_file, out, monkeypatch, capsys):
    train_in_this_process(monkeypatch)
    words = ["eval", str(model()), f"data.path={pairs_file}", "eval.metrics=[perplexity]", f"output_dir={out}"]
    for name in ("results.json", "results.txt"):
        before = fill(out, {name: '{"metrics": {}}'})
        assert main(words) == 2
        assert f"holds a {name}" in capsys.readouterr().err and snapshot(out) == before
        (out / name).unlink()
    assert main(words) == 0
    first = (out / "results.json").read_text()
    assert main([*words, "data.limit=3"]) == 0
    assert (out / "earlier/attempt/results.json").read_text() == first != (out / "results.json").read_text()


def test_compare_replaces_only_an_earlier_comparison(sft, out, tmp_path, capsys):
    words = ["compare", str(tiny.train(*sft, report=True)), "--output"]
    assert main([*words, str(tmp_path / "table")]) == main([*words, str(tmp_path / "table")]) == 0
    before = fill(tmp_path, {"a.csv": "name,price", "b.html": "<p>mine"})
    for stem in ("a", "b", "out/report"):
        assert main([*words, str(tmp_path / stem)]) == 2
        assert "is not a comparison" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_compare_leaves_out_another_tools_run(sft, out, tmp_path, capsys):
    tiny.train(*sft)
    fill(tmp_path / "theirs", ANOTHER_TOOL)
    assert main(["compare", str(tmp_path), "--output", str(tmp_path / "table")]) == 0
    assert "theirs/run.json is damaged or is not a run's" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["sweep.json", "comparison.csv", "comparison.html", "0.log", "multirun.yaml"])
def test_a_sweep_refuses_anothers_files_untouched(name, sft, out, capsys):
    before = fill(out, {name: '{"jobs": []}'})
    assert main(["-m", *sft, "seed=1,2"]) == 2
    assert name in capsys.readouterr().err and snapshot(out) == before


def test_a_sweep_that_was_killed_before_it_numbered_its_jobs_can_start_again(sft, out, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SweepFolder, "numbers", die)
        main(["-m", *sft, "seed=1,2"])
    assert list(snapshot(out)) == ["multirun.yaml"]
    assert SweepFolder(out).numbers([["seed=1"]]) == [0]


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"format_version": 1, "jobs": [3]}', '{"format_version": "1"'])
def test_a_damaged_list_of_jobs_is_named(text, out):
    SweepFolder(out).numbers([["seed=1"]])
    (out / "sweep.json").write_text(text)
    with pytest.raises(UserError, match=r"sweep\.json is damaged"):
        SweepFolder(out)


def test_experience_does_not_replace_anothers_file(ppo, tmp_path):
    before = fill(tmp_path / "rows", {"step-000001.parquet": "mine"})
    with pytest.raises(UserError, match="is not experience that alignlib wrote"):
        tiny.train(*ppo, "buffer=disk", f"buffer.folder={tmp_path / 'rows'}")
    assert snapshot(tmp_path / "rows") == before


def test_init_replaces_only_its_own_schema(out, capsys):
    before = fill(out, {"alignlib.schema.json": '{"title": "mine"}'})
    assert main(["init", str(out), "--schema"]) == 2
    assert "is not a schema that alignlib wrote" in capsys.readouterr().err and snapshot(out) == before
