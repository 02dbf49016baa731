"""Plugins that were written for the release still load, resume from its checkpoints, and get its numbers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from release import scenarios
from release.fixed_folder import unpacked
from release.results import assert_same_results, read_lines
from release.scenarios import EXPECTED, RUNS, WITH_PLUGINS


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """They run in a process of their own, since a registered name cannot be taken back."""
    folder = tmp_path_factory.mktemp("plugins")
    with unpacked():
        shutil.copytree(RUNS, folder / "before")
        command = [sys.executable, "-m", scenarios.__name__, *WITH_PLUGINS]
        environment = scenarios.with_plugins(dict(os.environ))
        result = subprocess.run(
            command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        shutil.copytree(RUNS, folder / "after")
        shutil.copytree(EXPECTED, folder / "released")
    return folder


@pytest.mark.parametrize("name", WITH_PLUGINS)
def test_a_plugin_of_the_release_gets_the_same_numbers(name, results):
    if (error := results / "after" / f"{name}.error").exists():
        pytest.fail(error.read_text(), pytrace=False)
    assert_same_results(results / "after" / name, results / "released" / name)
    if WITH_PLUGINS[name].first:  # had it started again, its first steps would have other times
        before, after = (read_lines(results / when / name / "metrics.jsonl") for when in ("before", "after"))
        assert after[: len(before)] == before
