"""Which cached rows a step takes."""

from collections import Counter

from support import tiny
from support.data_rows import everything, numbered, prompts


def test_each_epoch_takes_every_row_once_in_an_order_set_by_the_seed(read, prompts_file):
    def order(steps, *arguments):
        data = read(prompts_file, "ppo", "data.shuffle=true", *arguments).data
        return [row.record.prompt for step in steps for row in data.batch(step, 3).rows]

    assert sorted(order([1, 2, 3])) == sorted(order([4, 5, 6])) == sorted(tiny.PROMPTS)
    assert order([4, 5, 6]) != order([1, 2, 3]) != order([1, 2, 3], "seed=1")
    assert order([5]) == order(range(1, 6))[-3:]
    assert order([1, 2, 3], "data.shuffle=false") == tiny.PROMPTS


def test_sources_are_joined_or_mixed_by_weight(read, tmp_path):
    small, large = numbered(tmp_path / "s.jsonl", 10, "s"), numbered(tmp_path / "l.jsonl", 90, "l")
    assert len(set(everything(read(None, "sft", f"data.sources=[{small},{large}]", "data.shuffle=true")))) == 100
    mix = f"data.sources=[{{path:{small},weight:3}},{{path:{large},weight:1}}]"
    train = read(None, "sft", mix, "data.shuffle=true").data.train
    steps = [prompts(train.take(step, 20)) for step in range(1, 16)]
    assert {sum(prompt[0] == "s" for prompt in step) for step in steps} == {15}
    # Over three epochs, no row comes again before the others of its source have.
    times = Counter(prompt for step in steps for prompt in step)
    assert {count for prompt, count in times.items() if prompt[0] == "s"} == {22, 23}
    assert {count for prompt, count in times.items() if prompt[0] == "l"} == {1}


def test_the_lightest_source_is_still_drawn(read, tmp_path):
    heavy, light = numbered(tmp_path / "a.jsonl", 30), numbered(tmp_path / "b.jsonl", 1, "b")
    mix = f"[{{path:{heavy},weight:999}},{{path:{light},weight:1}}]"
    assert "b0" in everything(read(None, "sft", f"data.sources={mix}"))
