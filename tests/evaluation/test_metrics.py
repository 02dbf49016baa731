"""The built-in metrics against naive computations, and a user's own metric."""

import math

import pytest
import torch
from support import tiny
from support.oracles import distributions, kl, log_prob
from support.temporary_plugins import temporary_plugin

from alignlib import UserError
from alignlib.core import text
from alignlib.core.batch import Batch, Row
from alignlib.training import held_out


def test_the_metrics_equal_naive_ones(measured, model):
    run = tiny.session(*measured)
    results, student, teacher = (
        held_out.measure(run, run.plan.metrics).results,
        tiny.plain_generator(model()),
        tiny.plain_generator(model("llama", seed=1)),
    )
    sides = [
        [log_prob(student, pair["prompt"], pair[side]).item() / (len(pair[side]) + 1) for pair in tiny.PAIRS]
        for side in ("chosen", "rejected")
    ]
    lengths = [len(pair["chosen"]) + 1 for pair in tiny.PAIRS]
    by_seed = [
        [each["response"] for each in run.metrics.samples if each["seed"] == seed and "sampling" not in each]
        for seed in (10, 20)
    ]
    evaluation = held_out.evaluation_of(run)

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
    assert held_out.measure(run, run.plan.metrics).results == {
        "rouge_l": 50,
        "exact_match": 50,
        "rouge_l_unreadable": 1,
    }
    assert "cannot score 1 of the 2 references" in caplog.text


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


def test_a_plugins_metric_is_logged_at_each_evaluation(offline, model, pairs_file, quick, tmp_path):
    arguments = [*offline, "algorithm=sft", f"model.path={model()}", f"data.eval_path={pairs_file}", *quick]
    with temporary_plugin("metric_plugin.py", "metric", tmp_path) as plugin:
        folder = tiny.train(*arguments, plugin, "eval.metrics=[test-characters]", f"output_dir={tmp_path / 'run'}")
    samples = tiny.read_lines(folder / "eval_samples.jsonl")
    expected = {step: sum(len(each["response"]) for each in samples if each["step"] == step) / 14 for step in (0, 3)}
    lines = [line for line in tiny.read_lines(folder / "metrics.jsonl") if "eval/characters" in line]
    assert {line["step"]: line["eval/characters"] for line in lines} == pytest.approx(expected)
    assert len(samples) == 2 * 14  # two evaluations, of seven prompts under two seeds
    assert min(expected.values()) > 0
