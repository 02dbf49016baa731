"""The HTTP reward, against a real server on the loopback interface."""

import random
import time
from email.utils import formatdate

import pytest
from support.servers import DRIP, SILENCE, Reply, serving

from alignlib import RunError, UserError
from alignlib.core.batch import Row
from alignlib.core.errors import Problem
from alignlib.rewards.http import HTTPReward
from alignlib.rewards.mix import Mix


@pytest.fixture
def server():
    """Answers each request with the next of its `troubles`. When none is left, it scores a response by its length."""

    def answer(body):
        return http.troubles.pop(0) if http.troubles else {"rewards": list(map(len, body["responses"]))}

    with serving(answer) as http:
        http.troubles = []
        http.url = f"{http.address}/score"
        http.keys = ["reward=http", f"reward.url={http.url}", "reward.pause=0"]
        yield http


def test_a_server_gets_batches_the_token_and_only_the_columns_that_were_named(scored, server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("JUDGE", "secret")
    logged = scored(*server.keys, "reward.batch_size=3", "reward.columns=[stars]", "reward.token_variable=JUDGE")
    assert all(each["reward"] == len(each["response"]) for each in logged.samples)
    assert [(sorted(each.body), len(each.body["stars"]), each.authorization) for each in server.requests] == [
        (["prompts", "responses", "stars"], count, "Bearer secret") for count in (3, 3, 1)
    ]


def test_a_busy_or_slow_server_is_asked_again_but_not_for_ever(scored, server):
    server.troubles = [Reply(503), SILENCE, Reply(429), DRIP]
    assert scored(*server.keys, "reward.timeout=0.5", "reward.retries=4").values()["unscored"] == 0
    server.requests, server.troubles = [], [Reply(500, "out of memory")] * 9
    with pytest.raises(RunError, match=r"failed 3 times, last with status 500 \(out of memory\)"):
        scored(*server.keys, "reward.retries=2")
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (Reply(400, '{"error": "no such rubric"}'), "status 400 .*no such rubric"),
        (Reply(307), "status 307"),
        ({"scores": []}, "must answer with JSON"),
        ({"rewards": [1]}, "its 7 rows"),
    ],
)
def test_a_wrong_answer_is_not_retried(trouble, message, scored, server):
    server.troubles = [trouble]
    with pytest.raises(UserError, match=message):
        scored(*server.keys)
    assert len(server.requests) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_a_retry_comes_no_sooner_than_the_server_asks(as_date, server):
    due = int(time.time()) + 2
    server.troubles = [Reply(429, headers={"Retry-After": formatdate(due, usegmt=True) if as_date else "1"})]
    assert HTTPReward(server.url, pause=0).score(None, [Row([])], ["ab"]) == [2]
    first, second = server.requests
    assert second.time >= (due if as_date else first.time + 1) - 0.01


def test_a_wait_of_hours_fails_the_run_instead(server):
    server.troubles = [Reply(503, headers={"Retry-After": "86400"})]
    with pytest.raises(RunError, match="asks to wait 86400 seconds"):
        HTTPReward(server.url).score(None, [Row([])], ["a"])


def test_pauses_double_with_a_jitter_that_leaves_the_global_generator_alone(server):
    endpoint, state = HTTPReward(server.url).endpoint(server.url), random.getstate()
    for attempts, least in ((1, 1), (3, 4), (99, 60)):
        pauses = {endpoint._pause_after(attempts) for _ in range(20)}
        assert len(pauses) == 20
        assert least <= min(pauses) <= max(pauses) <= 1.5 * least
    assert random.getstate() == state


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
        (Reply(401), UserError, r"Check reward\.parts\.http\.url and"),
        (Reply(500), RunError, r"raise reward\.parts\.http\.timeout or reward\.parts\.http\.retries"),
    ],
)
def test_a_failure_inside_a_mix_names_the_parts_keys(trouble, error, message, scored, server):
    server.troubles = [trouble]
    with pytest.raises(error, match=message):
        scored("reward=mix", f"reward.parts.http.url={server.url}", "reward.parts.http.retries=0")
