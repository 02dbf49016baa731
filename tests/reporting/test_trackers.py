"""wandb in offline mode and TensorBoard, read back from the files that they write."""

import json
import re

import pytest
from support import tiny
from support.together import crashed_copy
from support.wandb_files import wandb_records
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SECRET = "s3cr3t-0123456789abcdef0123456789abcdef0"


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
