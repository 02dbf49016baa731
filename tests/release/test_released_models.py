"""The first release loaded Qwen3.5 without its tower, adapted Gemma-3's tower, and did not adapt gpt-oss's experts."""

import shutil
import tarfile

import pytest
from release.make_model_fixtures import HERE, RUNS, arguments
from support import tiny
from support.together import crashed_copy
from torch.testing import assert_close

from alignlib.cli.main import main
from alignlib.core.batch import Batch, Row

ROW = Row([1, 5, 9], [13, 20, 7])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released-models")
    with tarfile.open(HERE / "release-1-models.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def log_probs(folder):
    return tiny.plain_log_probs(tiny.plain_model(folder), ROW).detach()


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_exports_and_resumes(name, home, tmp_path):
    run, start = home / "runs" / name, home / RUNS[name][0]
    expected = log_probs(run / "model")
    assert (expected - log_probs(start)).abs().max() > 1e-3
    main(["export", str(run / "checkpoints/step-2"), str(tmp_path / "export"), "--base", str(start)])
    assert type(tiny.plain_model(tmp_path / "export")) is type(tiny.plain_model(start))
    assert_close(log_probs(tmp_path / "export"), expected, atol=1e-5, rtol=0)

    resumed = tiny.train(*arguments(name, home), f"output_dir={crashed_copy(run, tmp_path / 'run', 1)}")
    assert tiny.steps(resumed)[0] == tiny.steps(run)[0]
    assert tiny.steps(resumed)[1]["loss"] == pytest.approx(tiny.steps(run)[1]["loss"], abs=1e-5)
    if "gpt_oss" not in name:  # whose experts now learn too
        assert_close(log_probs(resumed / "model"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in RUNS if "lora" in name])
def test_an_adapter_goes_on(name, home, tmp_path):
    if tiny.OLD_TRANSFORMERS and "qwen3_5" in name:
        pytest.skip("it gives this fixture's base another tokenizer than the one that the adapter was saved with")
    adapter = shutil.copytree(home / "runs" / name / "adapter", tmp_path / "adapter")
    own = [word for word in arguments(name, home) if "lora.rank" not in word]
    actual = tiny.session(*own, f"model.adapter={adapter}").policy.log_probs(Batch([ROW]))
    plain = tiny.plain_model(home / "runs" / name / "model").double()
    plain.set_experts_implementation("eager")  # the grouped kernel has no fp64
    exact = tiny.plain_log_probs(plain, ROW)
    assert_close(actual, tiny.at_targets(exact, ROW).float(), atol=1e-5, rtol=0)
