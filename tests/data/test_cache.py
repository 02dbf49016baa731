"""The cache of tokenised sources."""

import json
import multiprocessing

import pytest
from support import tiny

from alignlib import UserError
from alignlib.data import cache
from alignlib.data.loading import train_readers

ROWS = [{"prompt": "ab", "completion": "c"}, {"prompt": "a long one", "completion": "d"}]


def tokens(inputs):
    return [(row.prompt, row.response) for row in inputs.data.batch(1, 10**6).rows]


def test_other_content_tokenizer_template_or_limits_give_other_tokens(read, model, tmp_path):
    folder, template = tmp_path / "model", tmp_path / "own.jinja"
    arguments = [f"model.path={folder}", f"data.template={template}"]
    tiny.save_byte_model(folder)
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    seen = [tokens(read(ROWS, "sft", *arguments))]
    rows = [ROWS[0] | {"completion": "e"}, ROWS[1]]  # a file of the same size
    seen.append(tokens(read(rows, "sft", *arguments)))
    tiny.save_byte_model(folder, merges=[("a", "b")])
    seen.append(tokens(read(rows, "sft", *arguments)))
    template.write_text("{% for m in messages %}{{ m.content }}!{% endfor %}")
    seen.append(tokens(read(rows, "sft", *arguments)))
    seen.append(tokens(read(rows, "sft", *arguments, "data.max_length=8")))
    seen.append(tokens(read(rows, "sft", *arguments, "data.max_length=8", "data.too_long=cut")))
    assert len(set(map(repr, seen))) == 6


def test_a_second_run_reads_the_cache_and_rebuilds_a_damaged_one(read, tmp_path):
    arguments = ["sft", f"data.cache_dir={tmp_path / 'cache'}"]
    expected = tokens(read(ROWS, *arguments))
    (file,) = tmp_path.glob("cache/*/*/examples.jsonl")
    made = file.stat().st_mtime_ns
    assert tokens(read(ROWS, *arguments, "seed=1", "train.batch_size=3")) == expected
    assert file.stat().st_mtime_ns == made
    file.write_bytes(file.read_bytes()[:-5])
    assert tokens(read(ROWS, *arguments)) == expected


def test_a_failed_or_killed_job_leaves_no_half_written_table(read, tmp_path):
    arguments = ["sft", f"data.cache_dir={tmp_path / 'cache'}"]
    with pytest.raises(UserError, match="line 3"):
        read([*ROWS, {"prompt": 5}], *arguments)
    assert not list(tmp_path.glob("cache/*/*/"))
    read(ROWS, *arguments)
    (table,) = tmp_path.glob("cache/*/*/")
    table.rename(table.with_name(f".{table.name}"))  # as a job that is killed leaves it
    read(ROWS, *arguments)
    assert list(tmp_path.glob("cache/*/*/")) == [table]


def test_a_table_keeps_its_stored_keys_and_a_newer_format_is_refused(read, tmp_path):
    arguments = ["sft", f"data.cache_dir={tmp_path / 'cache'}"]
    read(ROWS, *arguments)
    (file,) = tmp_path.glob("cache/*/*/table.json")
    facts = json.loads(file.read_text())
    assert (facts["format_version"], facts["account"]["layouts"]) == (1, ["prompts"])
    file.write_text(json.dumps(facts | {"format_version": 2}))
    with pytest.raises(UserError, match="has format version 2"):
        read(ROWS, *arguments)


@pytest.mark.parametrize("algorithm", ["sft", "lm", "kto"])
def test_the_number_of_workers_changes_neither_tokens_nor_stats(algorithm, read, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CHUNK", 10)
    rows = [{"prompt": str(at), "completion": "x" * (at % 5), "label": at % 3 > 0} for at in range(101)]
    one, three = (read(rows, algorithm, f"data.workers={n}", f"data.cache_dir={tmp_path / n}") for n in "13")
    assert tokens(one) == tokens(three)
    assert one.data.tables[0].stats == three.data.tables[0].stats


def test_jobs_that_start_together_tokenise_once(read, tmp_path, monkeypatch):
    path = tiny.write_rows(tmp_path / "a.jsonl", ROWS * 400)
    read(ROWS, "sft")  # makes the model
    write, context = cache._write, multiprocessing.get_context("fork")
    writes, start = context.Value("i", 0), context.Barrier(3)

    def counted(*arguments):
        with writes.get_lock():
            writes.value += 1
        write(*arguments)

    def job():
        start.wait()
        assert read(path, "sft").data.train.size == 800

    monkeypatch.setattr(cache, "_write", counted)
    jobs = [context.Process(target=job) for _ in range(3)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join(60)
    assert ([each.exitcode for each in jobs], writes.value) == ([0, 0, 0], 1)


@pytest.mark.parametrize("has_checksum", [True, False])  # the first release wrote none
def test_zeros_anywhere_in_a_table_have_it_rebuilt(has_checksum, read, tmp_path):
    inputs = read(ROWS * 3, "sft", f"data.cache_dir={tmp_path / 'cache'}")
    (folder,) = tmp_path.glob("cache/*/*/")
    intact = {file: file.read_bytes() for file in folder.iterdir()}
    for file, content in intact.items():
        for start, end in ((0, len(content)), (20, 24), (len(content) - 16, len(content))):
            if not has_checksum:
                (folder / "table.json").write_text((folder / "table.json").read_text().replace("checksum", "other"))
            file.write_bytes(content[:start] + bytes(end - start) + content[end:])
            cache.load_table(train_readers(inputs.config.data, "replies")[0], inputs.builder)
            assert {each: each.read_bytes() for each in folder.iterdir()} == intact


def test_damage_that_opening_a_large_table_misses_stops_one_run_and_is_rebuilt_by_the_next(read, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "BLOCK", 8)
    monkeypatch.setattr(cache, "CHECKED_BLOCKS", 2)
    arguments = ["sft", f"data.cache_dir={tmp_path / 'cache'}"]
    expected = tokens(read(ROWS, *arguments))
    (file,) = tmp_path.glob("cache/*/*/examples.jsonl")
    file.write_bytes(file.read_bytes().replace(b"a long", bytes(6)))
    with pytest.raises(UserError, match=r"is damaged\. Run the command again"):
        tokens(read(ROWS, *arguments))
    assert tokens(read(ROWS, *arguments)) == expected
