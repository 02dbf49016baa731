"""Mixes, built-in checks, async and TRL's functions, and a reward server."""

import json
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import tiny

from alignlib import RunError, UserError, compose
from alignlib.core.batch import Row
from alignlib.rewards.checks import final_number

FUNCTIONS = tiny.SUPPORT / "reward_functions.py"


@pytest.fixture
def scored(small, model):
    def score(*arguments):
        run = tiny.session(*small, f"model.path={model()}", *arguments)
        run.score(run.policy.sample(run.data.batch(1, 7)))
        return run.sheet

    return score


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("48/2 = <<48/2=24>>24\n#### 1,234", "1234"),
        ("#### -3", "-3"),
        ("It costs $1,200.50.", "1200.5"),
        ("so 7 - 4 leaves 3.", "3"),
        ("pages 10-12", "12"),
        ("a loss of -$5", "-5"),
        ("1, 2,3", "3"),
        ("\\boxed{18.0} after 3 days", "18"),
        ("about .5", "0.5"),
        ("\\boxed{-\\frac{1}{3}}", "-1/3"),
        ("#### Step 3: add\nThe answer is 72.", "72"),
        ("#### 12. Add them\n48+24 = 72", "72"),
        ("1e-05", "0.00001"),
        ("no idea", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Fraction(number))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("reward=number", [1, 0, None]),
        ("reward=number reward.column=Other", [0, 1, None]),
        ("reward=exact-match", [0, 0, 1]),
        ("reward=rouge-l", [2 / 3, 0, 1]),
        ("reward=regex reward.pattern='^\\d+$'", [0, 1, 0]),
        ("reward=length reward.start=2 reward.end=6", [-1, 0, -0.25]),
    ],
)
def test_a_built_in_check(arguments, expected, model, tmp_path):
    rows = [{"question": "a", "answer": a, "other": b} for a, b in (("#### 1000", 5), ("#### 2", 7), ("Paris", None))]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    run = tiny.session(f"model.path={model('bytes')}", f"data.path={path}", "data.shuffle=false", *arguments.split())
    answered = [
        Row([], [3] * count, record=row.record) for count, row in zip((9, 1, 3), run.data.batch(1, 3).rows, strict=True)
    ]
    assert run.scores(answered, ["so 1000", "7", "paris."]) == pytest.approx(expected)


def test_a_mix_is_the_weighted_sum_of_the_parts_that_scored_and_logs_each(scored):
    parts = {"soup": ("only_the_soup", 2), "long": ("long_ones_alone", -1)}
    keys = [
        f"reward.parts.{label}={{target:'{FUNCTIONS}:{name}',weight:{weight}}}"
        for label, (name, weight) in parts.items()
    ]
    sheet = scored("reward=mix", *keys, "sampling.stop_tokens=[b,c]")
    lengths = {each["prompt"]: len(each["response"]) / 10 for each in sheet.samples}
    long = {prompt: length for prompt, length in lengths.items() if length > 0.8}
    expected = {prompt: -long[prompt] if prompt in long else None for prompt in lengths}
    expected["the soup"] = 2 * lengths["the soup"] + (expected["the soup"] or 0)
    assert None in expected.values()
    assert {each["prompt"]: each["reward"] for each in sheet.samples} == pytest.approx(expected)
    assert sheet.metrics()["reward/long"] == pytest.approx(sum(long.values()) / len(long))
    assert sheet.metrics()["unscored/soup"] == 6


def test_a_mix_may_hold_several_classifiers(scored, model):
    paths = [model(labels=1), model("llama", labels=1)]
    alone = [scored("reward=classifier", f"reward.path={path}").metrics()["reward"] for path in paths]
    mixed = scored(
        "reward=mix",
        "reward.parts.model.weight=2",
        f"reward_model.path={paths[0]}",
        f"reward.parts.classifier.path={paths[1]}",
    )
    assert mixed.metrics()["reward"] == pytest.approx(2 * alone[0] + alone[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reward.parts.lenght.weight=1", "Did you mean length"),
        ("reward.parts.length.wieght=1", r"Did you mean reward\.parts\.length\.weight"),
        ("reward.parts.regex.pattern='('", r"reward\.parts\.regex\.pattern is not a regular expression"),
    ],
)
def test_a_mistake_in_a_part_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        compose(["reward=mix", arguments])


def test_a_function_may_be_async(scored):
    assert all(each["reward"] == len(each["response"]) for each in scored(*tiny.reward("awaited")).samples)
    with pytest.raises(RunError, match=r"no answer in 0\.1 seconds"):
        scored(*tiny.reward("never_answers"), "reward.timeout=0.1")


def test_a_function_written_for_trl_works_unchanged(scored, tmp_path):
    for each in scored(*tiny.reward("for_trl")).samples:
        assert each["reward"] == tiny.PROMPTS.index(each["prompt"]) + len(each["prompt"] + each["response"])
    chats = tiny.write_rows(tmp_path / "chats.jsonl", [{"prompt": [{"role": "user", "content": "hello"}]}])
    (each,) = scored(*tiny.reward("for_trl_chats"), f"data.path={chats}", "data.template=plain").samples
    assert each["reward"] == 5 + len(each["response"])


@pytest.fixture
def server():
    """It meets each request with the next of its `troubles`, and when none is left with the responses' lengths."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            http.requests.append((request, self.headers["Authorization"]))
            trouble = http.troubles.pop(0) if http.troubles else None
            if trouble == "slow":
                return time.sleep(1)
            self.send_response(trouble if isinstance(trouble, int) else 200)
            self.end_headers()
            reply = trouble if isinstance(trouble, dict) else {"rewards": list(map(len, request["responses"]))}
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.requests, http.troubles = [], []
        http.keys = ["reward=http", f"reward.url=http://127.0.0.1:{http.server_port}/score", "reward.pause=0"]
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def test_a_server_gets_batches_the_token_and_only_the_columns_that_were_named(scored, server, monkeypatch):
    monkeypatch.setenv("JUDGE", "secret")
    sheet = scored(*server.keys, "reward.batch_size=3", "reward.columns=[stars]", "reward.token_variable=JUDGE")
    assert all(each["reward"] == len(each["response"]) for each in sheet.samples)
    assert [(sorted(body), len(body["stars"]), token) for body, token in server.requests] == [
        (["prompts", "responses", "stars"], count, "Bearer secret") for count in (3, 3, 1)
    ]


def test_a_busy_or_slow_server_is_asked_again_but_not_for_ever(scored, server):
    server.troubles = [503, "slow", 429]
    assert scored(*server.keys, "reward.timeout=0.5").metrics()["unscored"] == 0
    server.requests, server.troubles = [], [500] * 9
    with pytest.raises(RunError, match="failed 3 times, last with status 500"):
        scored(*server.keys, "reward.retries=2")
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (401, "status 401"),
        (307, "status 307"),
        ({"scores": []}, "must answer with JSON"),
        ({"rewards": [1]}, "its 7 rows"),
    ],
)
def test_a_wrong_answer_is_not_retried(trouble, message, scored, server):
    server.troubles = [trouble]
    with pytest.raises(UserError, match=message):
        scored(*server.keys)
    assert len(server.requests) == 1
