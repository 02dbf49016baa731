"""Rows that went through another tool train the same tokens as the rows themselves."""

import json

import datasets
import pandas
import pytest
from support.data_rows import SHORT, chat, shown
from support.raw_rows import reader, written

from alignlib.data.cache import load_table

CALL = {"type": "function", "function": {"name": "add", "arguments": {"terms": [1, 2], "unit": "m"}}}
TOOL = {"name": "add", "parameters": {"required": ["terms", "unit"]}}
USES_TOOL = [
    *chat("Sum?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
]
ROWS = {
    "chats": [
        {"messages": chat('It\'s "so",\nhe said', "C:\\new é", "a", "b"), "tools": []},
        {"messages": [*USES_TOOL, {"role": "assistant", "content": "3"}], "tools": [TOOL]},
    ],
    "pairs": [{"prompt": chat(text), "chosen": chat("", "Yes")[1:], "rejected": chat("", "No")[1:]} for text in "ab"],
    "history": [{"instruction": "e", "output": "007", "history": [["a", "b"], ["c", "d"]]}],
}
WRITERS = {
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "pandas.tsv": lambda rows, path: pandas.DataFrame(rows).to_csv(path, sep="\t"),
    "pandas.json.xz": lambda rows, path: pandas.DataFrame(rows).to_json(path),
    "pandas.parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path),
    "pandas.xlsx": lambda rows, path: pandas.DataFrame(rows).to_excel(path),
    "again.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_pandas().to_csv(path),
    "datasets.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path),
    "datasets.json": lambda rows, path: datasets.Dataset.from_list(rows).to_json(path),
    "datasets": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
    "mixed.csv": lambda rows, path: datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_csv(path),
}


def tokens(table):
    return [(row.prompt, row.response, row.ignored) for at in range(len(table)) for row in table[at].rows]


@pytest.mark.parametrize(("name", "algorithm"), [("chats", "sft"), ("pairs", "dpo"), ("history", "sft")])
def test_nested_rows_survive_every_writer(name, algorithm, read, tmp_path):
    inputs = read(ROWS[name], algorithm, "data.template=chatml", "data.max_length=1000")
    assert inputs.data.train.size == len(ROWS[name])
    for file, write in WRITERS.items():
        write(ROWS[name], tmp_path / file)
        assert tokens(load_table(reader(tmp_path / file), inputs.builder)) == tokens(inputs.data.tables[0]), file


def test_lines_that_are_lists_of_messages_train_as_chats(read, tmp_path):
    path = written(tmp_path / "a.jsonl", "".join(json.dumps(chat(*texts)) + "\n" for texts in ("ab", "cd")))
    inputs = read(path, "sft", f"data.template={written(tmp_path / 'short.jinja', SHORT)}")
    assert shown(inputs) == ["u:a</s>a:[[b</s>]]", "u:c</s>a:[[d</s>]]"]


def test_held_out_rows_and_the_pretraining_text_follow_the_same_rules(read, tmp_path):
    for name in ("training", "testing"):
        written(tmp_path / f"data/{name}.CSV", f"sep=;\r\nOur rows\r\n\r\nPrompt;Text\r\n{name};{name} text\r\n")
    folder = tmp_path / "data"
    inputs = read(folder, "ppo", "data.eval_split=test", f"pretrain.path={folder}", "pretrain.column=text")
    assert shown(inputs) == ["<s>training"]
    assert [example.rows[0].record.prompt for example in inputs.data.held_out] == ["testing"]
    (block,) = inputs.corpus.next(1).rows
    assert inputs.template.tokenizer.decode(block.response) == "training text</s>"
