"""`alignlib compare`: the table, the CSV and the page."""

import csv

from support import tiny

from alignlib.cli.main import main
from alignlib.reporting.comparison import Comparison
from alignlib.store.folder import RunFolder
from alignlib.store.results import Result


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
    assert [(row[0], int(row[3])) for row in rows] == [(name.replace("=", "'="), names[name]) for name in order]
    page = (tmp_path / "comparison.html").read_text()
    assert "<b>" not in page and all(f"serie-{number} color-{number}" in page for number in range(3))
    assert main(["compare", *names, "--metric", "kl"]) == 0
    order = sorted(names, key=lambda name: tiny.steps(name)[-1]["kl"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "finished" in line] == order
    assert main(["compare", ".", "--metric", "rewad"]) == 2
    assert "Did you mean reward?" in capsys.readouterr().err


def test_a_key_of_the_users_own_choosing_is_a_difference_even_if_one_run_lacks_it(tmp_path):
    results = []
    for name, kwargs in {"plain": {}, "brief": {"enable_thinking": False}}.items():
        facts = {"status": "finished", "config": {"seed": 1, "data": {"template_kwargs": kwargs}}}
        results.append(Result(RunFolder(tmp_path / name), facts))
    header, *rows = Comparison(results, None, None).rows()
    assert header[3:-1] == ["data.template_kwargs.enable_thinking"]
    assert {row[0]: row[3] for row in rows} == {"plain": None, "brief": "false"}
