"""What `alignlib inspect` prints."""

from support import tiny


def test_inspect_shows_the_stats_the_lengths_and_the_trained_tokens_with_no_weights(tmp_path):
    folder = tiny.save_byte_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    path = tiny.write_rows(
        tmp_path / "a.jsonl", [{"prompt": "q\x1b[2J", "completion": "r"}, {"prompt": "p", "completion": ""}]
    )
    result = tiny.command("inspect", "algorithm=sft", f"model.path={folder}", f"data.path={path}", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    for text in ("read 2 rows", "Dropped 1 row with an empty reply", "median 8", "####", "<s>q\\x1b[2J[[r</s>]]"):
        assert text in result.stdout
    assert not (tmp_path / "runs").exists()
