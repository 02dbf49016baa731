"""Tokens and keys stay out of what a run writes and shows."""

import json

import pytest
from support import tiny
from support.isolation import train_in_this_process
from support.servers import Reply, serving

import alignlib
from alignlib.cli.main import main
from alignlib.core.secrets import redacted

SECRET = "s3cr3t-0123456789abcdef0123456789abcdef0"
QUERY = "?v=1&code=hunter2"


def files_with(text, folder):
    return sorted(file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes())


@pytest.fixture
def server():
    with serving(lambda body: {"rewards": list(map(len, body["responses"]))}) as http:
        yield http


@pytest.fixture
def remote(small, model, tmp_path):
    return [*small, f"model.path={model()}", "reward=http", "train.max_steps=1", f"output_dir={tmp_path / 'run'}"]


@pytest.mark.parametrize(
    "word", ["log.project=${oc.env:OUR_TOKEN}", f"log.project=a{SECRET}", f"reward.token_variable={SECRET[7:]}"]
)
def test_a_secret_in_the_settings_is_refused_and_not_repeated(word, monkeypatch):
    monkeypatch.setenv("OUR_TOKEN", SECRET)
    with pytest.raises(alignlib.UserError, match=r"holds a token or a key|looks like the token") as caught:
        alignlib.compose(["reward=http", "reward.url=http://127.0.0.1:1", word])
    assert SECRET[7:] not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("CACHE_KEY", "alignlib-nightly"), ("RUN_KEY", "experiment20241021"), ("DB_PASSWORD", "postgres")],
)
def test_a_harmless_variable_does_not_stop_a_run_or_garble_its_messages(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert alignlib.compose([f"output_dir=runs/{value}"]).output_dir == redacted(f"runs/{value}")


@pytest.mark.parametrize("secret", [SECRET, "/9xK2mQ7pLw4Zr8Tn", "k9Xw2mQ7pLz"])
def test_a_secret_in_a_failure_reaches_no_file_even_if_it_is_cut_short(secret, ppo, tmp_path, monkeypatch):
    def score(responses):
        raise ValueError(f"refused: {secret}, or {secret[:9]}...")

    monkeypatch.setenv("OUR_TOKEN", secret)
    with pytest.raises(alignlib.UserError, match=r"refused: \*+, or \*+\.\.\."):
        alignlib.Run(alignlib.compose(ppo, reward=score)).train()
    assert not files_with(secret[:8], tmp_path)


@pytest.mark.parametrize("reply", [Reply(401, "x" * 295 + "ab12cd hunter2"), {"rewards": "x" * 75 + "ab12cd"}])
def test_what_a_server_echoes_is_masked_before_it_is_cut_short(reply, remote, tmp_path, monkeypatch):
    monkeypatch.setenv("PASS", "ab12cd")
    with serving(lambda _: reply) as server, pytest.raises(alignlib.UserError, match=r"x\*\*\*"):
        tiny.train(*remote, f"reward.url='{server.address}{QUERY}'", "reward.token_variable=PASS")
    assert not files_with("xab12", tmp_path) + files_with("hunter2", tmp_path)


def test_a_query_is_used_but_never_saved_and_a_resume_asks_for_it(remote, server, tmp_path, monkeypatch, capsys):
    url, run = f"reward.url='{server.address}/score{QUERY}'", str(tmp_path / "run")
    result = tiny.command(*remote, url, "log.tensorboard=true")
    assert result.returncode == 0, result.stderr
    train_in_this_process(monkeypatch)
    assert main(["resume", run, "train.max_steps=2"]) == 2
    assert "reward.url was saved without its query" in capsys.readouterr().err
    assert main(["resume", run, "train.max_steps=2", url]) == main([*remote, url, "--cfg", "job"]) == 0
    assert [request.path for request in server.requests] == [f"/score{QUERY}"] * 2
    assert "hunter2" not in result.stdout + "".join(capsys.readouterr())
    assert not files_with("hunter2", tmp_path)


def test_a_folder_that_holds_the_query_resumes_as_it_is_and_publishes_none(remote, server, tmp_path, monkeypatch):
    run = tiny.train(*remote, f"reward.url='{server.address}/score{QUERY}'")
    for name in ("config.yaml", "run.json"):  # as the first release wrote them
        (run / name).write_text((run / name).read_text().replace("?<not-saved>", QUERY))
    train_in_this_process(monkeypatch)
    assert main(["compare", str(run), "--output", str(tmp_path / "table")]) == 0
    for steps in (2, 3):
        assert main(["resume", str(run), f"train.max_steps={steps}"]) == 0
    assert [request.path for request in server.requests] == [f"/score{QUERY}"] * 3
    assert [file for file in files_with("hunter2", tmp_path) if "earlier" not in file.parts] == [run / "config.yaml"]


def test_a_sweep_tells_its_urls_apart_without_saving_their_queries(remote, server, tmp_path, monkeypatch, capfd):
    train_in_this_process(monkeypatch)
    urls = ",".join(f"'{server.address}/score{QUERY}{end}'" for end in "ab")
    for _ in range(2):
        assert main(["-m", *remote, f"reward.url={urls}", "sweep.jobs=1"]) == 0
    assert [request.path for request in server.requests] == [f"/score{QUERY}{end}" for end in "ab"]
    assert len(json.loads((tmp_path / "run/sweep.json").read_text())["jobs"]) == 2
    assert "hunter2" not in "".join(capfd.readouterr())
    assert not files_with("hunter2", tmp_path)
