"""benchmarks/same_as_release.py notices the smallest difference, and reuses a result only for the same inputs."""

import json

import numpy
import pytest
from safetensors.numpy import save_file
from same_as_release import fingerprint, report

STEP = {"step": 1, "loss": 0.5, "seconds": 1.0, "peak_memory_gb": 1.0}
WEIGHT = numpy.ones(3, numpy.float32)


def run_folder(path, steps=(STEP,), response="a", weights=(("w", WEIGHT),)):
    (path / "model").mkdir(parents=True)
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in steps))
    (path / "samples.jsonl").write_text(json.dumps({"step": 1, "response": response}) + "\n")
    save_file(dict(weights), path / "model/model.safetensors")
    return path


@pytest.mark.parametrize(
    ("change", "same", "shown"),
    [
        ({"steps": [STEP | {"seconds": 2.0, "peak_memory_gb": 2.0}]}, True, "2.00 times"),
        ({"steps": [STEP | {"turns": 1}]}, True, "New since the release: turns"),
        ({"steps": [STEP | {"loss": numpy.nextafter(0.5, 1)}]}, False, "loss was 0.5, and is 0.5000000000000001"),
        ({"steps": [{"step": 1, "seconds": 1.0}]}, False, "loss was 0.5, and is missing"),
        ({"steps": [STEP, STEP]}, False, "had 1 lines, and has 2"),
        ({"response": "b"}, False, "response was 'a', and is 'b'"),
        ({"weights": {"w": numpy.nextafter(WEIGHT, 2)}}, False, "model/w differs"),
        ({"weights": {"w": WEIGHT.astype(numpy.float16)}}, False, "and is float16"),
        ({"weights": {"v": WEIGHT}}, False, "model/w is missing"),
    ],
)
def test_only_costs_and_new_metrics_may_differ(change, same, shown, tmp_path, capsys):
    released, current = run_folder(tmp_path / "released"), run_folder(tmp_path / "current", **change)
    assert report({"run": released}, {"run": current}, failures={}, tolerance=0) == same
    assert shown in capsys.readouterr().out


def test_a_kept_result_is_found_by_the_content_of_its_inputs_wherever_they_lie(tmp_path):
    def inputs(name, weight=WEIGHT, setting="seed=0"):
        return fingerprint([f"model.path={run_folder(tmp_path / name, weights={'w': weight})}/model", setting])

    assert inputs("one") == inputs("moved")
    assert len({inputs("same"), inputs("other-weights", WEIGHT * 2), inputs("other-seed", setting="seed=1")}) == 3
