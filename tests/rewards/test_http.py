"""The HTTP reward, against a real server on the loopback interface."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from alignlib import RunError, UserError
from alignlib.core.batch import Row
from alignlib.core.errors import Problem
from alignlib.rewards.http import HTTPReward
from alignlib.rewards.mix import Mix


@pytest.fixture
def server():
    """Answers each request with the next of its `troubles`. When none is left, it scores a response by its length."""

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
        http.url = f"http://127.0.0.1:{http.server_port}/score"
        http.keys = ["reward=http", f"reward.url={http.url}", "reward.pause=0"]
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def test_a_server_gets_batches_the_token_and_only_the_columns_that_were_named(scored, server, monkeypatch):
    monkeypatch.setenv("JUDGE", "secret")
    logged = scored(*server.keys, "reward.batch_size=3", "reward.columns=[stars]", "reward.token_variable=JUDGE")
    assert all(each["reward"] == len(each["response"]) for each in logged.samples)
    assert [(sorted(body), len(body["stars"]), token) for body, token in server.requests] == [
        (["prompts", "responses", "stars"], count, "Bearer secret") for count in (3, 3, 1)
    ]


def test_a_busy_or_slow_server_is_asked_again_but_not_for_ever(scored, server):
    server.troubles = [503, "slow", 429]
    assert scored(*server.keys, "reward.timeout=0.5").values()["unscored"] == 0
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


def test_only_a_real_job_needs_the_token(server, monkeypatch):
    mix = Mix({"judge": {"name": "http", "url": server.url, "token_variable": "JUDGE"}})
    monkeypatch.delenv("JUDGE", raising=False)
    mix.prepare(None, [])
    with pytest.raises(Problem, match=r"^reward\.parts\.judge\.token_variable must name") as caught:
        mix.check_environment()
    assert caught.value.key == "reward.parts.judge.token_variable"
    monkeypatch.setenv("JUDGE", "secret")
    mix.check_environment()


def test_nothing_is_sent_without_the_token(server, monkeypatch):
    monkeypatch.delenv("JUDGE", raising=False)
    with pytest.raises(Problem, match="token_variable must name"):
        HTTPReward(server.url, token_variable="JUDGE").score(None, [Row([])], ["a"])
    assert server.requests == []


@pytest.mark.parametrize(
    ("trouble", "error", "message"),
    [
        (401, UserError, r"Check reward\.parts\.http\.url and"),
        (500, RunError, r"raise reward\.parts\.http\.timeout or reward\.parts\.http\.retries"),
    ],
)
def test_a_failure_inside_a_mix_names_the_parts_keys(trouble, error, message, scored, server):
    server.troubles = [trouble]
    with pytest.raises(error, match=message):
        scored("reward=mix", f"reward.parts.http.url={server.url}", "reward.parts.http.retries=0")
