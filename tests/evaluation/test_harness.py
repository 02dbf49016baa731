"""`lm-eval` on the model as it is placed, against the harness's own result on the export."""

import json

import lm_eval
import pytest
import yaml
from lm_eval.tasks import TaskManager
from support import tiny
from support.together import run_together

from alignlib.core.errors import UserError

TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "{{[chosen, rejected]}}", "doc_to_target": 0},
    "finish": {"output_type": "loglikelihood", "doc_to_target": "chosen"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{rejected * 12}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "the quick brown fox jumps over a lazy dog",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
    },
}


def test_tasks_give_the_harness_s_own_numbers_under_zero3(offline, model, pairs_file, tmp_path):
    data = {"data_files": {"test": str(pairs_file)}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "prompt"}
    files = [str(tmp_path / f"{name}.yaml") for name in TASKS]
    for name, own in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, "target_delimiter": "", **own}))
    words = [*offline, "algorithm=sft", f"model.path={model('llama')}", "eval.metrics=[lm-eval]"]
    run = run_together(2, {"run": [*words, f"eval.tasks={json.dumps(files)}", "parallel=zero3"]}, tmp_path)("run")
    ours = tiny.read_lines(run / "metrics.jsonl")[-1]

    manager, source = TaskManager(include_defaults=False), {"pretrained": str(run / "model"), "dtype": "float32"}
    theirs = lm_eval.simple_evaluate("hf", source, files, device="cpu", task_manager=manager, bootstrap_iters=0)
    expected = {
        f"eval/{task}/{key.removesuffix(',none')}": value
        for task, values in theirs["results"].items()
        for key, value in values.items()
        if key.endswith(",none") and "stderr" not in key
    }
    assert {"eval/choose/acc_norm", "eval/finish/perplexity", "eval/read/bits_per_byte"} <= expected.keys()
    assert expected["eval/write/chrf"] > 0
    assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert ours["eval/choose/acc_sem"] >= 0

    with pytest.raises(UserError, match=r"eval\.tasks"):
        tiny.train(*words, f"eval.tasks={tmp_path / 'absent.yaml'}", f"output_dir={tmp_path / 'refused'}")
