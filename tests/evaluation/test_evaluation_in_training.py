"""Evaluating during a run: it changes nothing that is learned, and a resume may add to it."""

import torch
from support import tiny
from support.experiments import assert_same_run


def test_evaluating_never_changes_training(finished, offline, model, tmp_path):
    plain = tiny.train(*offline, "algorithm=sft", f"model.path={model()}", f"output_dir={tmp_path}")
    torch.testing.assert_close(tiny.weights(finished), tiny.weights(plain), atol=0, rtol=0)


def test_evaluating_never_changes_distillms_schedule(experiment, quick, tmp_path):
    plain, watched = (
        tiny.train(*experiment("distillm"), *more, f"output_dir={tmp_path / name}")
        for name, more in (("a", []), ("b", ["eval.every=1", "eval.metrics=[rouge-l,teacher-kl]", *quick]))
    )
    for folder in (plain, watched):
        tiny.write_rows(folder / "metrics.jsonl", tiny.steps(folder))
        (folder / "eval_samples.jsonl").unlink(missing_ok=True)
    assert_same_run(watched, plain, tolerance=0)


def test_a_resume_may_add_a_metric_with_its_role(offline, model, pairs_file, quick, tmp_path):
    own = [
        *offline,
        "algorithm=kd",
        f"model.path={model(vocab_size=64)}",
        f"teacher.path={model()}",
        f"output_dir={tmp_path}",
    ]
    tiny.train(*own)
    more = ["eval.metrics=[reference-kl]", "reference.precision=fp32", f"data.eval_path={pairs_file}", *quick]
    tiny.train(*own, *more, "train.max_steps=6", "eval.every=epoch")
    lines = [line for line in tiny.read_lines(tmp_path / "metrics.jsonl") if "eval/reference_kl" in line]
    assert [line["step"] for line in lines] == [4, 6]
