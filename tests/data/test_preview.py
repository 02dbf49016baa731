"""What `alignlib inspect` prints."""

import itertools
import json

import pytest
import transformers
from support import tiny
from support.data_rows import SHORT, chat, numbered

from alignlib.cli.main import main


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


def inspected(capfd, *arguments):
    """The objects that `inspect --json` prints, and its stderr."""
    capfd.readouterr()
    assert main(["inspect", "--json", *map(str, arguments)]) == 0
    printed = capfd.readouterr()
    return [json.loads(line) for line in printed.out.splitlines()], printed.err


def test_json_has_every_row_with_its_ids_and_mask_and_leaves_the_account_to_stderr(model, capfd, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": chat("a", "b", "c", "é")}] * 5)
    held = tiny.write_rows(tmp_path / "b.jsonl", [{"messages": chat("d", "e")}])
    (tmp_path / "short.jinja").write_text(SHORT)
    arguments = ["algorithm=sft", f"model.path={model('bytes')}", f"data.template={tmp_path / 'short.jinja'}"]
    arguments += [f"data.path={path}", f"data.eval_path={held}"]
    rows, account = inspected(capfd, *arguments)
    assert "read 5 rows" in account
    origins = [(f"{path}, line {number}", "train") for number in range(1, 6)] + [(f"{held}, line 1", "held_out")]
    assert [(row["origin"], row["split"]) for row in rows] == origins
    first, decode = rows[0], transformers.AutoTokenizer.from_pretrained(model("bytes")).decode
    assert decode(first["ids"]) == first["text"] == "u:a</s>a:b</s>u:c</s>a:é</s>"
    assert decode(list(itertools.compress(first["ids"], first["mask"]))) == "b</s>é</s>"
    assert (len(first["mask"]), first["mask"].index(1)) == (len(first["ids"]), first["prompt_length"])
    assert inspected(capfd, *arguments, "data.streaming=true", "data.window=2", "train.max_steps=1")[0] == rows


@pytest.mark.parametrize(("algorithm", "trained"), [("dpo", 2), ("reward-model", 0)])
def test_json_gives_both_sides_of_as_many_pairs_as_are_asked_for(algorithm, trained, model, capfd, tmp_path):
    arguments = [
        f"algorithm={algorithm}",
        f"model.path={model('bytes')}",
        f"data.path={numbered(tmp_path / 'a.json', 5)}",
    ]
    rows, _ = inspected(capfd, *arguments, "--rows", 2)
    assert [(row["example"], row["side"], sum(row["mask"])) for row in rows] == [
        (number, side, trained) for number in range(2) for side in ("chosen", "rejected")
    ]
