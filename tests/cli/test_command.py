"""The command as users run it: real processes and real launchers."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
import transformers
from support import tiny
from torch.testing import assert_close

from alignlib import UserError
from alignlib.reporting.terminal import printable


@pytest.fixture(scope="module")
def opt(small, model, prompts_file):
    path = model("opt")
    return [
        *small,
        "algorithm=ppo",
        "model=opt-1.3b",
        f"model.path={path}",
        *tiny.reward("vowels"),
        f"data.eval_path={prompts_file}",
    ]


@pytest.fixture(scope="module")
def two_ranks(opt, tmp_path_factory):
    """A run whose workers we start ourselves, with no compiler to be found."""
    cwd = tmp_path_factory.mktemp("cwd")
    result = tiny.command(*opt, "parallel=zero3", "parallel.devices=2", cwd=cwd, env={"PATH": ""})
    assert result.returncode == 0, result.stderr
    (folder,) = (cwd / "runs").iterdir()
    return folder, result


def test_the_run_folder_holds_the_facts_the_metrics_and_the_samples(two_ranks):
    folder, _ = two_ranks
    assert re.fullmatch(r"ppo-opt\d+-\d{8}-\d{6}", folder.name)
    facts = json.loads((folder / "run.json").read_text())
    assert (facts["format_version"], facts["status"], facts["ranks"]) == (1, "finished", 2)
    assert facts["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert {len(facts["fingerprints"][name]) for name in ("data", "model")} == {64}
    assert [line["step"] for line in tiny.steps(folder)] == [1, 2, 3]
    assert {"loss", "grad_norm", "lr", "tokens", "seconds", "reward", "kl"} <= tiny.steps(folder)[0].keys()
    samples = tiny.read_lines(folder / "samples.jsonl")
    assert (len(samples), list(samples[0])) == (12, ["step", "prompt", "response", "reward"])


def test_the_sharded_model_loads_whole_and_generates_in_plain_transformers(two_ranks):
    folder = two_ranks[0] / "model"
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert all(weight.numel() for weight in model.parameters())
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("the soup", return_tensors="pt")
    assert model.generate(**inputs, min_new_tokens=3, max_new_tokens=3).shape == (1, 12)


def test_piped_output_is_plain_lines_and_other_libraries_print_to_the_log(two_ranks):
    folder, result = two_ranks
    assert result.stderr == ""
    assert not re.search("[\x1b\r]|Setting accelerator", result.stdout)
    assert "Setting accelerator" in (folder / "logs" / "rank-0.log").read_text()  # DeepSpeed says so
    assert len(re.findall(r"^step \d/3  reward \S+  kl \S+ .* tok/s  \S+ left$", result.stdout, re.M)) == 3
    assert re.search(r"Held-out +before +after\nreward ", result.stdout)
    assert result.stdout.endswith(f"The model is in runs/{folder.name}/model\n")


def test_the_saved_config_repeats_the_run_on_another_layout(two_ranks, tmp_path):
    folder, _ = two_ranks
    again = tiny.train(str(folder / "config.yaml"), "parallel=single", "parallel.devices=1", f"output_dir={tmp_path}")
    assert_close(tiny.weights(again), tiny.weights(folder), atol=1e-4, rtol=0)


def test_a_terminal_gets_a_progress_bar(opt, tmp_path):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "alignlib", *opt, f"output_dir={tmp_path}"]
    with subprocess.Popen(
        words, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100", "LC_ALL": "C.UTF-8"}
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # how a pseudo-terminal ends
            while True:
                shown += os.read(ours, 4096)
    assert re.search(r"━.*3/3.* reward .* kl .* tok/s .* left", shown.decode())


def test_one_ranks_failure_stops_all_and_is_shown_once(opt, tmp_path):
    arguments = [*tiny.reward("raises_on_the_last_rank"), "parallel.devices=2", f"output_dir={tmp_path}"]
    result = tiny.command(*opt, *arguments)
    assert result.returncode == 2
    assert re.fullmatch(r"Error: The reward function \S+ raised KeyError.*\n", result.stderr)
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"


def test_a_model_that_cannot_be_downloaded_is_named_with_what_to_do(tmp_path):
    with pytest.raises(UserError, match=r"(?s)could not download .* facebook/opt-66b.*hf auth login.*model\.path=DIR"):
        tiny.train("model=opt-66b", f"output_dir={tmp_path}")


def test_an_algorithm_that_cannot_use_an_encoder_decoder_refuses_it(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(UserError, match="an encoder-decoder"):
        tiny.train("algorithm=lm", f"model.path={tmp_path / 't5'}", f"output_dir={tmp_path / 'run'}")


def test_text_cannot_steer_the_terminal(ppo, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("[red]a\x1b]0;title\x07")
    tiny.train(*ppo, f"data.path={tmp_path / 'a.txt'}")
    assert r"[red]a\x1b]0;title\x07" in capsys.readouterr().out
    assert printable("a\u202eb\x9b") == r"a\u202eb\x9b"
