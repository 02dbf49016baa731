"""Runs on one real server that the test starts, as a user would. Each run finds it as the last one has left it."""

import itertools
import json
import random
import time
from unittest import mock

import pytest
import requests
import torch
from support import tiny
from support.experiments import assert_same_run
from support.together import crashed_copy, run_together
from support.vllm_servers import HANG_UP, LONG_PROMPTS, SHAPE, proxy, users_server

from alignlib.cli.main import main
from alignlib.core.batch import Row
from alignlib.core.errors import RunError
from alignlib.generation.vllm import api, nccl, rows
from alignlib.training import serving

pytestmark = pytest.mark.vllm

WATCHED = ["algorithm=watched-grpo", f"plugins={tiny.SUPPORT / 'vllm_plugins.py'}", "algorithm.group_size=3"]
LORA = ["model.lora.rank=4", "model.lora.lr=3e-2"]


@pytest.fixture(scope="module")
def llama(model):
    return model("llama", **SHAPE, vocab_size=36)  # four ids that are no tokens


@pytest.fixture(scope="module")
def url(llama, tmp_path_factory):
    with users_server(llama, tmp_path_factory.mktemp("server") / "log") as address:
        yield address


@pytest.fixture(scope="module")
def served(url, llama, tmp_path_factory):
    """The arguments of a short run with a high learning rate, less its algorithm and reward."""
    prompts = tiny.write_rows(tmp_path_factory.mktemp("long") / "prompts.jsonl", LONG_PROMPTS)
    steps = ["train.batch_size=4", "train.max_steps=4", "sampling.max_new_tokens=8", "optimizer.lr=1e-2"]
    return ["generator=vllm", f"generator.url={url}", f"model.path={llama}", f"data.path={prompts}", *steps]


@pytest.fixture(scope="module")
def grpo(served):
    return [*served, *WATCHED, *tiny.reward("vowels")]


@pytest.fixture
def train(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    return lambda *arguments: tiny.train(f"output_dir={next(folders)}", *arguments)


def assert_followed(folder):
    """After each of three updates, every token's log-prob on the server is the trainer's."""
    lines = tiny.steps(folder)
    assert len(lines) == 4
    assert all(line["largest_gap"] < 1e-3 and line["grad_norm"] > 0 for line in lines)
    assert all(line["mismatch/probe"] < 1e-3 and line["mismatch/masked"] == 0 for line in lines[1:])
    assert not (folder / ".vllm-weights").exists()


def gap_to_transformers(url, name, folder):
    prompt = [tiny.BOS, *range(3, 29)] * 3
    body = {"model": name, "prompt": prompt, "max_tokens": 8, "logprobs": 0, "return_token_ids": True, "seed": 0}
    choice = requests.post(f"{url}/v1/completions", json=body, timeout=60).json()["choices"][0]
    row = Row(prompt, choice["token_ids"])
    expected = tiny.at_targets(tiny.plain_log_probs(tiny.plain_model(folder), row), row)
    return (expected - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().max()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ([], "policy"),
        (LORA, api.ADAPTER),
        ([*LORA, "model.lora.modules_to_save=[lm_head]"], "policy"),
        (["model.frozen_layers=1", "sampling.temperature=0.7", "sampling.top_k=9", "sampling.top_p=0.9"], "policy"),
    ],
    ids=["whole", "adapter", "merged", "top-p"],
)
def test_the_server_follows_each_update(arguments, name, grpo, train, url, llama, prompts_file):
    folder = train(*grpo, *arguments, f"data.eval_path={prompts_file}")  # whose last evaluation syncs too
    assert_followed(folder)
    assert gap_to_transformers(url, name, folder / "model") < 1e-3
    assert gap_to_transformers(url, name, llama) > 0.1


def test_the_server_follows_two_ranks(grpo, train, tmp_path):
    lagged = [*grpo, "generator.lag=1", "reward.thread_safe=true", "optimizer.lr=1e-3", "optimizer.eps=1e-6"]
    jobs = {
        "zero3": [*grpo, "parallel=zero3"],
        "tp2": [*grpo, "parallel=tp2"],
        "zero3-lora": [*grpo, *LORA, "parallel=zero3"],
        "lagged": [*lagged, "parallel=zero2"],
    }
    finished = run_together(2, jobs, tmp_path)
    for name in ("zero3", "tp2", "zero3-lora"):
        assert_followed(finished(name))
    assert_same_run(finished("lagged"), train(*lagged))


def test_stale_prefixes_stop_the_run(grpo, train, monkeypatch):
    monkeypatch.setattr(rows, "cache_salt", lambda shipment: shipment.run)
    assert_followed(train(*grpo))  # either of the two guards is enough
    monkeypatch.setattr(api.Server, "forget_prefixes", lambda _: None)
    with pytest.raises(RunError, match=r"reuses prefixes that older weights computed\. The run is saved at step 1"):
        train(*grpo)


def test_a_missed_sync_stops_the_run(grpo, train, url):
    train(*grpo, *LORA, "train.max_steps=1")  # which leaves the server on its own weights
    with (
        proxy(url, lambda path, _: 200 if path == "/collective_rpc" else None) as deaf,
        pytest.raises(RunError, match="has not taken the new weights"),
    ):
        train(*grpo, f"generator.url={deaf.url}")


def test_another_model_is_refused_unless_it_may_be_replaced(grpo, train, model):
    other = f"model.path={model('llama', **SHAPE, vocab_size=36, seed=1)}"
    with pytest.raises(RunError, match=r"not the same model.*generator\.replace_model=true"):
        train(*grpo, other)
    assert_followed(train(*grpo, other, "generator.replace_model=true"))
    for width, finding in ((64, "does not sample as"), (8, "could not load")):
        reshaped = model("llama", **SHAPE, vocab_size=36, intermediate_size=width)
        with pytest.raises(RunError, match=f"{finding}.*same shape"):
            train(*grpo, f"model.path={reshaped}", "generator.replace_model=true")
    assert_followed(train(*grpo))  # the server has survived that


def test_another_tokenizer_or_a_short_context_is_refused(grpo, train, tmp_path, model):
    tokenizer = tiny.make_tokenizer([*tiny.TOKENS[:3], *reversed(tiny.TOKENS[3:])])
    other = tiny.save_model(tmp_path / "other", "llama", tokenizer=tokenizer, **SHAPE, vocab_size=36)
    with pytest.raises(RunError, match="another tokenizer"):
        train(*grpo, f"model.path={other}")
    longer = model("llama", **SHAPE | {"max_position_embeddings": 512}, vocab_size=36)
    with pytest.raises(RunError, match=r"takes rows of 256 tokens.*--max-model-len"):
        train(*grpo, f"model.path={longer}", "sampling.max_new_tokens=300")


@pytest.mark.parametrize(
    "arguments",
    [
        "algorithm=ppo reward=length sampling.stop=[ab,e] sampling.stop_tokens=[c]",
        "algorithm=rloo reward=length algorithm.correction.kind=mask algorithm.correction.level=sequence",
        "algorithm=grpo loss=dapo reward=regex reward.pattern=a algorithm.group_size=2",
        "algorithm=minillm-kd algorithm.teacher_mix=0 teacher.path={llama} buffer.epochs=1",
        "algorithm=gkd algorithm.lam=1 teacher.path={llama} data.path={pairs}",
    ],
)
def test_every_kind_of_trainer_runs_unchanged(arguments, served, train, llama, pairs_file):
    folder = train(*served, *arguments.format(llama=llama, pairs=pairs_file).split(), "train.max_steps=2")
    assert [line["mismatch/gap"] < 1e-4 for line in tiny.steps(folder)] == [True, True]
    if "sampling.stop" in arguments:
        texts = [line["response"] for line in tiny.read_lines(folder / "samples.jsonl")]
        assert any(text.endswith("e") for text in texts)
        assert not any(stop in text[:-1] for text in texts for stop in ("ab", "e", "c"))


@pytest.mark.parametrize("lag", [0, 1])
def test_episodes_are_played_on_the_server(lag, served, train, prompts_file):
    game = [
        f"environment.target={tiny.SUPPORT}/environments.py:Vowels",
        "environment=custom",
        "environment.max_turns=3",
    ]
    game += [f"data.template={tiny.SUPPORT.parent}/data/templates/forgetful.jinja", f"data.path={prompts_file}"]
    lines = tiny.steps(train(*served, *WATCHED, *game, f"generator.lag={lag}", "train.max_steps=3"))
    assert all(line["turns"] > 1 and line["rows_per_episode"] > 1 and line["grad_norm"] > 0 for line in lines)
    assert [line["largest_gap"] < 1e-3 for line in lines] == [True, not lag, not lag]


def test_a_served_teacher_answers_for_seqkd(served, train, llama, model, url, tmp_path):
    roles = [f"model.path={model('gpt2', max_position_embeddings=256)}", f"teacher.path={llama}"]
    with proxy(url) as seen:
        train(*served, "algorithm=seqkd", *roles, f"generator.url={seen.url}", f"data.cache_dir={tmp_path}")
    (stored,) = tmp_path.glob("responses-v1/*.jsonl")
    assert len(tiny.read_lines(stored)) == len(LONG_PROMPTS) < [path for path, _ in seen.seen].count("/v1/completions")


def test_a_rollout_job_sends_its_checkpoint(grpo, tmp_path):
    staged = [*grpo, "buffer=disk", "train.max_steps=2", f"output_dir={tmp_path}"]
    for job in ("rollout", "train") * 2:
        tiny.train(*staged, f"buffer.job={job}")
    assert [line["largest_gap"] < 1e-3 for line in tiny.steps(tmp_path)] == [True, True]


def test_generate_and_eval_give_the_local_greedy_text(url, llama, pairs_file, tmp_path):
    greedy = ["greedy=true", "repetition_penalty=1.3", "max_new_tokens=10", "no_repeat_ngram=0"]
    with proxy(url) as seen:
        on_vllm = ["generator=vllm", f"generator.url={seen.url}/v1/"]
        for name, generator in {"local": [], "vllm": on_vllm}.items():
            words = [str(llama), f"data.path={pairs_file}", *(f"sampling.{each}" for each in greedy), *generator]
            assert main(["generate", *words, "--output", str(tmp_path / name)]) == 0
        words = [f"data.path={pairs_file}", *(f"eval.sampling.{each}" for each in greedy), "eval.metrics=[rouge-l]"]
        assert main(["eval", str(llama), *words, *on_vllm, f"output_dir={tmp_path / 'eval'}"]) == 0
    local, served, scored = (
        [line["response"] for line in tiny.read_lines(tmp_path / name)]
        for name in ("local", "vllm", "eval/eval_samples.jsonl")
    )
    assert local == served == scored
    assert [path for path, _ in seen.seen].count("/v1/completions") >= 2 * len(tiny.PAIRS)


def test_groups_are_spread_over_servers_and_rows_have_their_own_seeds(grpo, train, url):
    with proxy(url) as first, proxy(url) as second:
        train(*grpo, f"generator.url=['{first.url}','{second.url}']", "train.max_steps=1")
    asked = [[body for path, body in each.seen if path == "/v1/completions"][1:] for each in (first, second)]
    prompts = [{tuple(body["prompt"]) for body in bodies} for bodies in asked]
    assert [len(each) for each in prompts] == [2, 2]
    assert not prompts[0] & prompts[1]
    assert len({body["seed"] for bodies in asked for body in bodies}) == 12


@pytest.fixture(scope="module")
def lagged(grpo, prompts_file):
    evaluated = [f"data.eval_path={prompts_file}", "data.eval_limit=2", "eval.every=2"]
    return [*grpo, "generator.lag=1", "optimizer.lr=1e-3", "optimizer.eps=1e-6", "checkpoint.every=3", *evaluated]


@pytest.fixture(scope="module")
def unbroken(lagged, tmp_path_factory):
    return tiny.train(*lagged, f"output_dir={tmp_path_factory.mktemp('unbroken')}")


def test_a_resume_syncs_first_and_trains_on_the_saved_responses(lagged, unbroken, tmp_path):
    assert [line["staleness"] for line in tiny.steps(unbroken)] == [0, 1, 1, 1]
    assert [line["mismatch/gap"] > 1e-3 for line in tiny.steps(unbroken)] == [False, True, True, True]
    tiny.train(*lagged, f"output_dir={crashed_copy(unbroken, tmp_path / 'run', 3)}")
    assert_same_run(tmp_path / "run", unbroken)


def test_scores_made_ahead_are_those_made_in_the_step(served, train):
    parts = f"{{own:{{target:'{tiny.SUPPORT}/reward_functions.py:only_the_soup'}},length:{{weight:0.3}}}}"
    mixed = [*served, "algorithm=grpo", "algorithm.group_size=2", "reward=mix", f"reward.parts={parts}"]
    mixed += ["generator.lag=2", "optimizer.lr=1e-3", "optimizer.eps=1e-6"]
    assert_same_run(train(*mixed, "reward.parts.own.thread_safe=true"), train(*mixed))


def test_a_flaky_server_costs_only_retries(lagged, unbroken, train, url):
    chance = random.Random(0)

    def fault(path, _):
        if path == "/v1/completions" and chance.random() < 0.02:
            time.sleep(4)  # past the time limit
        return chance.choice([503, 429, HANG_UP]) if chance.random() < 0.1 else None

    with proxy(url, fault) as flaky:
        assert_same_run(train(*lagged, f"generator.url={flaky.url}", "generator.timeout=3"), unbroken)


def test_a_load_is_not_waited_for_once_the_engine_has_died(url, llama, monkeypatch):
    monkeypatch.setattr(api, "HEALTH_SECONDS", 0.05)

    def dead(path, _):
        time.sleep(0 if path == "/health" else 5)
        return 503

    with proxy(url, dead) as dying, pytest.raises(api.ServerError, match="the death of its engine"):
        api.Server(dying.url, 60).load_weights(llama)


def test_a_server_that_has_lost_the_weights_gets_them_again(lagged, unbroken, train, url, llama):
    asked = itertools.count()

    def restart(path, _):
        if path == "/v1/completions" and next(asked) == 35:
            server = api.Server(url, 60)
            server.set_label("default")
            server.load_weights(llama)

    with proxy(url, restart) as restarted:
        assert_same_run(train(*lagged, f"generator.url={restarted.url}"), unbroken)


@pytest.mark.parametrize("is_evaluating", [False, True])
def test_a_run_whose_server_stays_down_saves_and_stops(is_evaluating, lagged, url, tmp_path):
    state = {"syncs": 0}

    def fault(path, body):
        state["syncs"] += path == "/update_weight_version" and body["new_version"].endswith("/weights")
        is_asked_for_rows = path == "/v1/completions" and body["temperature"] == 1
        return 503 if is_asked_for_rows and state["syncs"] == (2 if is_evaluating else 1) else None

    arguments = [*lagged, "generator.max_downtime=1", f"output_dir={tmp_path}"]
    arguments += [] if is_evaluating else ["eval.every=4"]
    with proxy(url, fault) as dying, pytest.raises(RunError, match=r"not worked for 1 seconds.*saved at step 2"):
        tiny.train(*arguments, f"generator.url={dying.url}")
    tiny.train(*arguments)
    lines = tiny.read_lines(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in lines if "eval/reward" in line] == ([0, 2, 4] if is_evaluating else [0, 4])
    # The responses of step 3 were lost with the weights that were to sample them.
    assert [line["staleness"] for line in tiny.steps(tmp_path)] == ([0, 1, 1, 1] if is_evaluating else [0, 1, 0, 1])
    assert [line["step"] for line in tiny.read_lines(tmp_path / "samples.jsonl")].count(3) == 12


def test_two_runs_cannot_share_a_server(grpo, train, url):
    asked = itertools.count()

    def take_over(path, _):
        if path == "/v1/completions" and next(asked) == 16:
            api.Server(url, 60).set_label("alignlib/another/2/weights")

    with proxy(url, take_over) as shared, pytest.raises(RunError, match="taken over by another run"):
        train(*grpo, f"generator.url={shared.url}")


def test_servers_sleep_except_while_they_sample(grpo, train, url):
    with proxy(url) as seen:
        assert_followed(train(*grpo, "generator.sleep=true", f"generator.url={seen.url}"))
    api.Server(url, 60).wake()
    order = [path for path, _ in seen.seen if path.startswith(("/sleep", "/wake_up", "/v1/comp", "/collective"))]
    between = " ".join(order).split("/sleep?level=1")
    assert len(between) == 6 and not between[-1]
    assert all(part.split()[0] == "/wake_up" for part in between[1:-1])


def test_weights_go_through_vllms_transfer_engine(grpo, train, url, tmp_path, monkeypatch):
    """gloo stands in for NCCL on both sides. All above it is real."""

    def open_group(store, size, timeout):
        store.set(nccl.UNIQUE_ID, str(tmp_path / "store").ljust(128))
        return torch.distributed.ProcessGroupGloo(torch.distributed.FileStore(str(tmp_path / "store"), size), 0, size)

    monkeypatch.setattr(nccl, "open_group", open_group)
    monkeypatch.setattr(nccl, "BUCKET_BYTES", 50_000)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with mock.patch.object(serving, "check_machine"), proxy(url) as seen:
        assert_followed(train(*grpo, "generator.sync=nccl", f"generator.url={seen.url}"))
    assert [path for path, _ in seen.seen].count("/update_weights") > 3
    assert "vllm-weights" not in json.dumps(seen.seen)


def test_a_served_teacher_grades_and_writes_as_a_loaded_one(llama, model, prompts_file, tmp_path, train):
    same = [f"model.path={model('bytes')}", f"teacher.path={llama}", f"data.path={prompts_file}", "train.max_steps=2"]
    same += ["train.batch_size=7", "sampling.max_new_tokens=8", "optimizer=sgd", "optimizer.lr=0.05"]
    with users_server(llama, tmp_path / "log") as address:  # other runs have changed the weights on the first
        for own in (["algorithm=on-policy-kd"], ["algorithm=seqkd", "sampling.top_k=1"]):
            assert_same_run(train(*same, *own, f"teacher.url={address}"), train(*same, *own))


def test_on_policy_kd_samples_on_the_server_with_lag(served, model, train):
    folder = train(*served, "algorithm=on-policy-kd", f"teacher.path={model('bytes')}", "generator.lag=1")
    assert all(line["reverse_kl"] > 0 and line["grad_norm"] > 0 for line in tiny.steps(folder))
    assert max(line["staleness"] for line in tiny.steps(folder)) == 1
