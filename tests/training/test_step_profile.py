"""The timings and the trace that a run records for its steps."""

import json

import pytest
from support import tiny


def test_each_step_says_where_its_time_went_and_one_is_traced(ppo):
    folder = tiny.train(*ppo, "log.profile_step=2")
    for line in tiny.steps(folder):
        phases = [line[f"seconds/{name}"] for name in ("sampling", "scoring", "updating", "waiting")]
        assert min(phases) > 0 and sum(phases) <= line["seconds"]
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"])
        assert line["peak_memory_gb"] > 0
    (trace,) = (folder / "profile").iterdir()
    assert trace.name == "train-step-2-rank-0.json"
    assert {"sampling", "updating"} <= {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
