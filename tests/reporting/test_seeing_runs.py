"""Trackers, the report, the model card, `compare`, and the Python API of a notebook."""

import csv
import html
import json
import re
import sys
from html.parser import HTMLParser

import datasets
import pytest
from huggingface_hub import ModelCard
from support import tiny
from support.together import crashed_copy
from support.wandb_files import wandb_records
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import alignlib
from alignlib.cli.main import main

HOSTILE = "</td><script>alert(1)</script>\x1b[31m"
SECRET = "s3cr3t-0123456789abcdef0123456789abcdef0"


def tags(page):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def test_the_trackers_hold_what_the_folder_does_and_no_key(ppo, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    whole = tiny.train(*ppo, "log.wandb=true", "log.tensorboard=true", "checkpoint.every=1", "checkpoint.keep=3")
    rewards = [line["reward"] for line in tiny.steps(whole)]
    (records,) = wandb_records(whole)
    assert [line["reward"] for line in records["history"] if "reward" in line] == rewards
    tables = [json.loads(file.read_text()) for file in whole.glob("wandb/offline*/files/media/table/*.json")]
    assert sorted(row[1] for each in tables for row in each["data"]) == sorted(
        line["response"] for line in tiny.read_lines(whole / "samples.jsonl")
    )
    assert not [file for file in whole.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]

    resumed = crashed_copy(whole, tmp_path / "resumed", step=1)
    tiny.train(*ppo, "log.tensorboard=true", f"output_dir={resumed}")
    events = EventAccumulator(str(resumed / "tensorboard")).Reload()
    assert [each.step for each in events.Scalars("reward")] == [1, 2, 3]
    assert [each.value for each in events.Scalars("reward")] == pytest.approx(rewards)


def test_a_trackers_failure_ends_no_run_and_both_are_off_by_default(ppo, tmp_path, monkeypatch):
    assert not {"wandb", "tensorboard"} & {each.name for each in tiny.train(*ppo).iterdir()}
    monkeypatch.setenv("WANDB_MODE", "offline")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/tensorboard").touch()
    folder = tiny.train(
        *ppo,
        "log.wandb=true",
        "log.project=a/b",
        "log.tensorboard=true",
        f"output_dir={tmp_path / 'other'}",
        report=True,
    )
    assert (folder / "model").is_dir()
    assert re.findall(r"log\.(\w+) failed", (folder / "report.html").read_text()) == ["tensorboard", "wandb"]


def test_the_report_is_current_at_each_checkpoint_and_text_stays_text(small, model, tmp_path):
    seen, report = [], tmp_path / "report.html"

    def score(responses):
        seen.append(re.findall(r"step (\d) of 3", report.read_text()) if report.exists() else None)
        return [len(each) for each in responses]

    rows = datasets.Dataset.from_list([{"prompt": HOSTILE + "a" * count} for count in range(5)])
    words = [*small, f"model.path={model('bytes')}", "checkpoint.every=1", f"output_dir={tmp_path}"]
    alignlib.Run(alignlib.compose(words, data=rows, reward=score)).train()
    page = report.read_text()
    assert seen == [None, ["1"], ["2"]]
    assert all(
        text in page for text in ("finished", "Step 1<", "Step 3<", html.escape(HOSTILE[:-5]), "max_new_tokens: 12")
    )
    assert "\x1b" not in page
    assert [tag for tag, own in tags(page) if tag in ("script", "link") or own.keys() & {"src", "href"}] == []
    assert sum(tag == "svg" for tag, _ in tags(page)) > 10


def test_the_model_card_says_what_was_done_and_its_command_repeats_it(ppo, prompts_file, tmp_path):
    folder = tiny.train(*ppo, f"data.eval_path={prompts_file}", "model.lora.rank=2")
    card = ModelCard.load(folder / "model/README.md")
    first, last = (line["eval/reward"] for line in tiny.read_lines(folder / "metrics.jsonl") if "loss" not in line)
    assert (card.data.tags, card.data.base_model) == (["alignlib", "ppo"], None)  # a folder is no hub name
    assert re.search(rf"reward +{first:.4g} +{last:.4g}\n", card.text) and str(prompts_file) in card.text
    assert ModelCard.load(folder / "adapter/README.md").data.library_name == "peft"
    file = re.search(r"    alignlib (\S+yaml)", card.text)[1]
    again = tiny.train(str(folder / "model" / file), f"output_dir={tmp_path / 'again'}")
    assert_close(tiny.weights(again), tiny.weights(folder), atol=0, rtol=0)


def test_compare_ranks_runs_and_keeps_text_from_the_spreadsheet(ppo, tmp_path, monkeypatch, capsys):
    names = {"=cmd()": 1, "<b>": 2, "plain": 3}
    for name, seed in names.items():
        tiny.train(*ppo, f"seed={seed}").rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert main(["compare", *names, "--metric", "reward"]) == 0
    order = sorted(names, key=lambda name: -tiny.steps(name)[-1]["reward"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "finished" in line] == order
    with open("comparison.csv") as file:
        header, *rows = csv.reader(file)
    assert header[:5] == ["run", "status", "steps", "seed", "reward"]
    assert [(row[0], int(row[3])) for row in rows] == [("'" * (name[0] == "=") + name, names[name]) for name in order]
    page = (tmp_path / "comparison.html").read_text()
    assert "<b>" not in page and all(f"serie-{number} color-{number}" in page for number in range(3))
    assert main(["compare", ".", "--metric", "rewad"]) == 2
    assert "Did you mean reward?" in capsys.readouterr().err


@pytest.mark.parametrize(
    "word", ["log.project=${oc.env:OUR_TOKEN}", "reward.url='http://127.0.0.1:1/score?api_key=abc'"]
)
def test_a_secret_in_the_settings_is_refused_and_not_repeated(word, monkeypatch):
    monkeypatch.setenv("OUR_TOKEN", SECRET)
    with pytest.raises(alignlib.UserError, match="holds a token or a key") as caught:
        alignlib.compose(["reward=http", "reward.url=http://127.0.0.1:1", word])
    assert SECRET not in str(caught.value)


def test_a_secret_in_a_failure_reaches_no_file(ppo, tmp_path, monkeypatch):
    def score(responses):
        raise ValueError(f"refused: {SECRET}")

    monkeypatch.setenv("OUR_TOKEN", SECRET)
    with pytest.raises(alignlib.UserError, match=r"refused: \*"):
        alignlib.Run(alignlib.compose(ppo, reward=score)).train()
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


NOTEBOOK = """
import alignlib, dataclasses, datasets, sys

@alignlib.register("schedule", "halving")
@dataclasses.dataclass
class Halving:
    decays = False
    def shape(self, warmup, total): return lambda done: 0.5
    def lifted(self, share, floor): return share

def scaled(by):
    return lambda responses, stars: [by * each for each in stars]

rows = datasets.Dataset.from_dict({"prompt": list("abcdefg"), "stars": range(7)}).select([6, 5, 4, 3, 2])
words = [*sys.argv[1:], "optimizer.schedule=halving"]
places = {by: [f"parallel.devices={by}", f"output_dir={by}"] for by in (1, 2)}
configs = [alignlib.compose([*words, *own], data=rows, reward=scaled(by)) for by, own in places.items()]
for config in configs:
    alignlib.Run(config).train()
"""


def test_rows_a_closure_and_a_component_from_memory_reach_every_rank(small, model, tmp_path):
    result = tiny.command(*small, f"model.path={model()}", launcher=[sys.executable, "-c", NOTEBOOK], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [(tiny.steps(tmp_path / name)[0]["reward"], tiny.steps(tmp_path / name)[0]["lr"]) for name in "12"] == [
        (4, 5e-4),
        (8, 5e-4),
    ]


def test_an_edited_function_does_not_continue_a_run(ppo):
    alignlib.Run(alignlib.compose(ppo, reward=lambda responses: [len(each) for each in responses])).train()
    alignlib.Run(alignlib.compose(ppo, reward=lambda responses: [len(each) for each in responses])).train()
    with pytest.raises(alignlib.UserError, match="content of reward is different"):
        alignlib.Run(alignlib.compose(ppo, reward=lambda responses: [-len(each) for each in responses])).train()
