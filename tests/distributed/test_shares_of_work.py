"""A rank decodes, tokenises and builds lists only for its share of the rows, and tokens are never pickled."""

import json
from argparse import Namespace

import many_ranks
import pytest
from support import tiny
from support.together import run_together

ROWS = 24
MIX = "reward=mix reward.parts.all.name=test-whole-batch reward.parts.length.weight=1"
JOBS = {
    "rule": "reward=regex reward.pattern='^[a-m]'",
    "model": "reward=model reward_model.path={scorer}",
    "longer": "reward=model reward_model.path={scorer} sampling.max_new_tokens=20",
    "plugin": f"{MIX} log.samples={ROWS}",
}
CUT = "reward=model reward_model.path={short} data.path={uneven}"  # only the second prompt's rows are too long


@pytest.fixture(scope="module")
def arguments(small, model, tmp_path_factory):
    prompts = [{"prompt": "a"}, {"prompt": "a much longer prompt"}]
    names = {
        "scorer": model("llama", labels=1, max_position_embeddings=256),
        "short": model("llama", labels=1, max_position_embeddings=16),
        "uneven": tiny.write_rows(tmp_path_factory.mktemp("data") / "uneven.jsonl", prompts),
    }
    common = [*small, f"model.path={model()}", f"plugins=[{tiny.SUPPORT / 'share_plugins.py'}]", "train.max_steps=1"]
    common += ["sampling.max_new_tokens=2", "log.samples=4", "data.shuffle=false"]
    grpo = ["algorithm=counted-grpo", "algorithm.group_size=4", "train.batch_size=6"]
    own = {name: [*grpo, *words.format(**names).split()] for name, words in JOBS.items()}
    own["cut"] = ["algorithm=rloo", "train.batch_size=2", *CUT.format(**names).split()]
    return {name: [*common, *words] for name, words in own.items()}


@pytest.fixture(scope="module")
def on_two_ranks(arguments, tmp_path_factory):
    jobs = {name: [*words, "parallel=zero0"] for name, words in arguments.items()}
    return run_together(2, jobs, tmp_path_factory.mktemp("shares"))


@pytest.mark.parametrize(("name", "tokenised"), [("rule", 0), ("model", ROWS / 2), ("plugin", 0)])
def test_each_of_two_ranks_decodes_and_tokenises_half_of_the_rows(name, tokenised, on_two_ranks):
    (step,) = tiny.steps(on_two_ranks(name))
    assert (step["rows_decoded"], step["rows_tokenised"]) == (ROWS / 2, tokenised)


def test_longer_responses_add_to_the_pickles_only_the_logged_texts(on_two_ranks):
    short, long = (tiny.steps(on_two_ranks(name))[0] for name in ("model", "longer"))
    assert long["tokens"] - short["tokens"] > 200
    assert long["bytes_pickled"] - short["bytes_pickled"] < 60  # a rank's two logged texts, a byte for each token


def test_a_plugins_reward_gets_lists_of_the_whole_batch(on_two_ranks):
    (step,), samples = tiny.steps(on_two_ranks("plugin")), tiny.read_lines(on_two_ranks("plugin") / "samples.jsonl")
    texts = sorted(sample["response"] for sample in samples)
    assert len(texts) == ROWS
    assert step["reward/all"] == pytest.approx(sum(map(texts.index, texts)) / ROWS)
    assert step["repeat_rate"] == pytest.approx(1 - len(set(texts)) / ROWS)


def test_the_main_rank_warns_of_a_text_that_another_rank_cut(on_two_ranks):
    warnings = json.loads((on_two_ranks("cut") / "run.json").read_text())["warnings"]
    assert any("longer than the 16 tokens" in warning for warning in warnings)


@pytest.mark.parametrize("reward", many_ranks.REWARDS)
def test_in_the_benchmark_a_rank_among_64_builds_lists_only_for_its_share(reward, tmp_path):
    options = Namespace(algorithm="grpo", ranks=[64], tokens=24, prompt_tokens=4)
    many_ranks.write_inputs(tmp_path, options)
    run = many_ranks.load(tmp_path, reward, options)
    with many_ranks.among_ranks(run, 64):
        many_ranks.take_step(run, 1)
    (rollout,) = run.buffer.batches()
    assert (len(rollout), rollout.target_count) == (64 * 16, 64 * 16 * 20)
    assert sum("response" in vars(row) for row in rollout.rows) == 16
