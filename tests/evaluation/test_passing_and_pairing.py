"""pass@k, the majority's answer, how each metric samples, and the comparison of two models."""

import itertools
import json
import random
import statistics

import pytest
from support import tiny
from support.isolation import train_in_this_process

from alignlib.cli.main import main
from alignlib.config.build import build_config
from alignlib.config.compose.request import Request
from alignlib.evaluation.paired import differences
from alignlib.evaluation.passing import majority_passes, pass_at_k


@pytest.fixture
def evaluate(monkeypatch, capfd, tmp_path):
    train_in_this_process(monkeypatch)

    def run(*arguments):
        status, shown = main(["eval", *map(str, arguments), f"output_dir={tmp_path / 'out'}"]), capfd.readouterr()
        assert status == 0, shown.err
        return tmp_path / "out", shown.out

    return run


@pytest.mark.parametrize(("samples", "passed", "k"), [(5, 0, 2), (5, 2, 1), (6, 2, 3), (4, 3, 2)])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(samples, passed, k):
    subsets = itertools.combinations([index < passed for index in range(samples)], k)
    assert pass_at_k(samples, passed, k) == pytest.approx(statistics.fmean(map(any, subsets)))


def test_the_majority_ignores_empty_answers_and_shares_a_tie():
    assert majority_passes([4, 5, 4, None, None, None], [True, False, True, False, False, False]) == 1
    assert majority_passes([4, 5, 5], [True, False, False]) == 0
    assert majority_passes([4, 5], [True, False]) == 0.5
    assert majority_passes([None], [False]) == 0


def test_pass_at_k_and_majority_follow_from_the_samples(model, prompts_file, evaluate):
    words = ["eval.metrics=[pass-at-k,majority]", "eval.k=[1,3]", "eval.samples=6", "sampling.max_new_tokens=1"]
    folder, _ = evaluate(model(), f"data.path={prompts_file}", "reward=regex", "reward.pattern='[a-m]'", *words)
    results, lines = json.loads((folder / "results.json").read_text()), tiny.read_lines(folder / "eval_samples.jsonl")
    answers = [[line["response"] for line in lines if line["prompt"] == prompt] for prompt in tiny.PROMPTS]
    assert set(map(len, answers)) == {6}
    passes = [[len(each) == 1 and "a" <= each <= "m" for each in own] for own in answers]
    for k in (1, 3):
        values = [statistics.fmean(map(any, itertools.combinations(own, k))) for own in passes]
        assert results["metrics"][f"pass_at_{k}"] == pytest.approx(statistics.fmean(values))
        assert results["metrics"][f"pass_at_{k}_sem"] == pytest.approx(statistics.stdev(values) / 7**0.5)
    modes = [statistics.multimode(each for each in own if each.strip()) for own in answers]
    expected = [statistics.fmean("a" <= each <= "m" for each in own) for own in modes]
    assert results["metrics"]["majority"] == pytest.approx(statistics.fmean(expected))


def test_a_run_ends_with_its_pass_rates(ppo, prompts_file, capsys):
    short = ["train.max_steps=1", "eval.sampling.max_new_tokens=2", f"data.eval_path={prompts_file}"]
    tiny.train(*ppo, *short, "eval.metrics=[pass-at-k]", "eval.k=2")
    assert "\npass_at_2 " in capsys.readouterr().out.partition("before")[2]


def test_only_rouge_l_has_minillm_s_ban_and_each_result_says_so(model, pairs_file, evaluate):
    words = ["eval.metrics=[rouge-l,exact-match,reward]", "eval.seeds=[1]", *tiny.reward("vowels")]
    folder, shown = evaluate(model(max_position_embeddings=600), f"data.path={pairs_file}", *words)
    sampling = json.loads((folder / "results.json").read_text())["sampling"]
    limits = {name: (own["no_repeat_ngram"], own["max_length"]) for name, own in sampling.items()}
    assert (limits["rouge_l"], limits["exact_match"], limits["mean_reward"]) == ((6, 512), (0, 600), (0, 600))
    assert "no 6-gram twice" in shown
    assert "no n-gram ban" in shown


@pytest.mark.parametrize(
    ("words", "limits"),
    [
        ("", (2048, 0)),
        ("eval.sampling.max_new_tokens=512 eval.sampling.no_repeat_ngram=6", (512, 6)),
        ("eval.sampling.max_new_tokens=9 eval.judged.no_repeat_ngram=3", (9, 3)),
    ],
)
def test_a_limit_that_is_set_holds_for_judged_answers_and_survives_saving(words, limits, ppo):
    tree = Request.parse([*ppo, *words.split()]).compose()
    for config in (build_config(tree), build_config(build_config(tree).tree)):
        free = config.eval.free_sampling()
        assert (free.max_new_tokens, free.no_repeat_ngram) == limits


def test_the_interval_covers_the_true_difference_as_often_as_it_says(monkeypatch):
    monkeypatch.setattr("alignlib.evaluation.paired.RESAMPLES", 300)
    draws, covered = random.Random(0), 0
    for _ in range(200):
        hard = {str(prompt): draws.gauss(0, 10) for prompt in range(60)}  # which pairing takes out
        second = {prompt: value + draws.gauss(1, 1) for prompt, value in hard.items()}
        found = differences({"rouge_l": hard}, {"rouge_l": second})["rouge_l"]
        covered += found.low < 1 < found.high
        assert found.verdict == "B is better"
    assert 180 <= covered <= 197


def test_two_models_are_compared_on_the_same_prompts_and_seeds(offline, model, evaluate, tmp_path):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"say {x}", "response": " aaa"} for x in "bcdefghijklm"]
    )
    fast = [f"data.path={rows}", "optimizer.lr=3e-2", "train.max_steps=10", f"output_dir={tmp_path / 'run'}"]
    run = tiny.train(*offline, "algorithm=sft", f"model.path={model()}", *fast)
    words = [
        f"data.path={rows}",
        "eval.metrics=[reward,perplexity]",
        *tiny.reward("vowels"),
        "sampling.max_new_tokens=5",
    ]
    folder, shown = evaluate(model(), run, *words)
    found = json.loads((folder / "b/comparison.json").read_text())["differences"]
    first, second = (json.loads((folder / side / "results.json").read_text())["metrics"] for side in "ab")
    reward = found["mean_reward"]
    assert (reward["first"], reward["second"]) == pytest.approx((first["mean_reward"], second["mean_reward"]))
    assert 0 < reward["low"] < second["mean_reward"] - first["mean_reward"] < reward["high"]
    assert shown.count("B is better") == 2

    _, shown = evaluate(model(), model(), *words)
    assert shown.count("+0.000 to +0.000") == shown.count("within noise") == 2
