"""This version goes on from what the release stored, redoes none of its work, and gets the release's numbers.

make_fixtures.py wrote the archive, and scenarios.py has the commands. Work is observed from outside: by the files, and
by hooks on torch and tokenizers.
"""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import pytest
import tokenizers
import torch
from release import scenarios
from release.fixed_folder import unpacked
from release.results import assert_same_results, assert_same_values, assert_same_weights, read_json, read_lines
from release.scenarios import CACHE, EXPECTED, RUNS, STUDENT, STUDENT_WIDTH, TEACHER_WIDTH, go_on
from support.isolation import train_in_this_process

from alignlib import UserError
from alignlib.cli.main import main

IN_EVERY_TRAINING_FILE = "kettle"


@pytest.fixture(autouse=True)
def stored():
    with unpacked():
        yield


@dataclass
class Work:
    """What a block of code had the tokenizer and the models do."""

    tokenised: list[str] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)  # the texts that a model read without gradients
    widths: set[int] = field(default_factory=set)  # of the models that ran

    @property
    def tokenised_training_rows(self):
        return any(IN_EVERY_TRAINING_FILE in text for text in self.tokenised)

    @property
    def inferred_on_training_rows(self):
        """As sampling does, and annotating a rollout. A model's self-check at loading reads other tokens."""
        return any(IN_EVERY_TRAINING_FILE[:-1] in text for text in self.inferred)  # a prefill omits the last token


@contextmanager
def observed():
    work = Work()
    vocabulary = read_json(STUDENT / "tokenizer.json")["model"]["vocab"]
    letters = {index: token for token, index in vocabulary.items()}

    def note_pass(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            work.widths.add(module.embedding_dim)
            if module.num_embeddings == len(letters) and not torch.is_grad_enabled():
                work.inferred.append("".join(letters[index] for index in inputs[0].flatten().tolist()))

    def noting(method):
        def encode(tokenizer, texts, *arguments, **options):
            work.tokenised.append(str(texts))
            return method(tokenizer, texts, *arguments, **options)

        return encode

    names = ("encode", "encode_batch", "encode_batch_fast")
    spies = {name: noting(getattr(tokenizers.Tokenizer, name)) for name in names}
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(note_pass),
        mock.patch.multiple(tokenizers.Tokenizer, **spies),
    ):
        yield work


def is_mark(file):
    """Whether a file is an empty one by which jobs take turns, or note that a table has been checked."""
    return file.suffix == ".lock" or file.name.startswith("checked-")


def files_in(folder):
    """Each file's content, and its time, which tells if it was written again with the same content."""

    def written(file):  # reading stored responses cuts off any torn line, which always sets the time
        return None if file.parent.name.startswith("responses-") else file.stat().st_mtime_ns

    files = (file for file in folder.rglob("*") if file.is_file() and not is_mark(file))
    return {str(file): (written(file), file.read_bytes()) for file in files}


def continued(name):
    """Goes on with a scenario, checks what holds for all of them, and returns the work that it took."""
    cache = files_in(CACHE)
    with observed() as work:
        folder = go_on(name)
    assert files_in(CACHE) == cache
    assert not work.tokenised_training_rows
    assert_same_results(folder, EXPECTED / name)
    return work


def resumed(name):
    """A run that started again would get the same numbers, but its first steps would have other times."""
    first_steps = read_lines(RUNS / name / "metrics.jsonl")
    continued(name)
    lines = read_lines(RUNS / name / "metrics.jsonl")
    assert lines[: len(first_steps)] == first_steps
    return [line for line in lines[len(first_steps) :] if "loss" in line]


def test_ppo_resumes_with_its_adapter_its_kl_factor_its_score_moments_and_its_best_checkpoint():
    state = read_json(RUNS / "ppo-lora/checkpoints/step-2/state.json")["components"]
    assert state["algorithm.kl"]["factor"] != 1 and state["algorithm.score"]["count"] == 7
    assert [line["step"] for line in resumed("ppo-lora")] == [3, 4]
    best, released = (read_json(folder / "ppo-lora/run.json")["best"] for folder in (RUNS, EXPECTED))
    assert released["step"] <= 2  # so it is known only from the checkpoint
    assert_same_values(best, released)


def test_distillm_resumes_with_its_replay_buffer():
    assert resumed("replay")[0]["replayed"] == 1


def test_sft_resumes_with_its_added_tokens_and_the_rows_that_it_held_out():
    assert [line["step"] for line in resumed("chats")] == [3, 4]


@pytest.mark.parametrize("name", ["ppo-lora", "chats"])
def test_a_checkpoint_exports_to_the_model_that_the_release_exported(name, tmp_path):
    assert main(["export", str(RUNS / name / "checkpoints/step-2"), str(tmp_path / "model")]) == 0
    assert_same_weights(tmp_path / "model", RUNS / name / "model")
    for file, key in (("tokenizer.json", "added_tokens"), ("generation_config.json", "eos_token_id")):
        assert read_json(tmp_path / "model" / file)[key] == read_json(RUNS / name / "model" / file)[key]


def test_a_run_whose_tokens_are_corrected_is_told_so_once_and_goes_on_with_the_new_ones(capfd):
    first_steps = read_lines(RUNS / "marked/metrics.jsonl")
    lines = read_lines(go_on("marked") / "metrics.jsonl")
    assert "This version corrects how the run's data becomes tokens" in "".join(capfd.readouterr())
    assert lines[: len(first_steps)] == first_steps
    now, released = (
        [each["loss"] for each in found if "loss" in each]
        for found in (lines, read_lines(EXPECTED / "marked/metrics.jsonl"))
    )
    assert len(now) == 4 and now[2] != pytest.approx(released[2], abs=1e-4)
    go_on("marked")
    assert "corrects" not in "".join(capfd.readouterr())


def test_without_its_cache_such_a_run_is_told_the_likely_cause_and_how_to_go_on():
    shutil.rmtree(CACHE)
    with pytest.raises(UserError, match=r"(?s)this version corrects how they become tokens.*allow_changes=true"):
        go_on("marked")
    scenarios.perform("marked", f"{scenarios.SCENARIOS['marked'].then} checkpoint.allow_changes=true")
    assert read_lines(RUNS / "marked/metrics.jsonl")[-1]["step"] == 4


def test_a_run_whose_file_has_changed_is_not_taken_for_a_corrected_one():
    (file := scenarios.DATA / "marked.jsonl").write_text(file.read_text().replace("and", "or"))
    with pytest.raises(UserError, match="the content of data is different"):
        go_on("marked")


def test_a_stream_whose_later_tokens_are_corrected_is_told_so_and_goes_on(capfd):
    assert read_lines(go_on("marked-stream") / "metrics.jsonl")[-1]["step"] == 4
    assert "This version corrects how some rows become tokens" in "".join(capfd.readouterr())


def test_eval_scores_a_corrected_run_on_the_rows_that_it_held_out(tmp_path, monkeypatch):
    train_in_this_process(monkeypatch)
    assert main(["eval", str(RUNS / "marked"), "eval.metrics=[perplexity]", f"output_dir={tmp_path}"]) == 0
    assert read_json(tmp_path / "results.json")["examples"] == 2


def test_a_training_job_learns_from_stored_rollouts_and_samples_nothing():
    rollouts = files_in(RUNS / "rollouts/experience")
    assert not continued("rollouts").inferred_on_training_rows
    assert files_in(RUNS / "rollouts/experience") == rollouts


def test_a_rollout_job_finds_that_its_steps_are_stored():
    rollouts = files_in(RUNS / "rollouts/experience")
    with observed() as work:
        scenarios.perform("rollouts", scenarios.STORED["rollouts"].first)
    assert not work.widths
    assert files_in(RUNS / "rollouts/experience") == rollouts


@pytest.mark.parametrize("name", ["reference-file", "cached-reference", "teacher-responses"])
def test_a_model_whose_outputs_are_stored_does_not_run(name):
    assert continued(name).widths == {STUDENT_WIDTH}


@pytest.mark.parametrize("name", ["text-tokens", "pair-tokens", "mixed-tokens"])
def test_a_new_run_reads_the_token_cache(name):
    assert not continued(name).tokenised_training_rows


def test_without_the_cache_the_work_is_seen_and_gives_the_same_responses():
    """So the tests above can fail."""
    shutil.rmtree(CACHE)
    with observed() as work:
        folder = go_on("teacher-responses")
    assert work.tokenised_training_rows and work.inferred_on_training_rows and TEACHER_WIDTH in work.widths
    assert_same_results(folder, EXPECTED / "teacher-responses")


def test_a_sweep_finds_its_folder_keeps_its_finished_jobs_and_numbers_a_new_one_after_them():
    (folder,) = RUNS.glob("sweep-*")

    def finished_work():
        metrics = [(folder / job / "metrics.jsonl").read_bytes() for job in "01"]
        return metrics, files_in(folder / "0/model"), files_in(folder / "1/model"), files_in(CACHE)

    before = finished_work()
    assert go_on("sweep") == folder
    assert finished_work() == before
    assert_same_results(folder / "2", EXPECTED / "sweep/2")
    jobs, released = (read_json(each / "sweep.json")["jobs"] for each in (folder, EXPECTED / "sweep"))
    assert [(job["settings"], job["status"]) for job in jobs] == [(job["settings"], job["status"]) for job in released]


def test_eval_scores_a_run_on_the_rows_that_it_held_out_and_writes_the_same_results_file():
    go_on("chats")  # as the release had, when it scored this run
    cache = files_in(CACHE)
    results, released = (read_json(folder / "results.json") for folder in (go_on("eval"), EXPECTED / "eval"))
    assert files_in(CACHE) == cache
    assert released.keys() <= results.keys()
    assert_same_values(results["metrics"], released["metrics"])
    assert_same_values(results, {key: released[key] for key in ("format_version", "model", "examples")})


def test_compare_reads_every_run_folder(tmp_path):
    assert main(["compare", str(RUNS), "--output", str(tmp_path / "all")]) == 0
    table = (tmp_path / "all.csv").read_text()
    assert all(name in table for name in ("ppo-lora", "replay", "chats", "sweep-"))


@pytest.mark.parametrize("lost", ["run.json", "config.yaml", "model/model.safetensors"])
def test_a_run_that_has_moved_and_lost_a_file_gives_its_model_again(lost, tmp_path, monkeypatch):
    train_in_this_process(monkeypatch)
    moved = shutil.copytree(RUNS / "chats", tmp_path / "moved")
    (moved / lost).unlink()
    assert main(["resume", str(moved)]) == 0
    assert (moved / lost).exists()
    assert_same_weights(moved / "model", RUNS / "chats/model")
