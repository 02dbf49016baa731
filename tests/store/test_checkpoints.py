"""The checkpoint format, and what happens when a checkpoint is cut short or damaged."""

import json
import shutil

import pytest
from safetensors import safe_open
from support import tiny
from support.experiments import assert_same_run
from support.run_files import checkpoint_names
from support.together import crashed_copy

from alignlib import UserError
from alignlib.store import checkpoint


@pytest.fixture
def finished(ppo):
    return tiny.train(*ppo, "checkpoint.every=1")


def test_the_format_is_safetensors_and_json_in_pieces(ppo, monkeypatch):
    monkeypatch.setattr("alignlib.store.pieces.PIECE_BYTES", 20_000)
    folder = tiny.train(*ppo) / "checkpoints" / "step-3"
    manifest, state = (json.loads((folder / name).read_text()) for name in ("manifest.json", "state.json"))
    assert manifest["format_version"] == 1
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *manifest["sha256"]}
    pieces = list(folder.glob("policy-*.safetensors"))
    assert len(pieces) == len(manifest["sha256"]) - 1 > 10
    assert max(piece.stat().st_size for piece in pieces) < 40_000
    keys = {key for piece in pieces for key in safe_open(piece, "pt").keys()}  # noqa: SIM118
    names = state["learners"]["policy"]["shapes"]
    assert keys == {f"{slot}/{name}" for name in names for slot in ("weight", "exp_avg", "exp_avg_sq")}
    assert {"model.transformer.wte.weight", "value_head.bias"} <= names.keys()
    assert (state["step"], state["components"].keys()) == (3, {"algorithm.score", "algorithm.kl"})


def test_a_save_cut_short_leaves_the_one_before_and_says_so(ppo, finished, tmp_path, monkeypatch, capsys):
    arguments, publish = (
        [*ppo, "checkpoint.every=1", "checkpoint.keep=1", f"output_dir={tmp_path / 'cut'}"],
        checkpoint.storage.publish,
    )

    def die_at_step_two(unfinished, path):
        if path.name == "step-2":
            monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process cleans nothing up
            raise KeyboardInterrupt
        publish(unfinished, path)

    monkeypatch.setattr(checkpoint.storage, "publish", die_at_step_two)
    with pytest.raises(KeyboardInterrupt):
        tiny.train(*arguments)
    monkeypatch.undo()
    assert checkpoint_names(tmp_path / "cut") == [".step-2", "step-1"]
    with (tmp_path / "cut" / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')
    assert_same_run(tiny.train(*arguments), finished, tolerance=0)
    assert "The save of step-2 was cut short" in (shown := capsys.readouterr().out)
    assert "Resuming from" in shown
    assert [line["step"] for line in tiny.steps(finished)] == [1, 2, 3]
    assert (tmp_path / "cut/earlier/attempt/metrics.jsonl").read_text().startswith('{"step": 2')


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("policy-00001.safetensors", flip_a_byte),
        ("policy-00001.safetensors", lambda path: path.unlink()),
        ("state.json", flip_a_byte),
        ("manifest.json", lambda path: path.write_text("")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(name, damage, ppo, finished, tmp_path, capsys):
    copy = crashed_copy(finished, tmp_path / "copy", 3)
    damage(copy / "checkpoints" / "step-3" / name)
    assert_same_run(tiny.train(*ppo, f"output_dir={copy}"), finished, tolerance=0)
    assert "step-3 is damaged" in capsys.readouterr().out
    assert checkpoint_names(copy) == ["damaged-step-3", "step-2", "step-3"]


def test_a_run_never_starts_afresh_over_damaged_or_newer_checkpoints(ppo, finished):
    for step in (2, 3):
        flip_a_byte(finished / f"checkpoints/step-{step}/state.json")
    with pytest.raises(UserError, match="Every checkpoint"):
        tiny.train(*ppo, "train.max_steps=4")
    (finished / "checkpoints/step-3/manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="Upgrade alignlib"):
        tiny.train(*ppo, "train.max_steps=4")
