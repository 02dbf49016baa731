"""Layout does not change learning. An algorithm joins with a line in EXPERIMENTS, a layout with one in LAYOUTS."""

import functools
import itertools

import pytest
import tiny
from safetensors.torch import load_file
from together import run_together
from torch.testing import assert_close

# Steps of five rows and of two, so the rows split unevenly, and a mini-batch of one row leaves a rank idle.
PPO = "algorithm=ppo buffer.epochs=2 buffer.mini_batch_size=4 optimizer.schedule=cosine optimizer.weight_decay=0.1"
STATEFUL = "algorithm.kl.controller=adaptive algorithm.kl.horizon=10 algorithm.score.scaling=std"
CRITIC = "critic_optimizer.lr=1e-3 critic_optimizer.eps=1e-6 reward=model reward_model.path={scorer}"

EXPERIMENTS = {
    "ppo-value-head": f"{PPO} model.path={{gpt2}} {{vowels}} {STATEFUL}",
    "ppo-critic": f"{PPO} model.path={{llama}} {CRITIC} algorithm.kl.estimator=full sampling.temperature=0.8",
    "ppo-guarded": f"{PPO} model=opt-1.3b model.path={{opt}} {{vowels}} critic.path={{opt}} algorithm.target_kl=2e-3",
    "ppo-padded": f"{PPO} model.path={{bloom}} reward.path={{sentiment}} optimizer.clip_norm=0",
    "ppo-unscored": f"{PPO} model.path={{gpt2}} {{only_the_soup}}",
}
LAYOUTS = {  # the ranks, and the arguments
    "single-small-micro-batches": (1, "parallel=single train.micro_batch_tokens=20"),
    "zero3-one-rank": (1, "parallel=zero3"),
    "zero0": (2, "parallel=zero0 train.micro_batch_tokens=20"),
    "zero1": (2, "parallel=zero1 train.micro_batch_tokens=20"),
    "zero2": (2, "parallel=zero2 train.micro_batch_tokens=20"),
    "zero3": (2, "parallel=zero3"),
    "zero3-small-micro-batches": (2, "parallel=zero3 train.micro_batch_tokens=20"),
}
CASES = list(itertools.product(EXPERIMENTS, LAYOUTS))
UNCOMPARED = {"seconds"}


@pytest.fixture(scope="module")
def arguments(small, model, prompts_file):
    names = {name: model(name) for name in ("gpt2", "llama", "opt", "bloom")}
    names |= {
        "scorer": model("llama", labels=1, seed=1, initializer_range=0.05),
        "sentiment": model("bert", labels=2, id2label={0: "no", 1: "positive"}),
    }
    names |= {name: " ".join(tiny.reward(name)) for name in ("vowels", "only_the_soup")}
    return lambda experiment: [
        *small,
        f"data.eval_path={prompts_file}",
        *EXPERIMENTS[experiment].format(**names).split(),
    ]


@pytest.fixture(scope="module")
def oracle(arguments, tmp_path_factory):
    @functools.cache
    def train(experiment):
        return tiny.train(*arguments(experiment), "parallel=single", f"output_dir={tmp_path_factory.mktemp('oracle')}")

    return train


@pytest.fixture(scope="module")
def launch(arguments, tmp_path_factory):
    @functools.cache
    def run(ranks):
        cases = [(experiment, layout) for experiment, layout in CASES if LAYOUTS[layout][0] == ranks]
        jobs = {f"{name}-{layout}": arguments(name) + LAYOUTS[layout][1].split() for name, layout in cases}
        return run_together(ranks, jobs, tmp_path_factory.mktemp("layouts"))

    return run


@pytest.mark.parametrize(("experiment", "layout"), CASES)
def test_layout_does_not_change_learning(experiment, layout, oracle, launch):
    expected, actual = oracle(experiment), launch(LAYOUTS[layout][0])(f"{experiment}-{layout}")
    for name in ("samples.jsonl", "eval_samples.jsonl", "metrics.jsonl"):
        for mine, theirs in zip(tiny.read_lines(actual / name), tiny.read_lines(expected / name), strict=True):
            mine, theirs = ({key: line[key] for key in line.keys() - UNCOMPARED} for line in (mine, theirs))
            assert mine == pytest.approx(theirs, abs=1e-4)
    assert_close(tiny.weights(actual), tiny.weights(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_comparison_could_fail(experiment, oracle, arguments):
    start = next(word for word in arguments(experiment) if word.startswith("model.path=")).partition("=")[2]
    before, after = load_file(f"{start}/model.safetensors"), load_file(oracle(experiment) / "model/model.safetensors")
    assert before.keys() == after.keys()
    assert max((after[name] - before[name]).abs().max() for name in before) > 1e-3
    assert len({len(sample["response"]) for sample in tiny.read_lines(oracle(experiment) / "samples.jsonl")}) > 1


def test_the_guarded_experiment_skips_an_update_and_then_goes_on(oracle):
    assert tiny.steps(oracle("ppo-guarded"))[0]["skipped_updates"] == 1
