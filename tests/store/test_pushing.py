"""Pushing a model to a stand-in for the hub."""

import json
import re
import shlex
import shutil

import huggingface_hub
import pytest
import yaml
from support import tiny
from support.hub import READER, WRITER, set_offline
from support.isolation import train_in_this_process
from support.team_files import write
from torch.testing import assert_close

from alignlib import RunError, UserError
from alignlib.cli.main import main
from alignlib.config.compose.request import Request
from alignlib.planning.dry_run import checked
from alignlib.store.hub import Destination
from alignlib.store.lineage import base_of
from alignlib.store.local_paths import without_local_paths
from alignlib.store.sweep_folder import SweepFolder
from alignlib.sweeps.checks import JobChecks
from alignlib.sweeps.request import SweepRequest


@pytest.fixture
def sft(offline, model, tmp_path):
    return [*offline, "algorithm=sft", f"model.path={model()}", "train.max_steps=1", f"output_dir={tmp_path / 'run'}"]


def card_of(repository):
    return huggingface_hub.ModelCard(repository.files["README.md"].decode())


def assert_no_local_path(repository, tmp_path_factory):
    for name, content in repository.files.items():
        for path in (tmp_path_factory.getbasetemp(), tiny.SUPPORT):
            assert str(path).encode() not in content, name


def test_a_run_pushes_its_model_once_and_privately(hub, ppo, tmp_path_factory):
    words = [*ppo, "train.max_steps=1", "export.hub=me/tuned"]
    run, repository = tiny.train(*words), hub.repositories["me/tuned"]
    assert repository.private
    assert repository.files.keys() == {".gitattributes", *(file.name for file in (run / "model").iterdir())}
    loaded = tiny.plain_model("me/tuned").state_dict()
    assert_close(loaded, tiny.plain_model(run / "model").state_dict(), atol=0, rtol=0)
    assert_no_local_path(repository, tmp_path_factory)
    settings = yaml.safe_load(repository.files["training.yaml"])
    assert (settings["data"]["path"], settings["export"]["hub"]) == ("./prompts.jsonl", None)
    assert settings["reward"]["target"] == "./reward_functions.py:vowels"
    first = repository.refs["main"]
    assert json.loads((run / "run.json").read_text())["pushed"] == {"repository": "me/tuned", "commit": first}
    tiny.train(*words)
    assert repository.refs["main"] == first
    tiny.train(*words, "train.max_steps=2")
    assert repository.files["model.safetensors"] == (run / "model/model.safetensors").read_bytes()
    assert repository.refs["main"] != first


def test_a_push_replaces_the_files_of_an_earlier_model_and_no_others(hub, sft):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
    stale += ["adapter_config.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    kept = ["LICENSE", "figure.png", "onnx/model.safetensors"]
    hub.publish("team/tuned", dict.fromkeys(stale + kept, b"old"))
    tiny.train(*sft, "export.hub=team/tuned", "export.public=true")
    files = hub.repositories["team/tuned"].files
    assert sorted(name for name in files if files[name] == b"old") == kept and "model.safetensors" in files


@pytest.mark.parametrize(
    ("words", "token", "message"),
    [
        ("export.hub=me/open", WRITER, "is public. To publish the model add export.public=true"),
        ("export.hub=me/closed export.public=true", WRITER, "is private. Make it public in its settings"),
        ("export.hub=me/closed", READER, "may not write to it"),
        ("export.hub=other/open export.public=true", WRITER, "may not write to it"),
        ("export.hub=me/new", READER, "may not write there"),
        ("export.hub=guests/new", WRITER, "only under me, team"),
        ("export.hub=me/new", "hf_expired", "does not accept the token"),
        ("export.hub=me/new", "", "There is no token"),
        ("export.hub=tuned", WRITER, "must be a repository's OWNER/NAME"),
        ("export.hub=me/a--b", WRITER, "must be a repository's OWNER/NAME"),
        ("export.public=true", WRITER, "export.public acts only with a repository"),
    ],
)
def test_a_push_that_would_fail_is_refused_before_training(words, token, message, hub, sft, tmp_path, monkeypatch):
    for name in ("me/open", "me/closed", "other/open"):
        hub.publish(name, {}, private="closed" in name)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        tiny.train(*sft, *words.split())
    assert not (tmp_path / "run/metrics.jsonl").exists()
    assert {request.method for request in hub.requests} <= {"GET"}


def test_offline_a_push_is_refused_and_a_fine_grained_token_needs_the_owner(hub, monkeypatch):
    scopes = [{"entity": {"type": "org", "name": "team"}, "permissions": ["repo.content.read", "repo.write"]}]
    token = {"auth": {"accessToken": {"role": "fineGrained", "fineGrained": {"scoped": scopes}}}}
    answer = hub.answer
    hub.answer = lambda method, path, *rest: answer(method, path, *rest) | (token if "whoami" in path else {})
    Destination("Team/new", public=False).check()
    with pytest.raises(UserError, match="may not write there"):
        Destination("me/new", public=False).check()
    set_offline(True, monkeypatch)
    with pytest.raises(UserError, match="Unset HF_HUB_OFFLINE"):
        Destination("team/new", public=False).check()


def test_check_asks_about_the_repository_and_creates_nothing(hub, sft, capfd):
    assert main(["check", *sft, "export.hub=me/new"]) == 0
    assert main(["check", *sft, "export.hub=other/new"]) == 2
    assert "export.hub: cannot push to other/new" in capfd.readouterr().out
    assert not hub.repositories and {request.method for request in hub.requests} == {"GET"}


@pytest.mark.parametrize("failing", ["PUT /objects", "POST .*/commit/"])
def test_a_failed_push_loses_nothing_and_its_command_pushes_again(failing, hub, sft, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")  # so that nothing else knows to hide it
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(WRITER)
    before = hub.publish("me/tuned", {"model.safetensors": b"old"}, private=True)
    hub.fails, run = failing, tmp_path / "run"
    with pytest.raises(RunError, match=r"The push to me/tuned failed.*Storage is full") as failure:
        tiny.train(*sft, "export.hub=me/tuned")
    assert hub.repositories["me/tuned"].refs["main"] == before
    assert json.loads((run / "run.json").read_text())["status"] == "finished"
    saved = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert WRITER not in str(failure.value) and WRITER.encode() not in saved
    hub.fails = None
    if "PUT" in failing:
        assert main(shlex.split(re.search("To push it: alignlib (.*)", str(failure.value))[1])) == 0
    else:
        tiny.train(*sft, "export.hub=me/tuned")
    assert hub.repositories["me/tuned"].files["model.safetensors"] == (run / "model/model.safetensors").read_bytes()


def test_the_card_names_the_base_through_stages_and_a_snapshot(hub, model, offline, tmp_path_factory, monkeypatch):
    train_in_this_process(monkeypatch)
    commit, folder = hub.publish("org/base", model("llama")), tmp_path_factory.mktemp("project")
    snapshot = huggingface_hub.snapshot_download("org/base")
    stages = "\nstages:\n  a: {algorithm: sft}\n  b: {algorithm: sft, model: stage:a}\n"
    stages += "  c: {algorithm: dpo, model: stage:b, export.hub: me/tuned}"
    file = write(folder / "all.yaml", f"model: {{path: {snapshot}, lora: {{rank: 2}}}}{stages}")
    words, runs = [str(file), *offline, "train.max_steps=1"], folder / "runs/all"
    assert main([*words, "stages.c.export.hub=other/tuned"]) == 2 and not runs.exists()
    assert main(words) == 0
    assert main(["export", str(runs / "a"), "--adapter", "--hub", "me/first", "--public"]) == 0
    assert main(["export", str(runs / "c"), "--hub", "me/last", str(folder / "new"), "--adapter"]) == 0
    for name in ("tuned", "first", "last"):
        repository = hub.repositories[f"me/{name}"]
        assert card_of(repository).data.base_model == ["org/base"] and commit in card_of(repository).text
        assert repository.private == (name != "first")
        assert_no_local_path(repository, tmp_path_factory)
    first, last = (json.loads(hub.repositories[name].files["adapter_config.json"]) for name in ("me/first", "me/last"))
    # The last adapter fits only stage b's model, which is not on the hub.
    assert (first["base_model_name_or_path"], last["base_model_name_or_path"]) == ("org/base", "")
    start = yaml.safe_load(hub.repositories["me/first"].files["training.yaml"])["model"]
    assert (start["path"], start["revision"]) == ("org/base", commit)
    shutil.rmtree(runs / "a")
    assert base_of(str(runs / "b/model"), None) == ("org/base", commit)


def test_a_downloaded_model_is_not_taken_for_the_ancestor_in_its_card(tmp_path):
    (tmp_path / "README.md").write_text("---\nbase_model: org/ancestor\n---\n")
    assert base_of(str(tmp_path), None) is None
    (tmp_path / "training.yaml").write_text("model: {path: ./model}")  # as a push leaves it
    assert base_of(str(tmp_path), None) == ("org/ancestor", None)


def test_only_paths_are_rewritten(tmp_path):
    settings = {"data": {"system": "/no_think", "path": "/gone/my rows.jsonl"}, "reward": {"flags": f"-f {tmp_path}/x"}}
    (tmp_path / "training.yaml").write_text(yaml.safe_dump(settings))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"vocab_file": "/gone/v.json", "eos_token": "/tmp/x"}))
    (tmp_path / "vocab.json").write_text(json.dumps({"path": "/tmp/x"}))
    new = without_local_paths(tmp_path, ["training.yaml", "tokenizer_config.json", "vocab.json"])
    assert {name: yaml.safe_load(content) for name, content in new.items()} == {
        "training.yaml": {"data": {"system": "/no_think", "path": "./my rows.jsonl"}, "reward": {"flags": "-f ./x"}},
        "tokenizer_config.json": {"vocab_file": None, "eos_token": "/tmp/x"},
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("out --public", "--public acts only with a repository"),
        ("--hub tuned", "--hub must be a repository's OWNER/NAME"),
        ("--hub me/tuned", "neither a finished run nor an export"),
        ("--hub me/tuned --role critic", "--role changes what is written"),
    ],
)
def test_the_export_command_refuses_options_that_do_not_fit(words, message, tmp_path, capfd):
    assert main(["export", str(tmp_path), *words.split()]) == 2
    assert message in capfd.readouterr().err


def test_two_stages_or_two_jobs_may_not_share_a_repository(tmp_path):
    def check_sweep(*words):
        return JobChecks(SweepRequest.of(Request.parse(words))).check_early()

    file = write(tmp_path / "all.yaml", "export.hub: me/tuned\nstages:\n  a: {algorithm: sft}\n  b: {algorithm: sft}")
    with pytest.raises(UserError, match=r"Stage b: export\.hub: it would overwrite stage a"):
        checked(Request.parse([file]))
    for sweeper in ([], ["hydra/sweeper=optuna"]):
        with pytest.raises(UserError, match="several jobs would overwrite each other in me/tuned"):
            check_sweep("seed=1,2", "export.hub=me/tuned", *sweeper)
        assert check_sweep("seed=1,2", "export.hub=me/tuned-${seed}", *sweeper)
    folder = SweepFolder(tmp_path / "sweep")
    folder.numbers([["seed=1"], ["seed=2"]])
    assert [folder.claim(job, [name]) for job, name in [(0, "me/a"), (1, "me/A"), (0, "me/a")]] == [None, "me/A", None]
