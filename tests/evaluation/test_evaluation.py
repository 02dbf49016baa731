"""Registered metrics, decoding, and the eval and generate commands."""

import json
import math

import pytest
import torch
from support import tiny
from support.experiments import assert_same_run
from support.oracles import distributions, kl, log_prob

from alignlib import UserError
from alignlib.core import text
from alignlib.core.batch import Batch, Row
from alignlib.models.settings import DecodingSettings
from alignlib.training import scoring

ALL = (
    "perplexity,rouge-l,exact-match,distinct-n,length,reward,teacher-kl,reference-kl,preference-accuracy,exposure-bias"
)
QUICK = ["eval.seeds=[10,20]", "eval.sampling.max_new_tokens=10", "eval.exposure_length=4"]


@pytest.fixture(scope="module")
def measured(offline, model, pairs_file):
    roles = [f"model.path={model()}", f"teacher.path={model('llama', seed=1)}", *tiny.reward("vowels")]
    return [*offline, "algorithm=sft", *roles, f"data.eval_path={pairs_file}", f"eval.metrics=[{ALL}]", *QUICK]


@pytest.fixture(scope="module")
def finished(measured, tmp_path_factory):
    return tiny.train(
        *measured,
        "eval.every=1",
        "checkpoint.every=1",
        "checkpoint.keep=3",
        f"output_dir={tmp_path_factory.mktemp('run')}",
    )


def test_the_metrics_equal_naive_ones(measured, model):
    run = tiny.session(*measured)
    results, student, teacher = (
        scoring.measure(run, scoring.chosen_metrics(run)),
        tiny.plain_generator(model()),
        tiny.plain_generator(model("llama", seed=1)),
    )
    sides = [
        [log_prob(student, pair["prompt"], pair[side]).item() / (len(pair[side]) + 1) for pair in tiny.PAIRS]
        for side in ("chosen", "rejected")
    ]
    lengths = [len(pair["chosen"]) + 1 for pair in tiny.PAIRS]
    by_seed = [[each["response"] for each in run.sheet.samples if each["seed"] == seed] for seed in (10, 20)]
    evaluation = scoring._evaluation(run)

    def kls(rollout, first, second):
        return [kl(distributions(first, row), distributions(second, row)).detach() for row in rollout.rows]

    def accumulated(role):
        draws = [kls(evaluation.sample(seed, role, pure=True, most=4), teacher, student) for seed in range(3)]
        alive = [[row[t].item() for row in rows if len(row) > t] for rows in zip(*draws, strict=True) for t in range(4)]
        return sum(sum(each) / len(each) for each in alive if each) / len(tiny.PAIRS)

    expected = {
        "perplexity": math.exp(-sum(mean * size for mean, size in zip(sides[0], lengths, strict=True)) / sum(lengths)),
        "preference_accuracy": sum(good > bad for good, bad in zip(*sides, strict=True)) / 7,
        "distinct_1": sum(text.distinct(each, 1) for each in by_seed) / 2,
        "teacher_kl": torch.cat(kls(evaluation.sample(10, pure=True), student, teacher)).mean().item(),
        "reference_kl": 0,
        "exposure_bias": 100 * (accumulated("policy") / accumulated("teacher") - 1),
    }
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert by_seed[0] != by_seed[1]
    assert min(results["mean_reward"], results["mean_reward_std"], results["response_length"]) > 0


def test_rouge_takes_the_best_reference_and_says_what_it_cannot_read(offline, model, tmp_path, caplog):
    greedy = [f"model.path={model()}", "algorithm=sft", "eval.sampling.greedy=true", "eval.sampling.max_new_tokens=5"]
    run = tiny.session(*offline, *greedy)
    (row,) = run.policy.sample(Batch([Row([1, 3])]), run.config.eval.sampling).rows
    rows = [{"prompt": "a", "answer": ["other", run.template.response_text(row)]}, {"prompt": "b", "answer": "你好"}]
    run = tiny.session(
        *offline,
        *greedy,
        f"data.eval_path={tiny.write_rows(tmp_path / 'a.jsonl', rows)}",
        "eval.metrics=[rouge-l,exact-match]",
    )
    assert scoring.measure(run, scoring.chosen_metrics(run)) == {
        "rouge_l": 50,
        "exact_match": 50,
        "rouge_l_unreadable": 1,
    }
    assert "cannot score 1 of the 2 references" in caplog.text


def test_evaluating_never_changes_training(finished, offline, model, tmp_path):
    plain = tiny.train(*offline, "algorithm=sft", f"model.path={model()}", f"output_dir={tmp_path}")
    torch.testing.assert_close(tiny.weights(finished), tiny.weights(plain), atol=0, rtol=0)


def test_evaluating_never_changes_distillms_schedule(experiment, tmp_path):
    plain, watched = (
        tiny.train(*experiment("distillm"), *more, f"output_dir={tmp_path / name}")
        for name, more in (("a", []), ("b", ["eval.every=1", "eval.metrics=[rouge-l,teacher-kl]", *QUICK]))
    )
    for folder in (plain, watched):
        tiny.write_rows(folder / "metrics.jsonl", tiny.steps(folder))
        (folder / "eval_samples.jsonl").unlink(missing_ok=True)
    assert_same_run(watched, plain, tolerance=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval.metrics=[rouge]", "Did you mean rouge-l"),
        ("eval.metrics=[length]", "no held-out rows"),
        ("eval.metrics=[rouge-l] data.eval_path={prompts} algorithm=seqkd teacher.path={model}", "needs replies"),
        ("eval.metrics=[length] data.eval_fraction=0.3 algorithm=reward-model", "a model that writes text"),
        ("eval.metrics=[teacher-kl]", "teacher.path needs a value"),
        ("eval.sampling.beams=2 eval.sampling.top_k=5", "draw nothing"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(arguments, message, offline, model, prompts_file, tmp_path):
    words = arguments.format(prompts=prompts_file, model=model()).split()
    with pytest.raises(UserError, match=message):
        tiny.train(*offline, "algorithm=sft", f"model.path={model()}", *words, f"output_dir={tmp_path}")


@pytest.mark.parametrize("architecture", ["llama", "bloom", "t5"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"greedy": True, "no_repeat_ngram": 0}, {}),
        (
            {"greedy": True, "no_repeat_ngram": 2, "repetition_penalty": 1.5},
            {"no_repeat_ngram_size": 2, "repetition_penalty": 1.5},
        ),
        ({"beams": 3, "no_repeat_ngram": 3}, {"num_beams": 3, "no_repeat_ngram_size": 3}),
    ],
)
def test_searches_equal_transformers(architecture, ours, theirs, offline, model):
    run, plain = (
        tiny.session(*offline, "algorithm=sft", f"model.path={model(architecture)}"),
        tiny.plain_generator(model(architecture)),
    )
    batch = run.data.batch(1, 5)
    before = run.policy.log_probs(batch)
    for row in run.policy.sample(batch, DecodingSettings(max_new_tokens=9, **ours)).rows:
        ids = torch.tensor([row.prompt])
        written = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, do_sample=False, **theirs)[
            0
        ]
        assert row.response == written[1 if architecture == "t5" else len(row.prompt) :].tolist()
    assert torch.equal(run.policy.log_probs(batch), before)


def test_a_total_length_bounds_each_row_by_itself(offline, model):
    run = tiny.session(*offline, "algorithm=sft", f"model.path={model()}")
    rows = run.policy.sample(run.data.batch(1, 5), DecodingSettings(max_length=26)).rows
    assert {len(row) for row in rows if not row.stopped} == {26}


def results_of(*arguments, folder):
    result = tiny.command("eval", *arguments, f"output_dir={folder}")
    assert result.returncode == 0, result.stderr
    assert (folder / "results.txt").read_text() in result.stdout
    return json.loads((folder / "results.json").read_text())["metrics"]


@pytest.mark.parametrize(
    ("target", "step", "layout"), [("", 3, "parallel=zero3 parallel.devices=2"), ("checkpoints/step-2", 2, "")]
)
def test_eval_of_a_run_or_a_checkpoint_gives_what_training_logged(target, step, layout, finished, tmp_path):
    (logged,) = (
        line for line in tiny.read_lines(finished / "metrics.jsonl") if line["step"] == step and "loss" not in line
    )
    results = results_of(finished / target, *layout.split(), folder=tmp_path)
    assert results.pop("exposure_bias_curve") == pytest.approx(logged["eval/exposure_bias_curve"], abs=1e-2)
    assert results == pytest.approx({name: logged[f"eval/{name}"] for name in results}, rel=1e-4, abs=1e-4)
    assert results["reference_kl"] > 0


def test_eval_of_a_run_refuses_rows_that_it_trained_on_and_takes_a_new_teacher(offline, model, tmp_path):
    padded = [f"model.path={model(vocab_size=64)}", "data.eval_fraction=0.3", f"output_dir={tmp_path / 'run'}"]
    run = tiny.train(*offline, "algorithm=sft", *padded)
    result = tiny.command("eval", run, "seed=1", cwd=tmp_path)
    assert (result.returncode, "not the rows that the run held out" in result.stderr) == (2, True)
    assert results_of(run, f"teacher.path={model()}", *QUICK, folder=tmp_path / "out")["teacher_kl"] > 0


def test_a_resume_may_add_a_metric_with_its_role(offline, model, pairs_file, tmp_path):
    own = [
        *offline,
        "algorithm=kd",
        f"model.path={model(vocab_size=64)}",
        f"teacher.path={model()}",
        f"output_dir={tmp_path}",
    ]
    tiny.train(*own)
    more = ["eval.metrics=[reference-kl]", "reference.precision=fp32", f"data.eval_path={pairs_file}", *QUICK]
    tiny.train(*own, *more, "train.max_steps=6", "eval.every=epoch")
    lines = [line for line in tiny.read_lines(tmp_path / "metrics.jsonl") if "eval/reference_kl" in line]
    assert [line["step"] for line in lines] == [4, 6]


def test_eval_of_a_model_takes_every_metric_that_its_rows_allow(model, pairs_file, tmp_path):
    results = results_of(model(), f"data.path={pairs_file}", "sampling.max_new_tokens=4", folder=tmp_path)
    assert {"perplexity", "rouge_l", "rouge_l_std", "preference_accuracy"} <= results.keys()
    assert results["response_length"] <= 4
    assert len(tiny.read_lines(tmp_path / "eval_samples.jsonl")) == 5 * 7


def test_generate_answers_a_file_and_a_typed_prompt_alike(finished, prompts_file, tmp_path):
    greedy = ["sampling.greedy=true", "sampling.max_new_tokens=6"]
    result = tiny.command(
        "generate", finished, f"data.path={prompts_file}", *greedy, "--output", "out.jsonl", cwd=tmp_path
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    lines = tiny.read_lines(tmp_path / "out.jsonl")
    assert [line["row"] for line in lines] == tiny.read_lines(prompts_file)
    result = tiny.command("generate", finished / "model", "--prompt", tiny.PROMPTS[2], *greedy, cwd=tmp_path)
    assert (result.stdout, result.stderr) == (lines[2]["response"] + "\n", "")
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]
