"""Training on episodes, against transformers' forward pass and naive losses."""

import itertools
import json

import datasets
import pytest
import torch
from support import chats, tiny
from support.experiments import assert_same_run
from support.isolation import train_in_this_process
from support.scripted import CODE
from support.together import crashed_copy, run_together
from torch.testing import assert_close

import alignlib
from alignlib import RunError, UserError
from alignlib.cli.main import main
from alignlib.generation.paged_decoding import PagedDecoder

SGD = ["~optimizer.eps", "optimizer=sgd", "optimizer.lr=1", "optimizer.clip_norm=0", "buffer.mini_batch_size=null"]


def stored_episodes(folder):
    """Each episode of the first step, as its lines in the stored rollout."""
    file = str(folder / "experience/step-000001.parquet")
    rows = datasets.load_dataset("parquet", data_files=file, cache_dir=folder / "hf")["train"]
    return [list(own) for _, own in itertools.groupby(rows, lambda row: row["episode_number"])]


def plain_log_probs(model, episode):
    """transformers' log-probs of an episode's replies, with a mask that is built here."""
    found = []
    for row in episode:
        mask = torch.ones(len(row["response_ids"]), dtype=torch.bool)
        for start, end in row["ignored_spans"]:
            mask[start:end] = False
        plain = alignlib.Row(row["prompt_ids"], row["response_ids"])
        found.append(tiny.at_targets(tiny.plain_log_probs(model, plain), plain)[mask])
    return torch.cat(found)


def column(episode, name):
    return torch.tensor([value for row in episode for value in row[name]])


@pytest.mark.parametrize("loss", ["grpo", "gspo", "rloo"])
def test_an_episode_counts_once_and_its_gradient_is_a_naive_one(loss, experiment, model, tmp_path):
    words = [*experiment("grpo-episodes"), "~data.eval_path", *SGD, f"loss={loss}", "loss.beta=0", "buffer=disk"]
    words += ["algorithm=rloo"] if loss == "rloo" else []
    folder = tiny.train(*words, "train.max_steps=1", "train.micro_batch_tokens=30", f"output_dir={tmp_path}")
    episodes, plain = stored_episodes(folder), tiny.plain_model(model("llama"))
    assert {1, 2} <= set(map(len, episodes)) and any(row["ignored_spans"] for each in episodes for row in each)
    total = 0
    for episode in episodes:
        log_probs = plain_log_probs(plain, episode)
        assert_close(column(episode, "old_log_probs"), log_probs.detach(), atol=1e-5, rtol=0)
        own = episode[0]
        scores = torch.tensor([each[0]["scores"] for each in episodes if each[0]["group"] == own["group"]])
        if loss == "rloo":
            advantage = own["scores"] - (scores.sum() - own["scores"]) / (len(scores) - 1)
        else:
            advantage = (own["scores"] - scores.mean()) / (scores.std() + 1e-4)
        assert [row["advantages"] for row in episode] == pytest.approx([advantage.item()] * len(episode), abs=1e-5)
        targets = sum(len(column(each, "old_log_probs")) for each in episodes)
        divisor = {"grpo": targets, "gspo": len(log_probs) * len(episodes), "rloo": len(episodes)}[loss]
        total = total - advantage * log_probs.sum() / divisor
    total.backward()
    expected = {f"model/{name}": weight.detach() - weight.grad for name, weight in plain.named_parameters()}
    assert_close(tiny.weights(folder), expected, atol=2e-5, rtol=0)


def test_ppo_pays_each_turn_at_its_last_token_and_gae_steps_over_observations(experiment, model, tmp_path):
    words = [
        *experiment("ppo-episodes"),
        "~data.eval_path",
        *SGD,
        "buffer.epochs=1",
        "buffer=disk",
        "train.max_steps=1",
    ]
    words += ["algorithm.score.scaling=none", "algorithm.gamma=0.9", "algorithm.lam=0.8", "algorithm.value_coef=0"]
    words += ["algorithm.whiten_advantages=false", "optimizer.schedule=constant", "optimizer.weight_decay=0"]
    folder = tiny.train(*words, *tiny.reward("constant"), "train.batch_size=7", f"output_dir={tmp_path}")
    samples = [line for line in tiny.read_lines(folder / "samples.jsonl") if line["reward"] is not None]
    episodes, plain, total = stored_episodes(folder), tiny.plain_model(model("llama")), 0
    for episode, sample in zip(episodes, samples, strict=True):
        replies = [each["content"] for each in sample["messages"] if each["role"] == "assistant"]
        earned = [sum(map(text.count, "aeiou")) / 4 + len(text) / 50 for text in replies]
        assert sample["reward"] == pytest.approx(sum(earned) + 1)
        rewards = []
        for row in episode:
            edges = [0, *itertools.chain(*row["ignored_spans"]), len(row["response_ids"])]
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                rewards += [0] * (end - start - 1) + [earned.pop(0)]
        rewards[-1] += 1
        values = [*column(episode, "old_values").tolist(), 0]
        errors = [reward + 0.9 * values[at + 1] - values[at] for at, reward in enumerate(rewards)]
        advantages = [sum(0.72**later * error for later, error in enumerate(errors[at:])) for at in range(len(errors))]
        assert column(episode, "advantages").tolist() == pytest.approx(advantages, abs=1e-4)
        total = total - (torch.tensor(advantages) * plain_log_probs(plain, episode)).sum()
    (total / sum(len(column(each, "advantages")) for each in episodes)).backward()
    expected = {f"model/{name}": weight.detach() - weight.grad for name, weight in plain.named_parameters()}
    assert_close({name: tiny.weights(folder)[name] for name in expected}, expected, atol=2e-5, rtol=0)


def test_timing_and_the_order_of_admission_change_only_rounding(experiment, tmp_path):
    in_rounds = tiny.train(*experiment("grpo-episodes"), f"output_dir={tmp_path / 'rounds'}")
    as_ready = [*experiment("grpo-episodes"), "environment.fixed_order=false", "environment.concurrency=null"]
    assert_same_run(tiny.train(*as_ready, "sampling.cache_tokens=64", f"output_dir={tmp_path / 'free'}"), in_rounds)
    two_ranks = {
        "lockstep": [*as_ready, "parallel=zero3", "parallel.gather_for_sampling=false"],
        "split": [*as_ready, "parallel=tp2"],
        # Its reward reads the instances, which only the rank that played them has.
        "trl": [
            *as_ready,
            "parallel=zero1",
            f"environment.target={CODE}:Counter",
            "model.path=" + str(tmp_path / "bytes"),
        ],
    }
    two_ranks["trl"] += ["data.template=chatml", "reward=function", f"reward.target={CODE}:goals", "train.max_steps=1"]
    tiny.save_byte_model(tmp_path / "bytes")
    finished = run_together(2, two_ranks, tmp_path)
    assert_same_run(finished("lockstep"), in_rounds)
    assert_same_run(finished("split"), in_rounds)
    scored = tiny.read_lines(finished("trl") / "eval_samples.jsonl")[:7]
    assert [line["reward"] for line in scored] == list(range(7))


def test_no_episode_waits_for_another_and_a_turn_starts_from_its_cached_prefix(experiment, monkeypatch):
    run = tiny.session(
        *experiment("ppo-episodes"),
        f"environment.target={CODE}:Relay",
        "environment.fixed_order=false",
        "environment.timeout=20",
    )
    computed, prefill = [], PagedDecoder.prefill

    def counting(decoder, rows):
        computed.extend(row.position - start for row, start in rows)
        return prefill(decoder, rows)

    monkeypatch.setattr(PagedDecoder, "prefill", counting)
    rollout = run.policy.sample(run.plan.data.held_out_batch())
    assert [(row.episode.ending, len(row.episode.turn_lengths)) for row in rollout.rows] == [("done", 3)] * 7
    assert max(computed) < 16 + 16 < max(map(len, rollout.rows)) - 6  # a page, and the observation


def test_a_lagged_run_resumes_with_the_episodes_that_it_had_played_ahead(experiment, tmp_path):
    words = [*experiment("ppo-episodes"), "generator.lag=1", "checkpoint.every=1", "checkpoint.keep=3"]
    whole = tiny.train(*words, f"output_dir={tmp_path / 'whole'}")
    assert_same_run(tiny.train(*words, f"output_dir={crashed_copy(whole, tmp_path / 'again', 1)}"), whole, tolerance=0)


def test_the_episodes_of_a_group_get_one_seed(experiment, tmp_path):
    words = [*experiment("grpo-episodes"), f"environment.target={CODE}:Seeded", "log.samples=15", "train.max_steps=1"]
    seeds = [
        line["prompt"][-3:] for line in tiny.read_lines(tiny.train(*words, f"output_dir={tmp_path}") / "samples.jsonl")
    ]
    assert [len(list(group)) for _, group in itertools.groupby(seeds)] == [3] * 5


def test_many_broken_episodes_in_a_row_save_and_stop_the_run(experiment, tmp_path, caplog):
    (down := tmp_path / "down").touch()
    words = [*experiment("ppo-episodes"), "~data.eval_path", f"environment.target={CODE}:Flaky", "train.batch_size=2"]
    words += [f"environment.arguments.down={down}", "environment.max_failures=3", "train.max_steps=6"]
    with pytest.raises(RunError, match=r"last 3 episodes could not be scored .* sandbox is down.* saved at step 4"):
        tiny.train(*words, f"output_dir={tmp_path / 'run'}")
    assert caplog.text.count("An episode is left unscored. The environment Flaky raised ConnectionError") == 1
    down.unlink()
    steps = tiny.steps(tiny.train(*words, f"output_dir={tmp_path / 'run'}"))
    assert [line["step"] for line in steps] == [1, 2, 3, 4, 5, 6]
    assert (steps[3]["ended/broken"], steps[3]["turns"], steps[3]["loss"]) == (1, 0, None)


def test_dynamic_sampling_goes_on_after_a_rollout_in_which_no_episode_began(experiment, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "stars": 5}, {"prompt": "b", "stars": 0}])
    words = [*experiment("grpo-episodes"), "~data.eval_path", f"data.path={rows}", "data.shuffle=false"]
    words += ["loss=dapo", "loss.resample=8", "train.batch_size=1", "train.max_steps=1"]
    (step,) = tiny.steps(tiny.train(*words, f"output_dir={tmp_path / 'run'}"))
    assert (step["ended/broken"], step["trained_groups"], step["grad_norm"] > 0) == (1, 1, True)


def test_a_resume_refuses_an_environment_that_is_new_or_whose_code_has_changed(experiment, ppo, tmp_path):
    (code := tmp_path / "game.py").write_text(CODE.read_text())
    words = [*experiment("ppo-episodes"), f"environment.target={code}:Vowels", f"output_dir={tmp_path / 'game'}"]
    tiny.train(*words, "train.max_steps=1")
    code.write_text(CODE.read_text() + "# changed")
    with pytest.raises(UserError, match="the content of environment is different"):
        tiny.train(*words, "environment.timeout=5")
    tiny.train(*ppo, "train.max_steps=1")
    with pytest.raises(UserError, match=r"environment\.name was None and is now custom"):
        tiny.train(*ppo, "environment=custom", f"environment.target={code}:Vowels")


def test_a_model_that_calls_a_tool_is_generated_from_imitated_scored_and_shown(model, tmp_path, monkeypatch, capsys):
    train_in_this_process(monkeypatch)

    def up(x: int) -> str:
        """Ups.

        Args:
            x: It.
        """
        return f"<b>{x + 1}</b>"

    call = chats.call()
    call["tool_calls"][0]["function"]["name"] = "up"
    chat = {"messages": [chats.user("Q"), call, chats.result("<b>2</b>"), chats.reply("2")]}
    demonstration = tiny.write_rows(tmp_path / "chat.jsonl", [chat])
    (template := tmp_path / "template.jinja").write_text(  # which leaves the tools' long description out
        "{{ tools[0].function.name if tools else 'up' }}{{ 'listed_tool' if tools and tools[0].function.name != 'up' }}"
        "{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}{{ 'a' if add_generation_prompt }}"
    )
    sft = ["algorithm=sft", "optimizer.lr=1e-2", "train.batch_size=1", "log.every=100"]
    start = [f"model.path={model('bytes')}", f"data.template={template}", f"data.path={demonstration}"]
    taught = tiny.train(*sft, *start, "train.max_steps=120", f"output_dir={tmp_path / 'sft'}") / "model"
    questions = tiny.write_rows(tmp_path / "questions.jsonl", [{"prompt": "Q", "answer": "2"}])

    words = ["algorithm=grpo", "algorithm.group_size=2", f"model.path={taught}", f"data.path={questions}"]
    words += ["reward=exact-match", "sampling.max_new_tokens=80", "sampling.temperature=0.1", "log.tensorboard=true"]
    words += [f"data.eval_path={questions}", "train.max_steps=1", f"output_dir={tmp_path / 'grpo'}"]
    run = alignlib.Run(alignlib.compose(words, tools=[up])).train()
    (step,) = tiny.steps(run)
    assert [step[name] for name in ("reward", "turns", "tool_calls/up", "tool_errors/up", "ended/done")] == [
        1,
        2,
        1,
        0,
        1,
    ]
    assert "[tool] <b>2</b>" in capsys.readouterr().out
    assert "[tool] &lt;b&gt;2&lt;/b&gt;" in (run / "report.html").read_text()
    assert b"[tool] <b>2</b>" in next((run / "tensorboard").iterdir()).read_bytes()

    for name, more, reward in [("with", [], 1), ("without", ["environment=none"], 0)]:
        scoring = ["eval.sampling.greedy=true", "eval.sampling.max_new_tokens=80", f"output_dir={tmp_path / name}"]
        assert main(["eval", str(run), *scoring, *more]) == 0
        results = json.loads((tmp_path / name / "results.json").read_text())["metrics"]
        assert (results["mean_reward"], results.get("episodes/tool_calls", 0)) == (reward, reward)

    target, written = alignlib.compose(words, tools=[up]).environment.tools[0], tmp_path / "written.jsonl"
    generating = [f"data.path={questions}", f"environment.tools=[{target}]", "sampling.greedy=true"]
    assert main(["generate", str(run), *generating, "--output", str(written)]) == 0
    rows = [
        tiny.inputs(*sft, f"model.path={taught}", f"data.path={path}").data.batch(1, 1).rows
        for path in (written, demonstration)
    ]
    assert [row.id for row in rows[0]] == [row.id for row in rows[1]]
