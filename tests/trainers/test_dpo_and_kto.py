"""DPO and KTO against plain transformers, with a live and with a stored reference."""

import json
import shutil

import pytest
import torch
from support import tiny
from support.experiments import assert_same_run
from support.offline_steps import MODELS, first_step
from support.oracles import log_prob, loss_and_norm
from support.together import crashed_copy
from torch.nn.functional import logsigmoid

from alignlib import UserError
from alignlib.core.batch import Batch, Row


@pytest.mark.parametrize(("architecture", "options"), MODELS)
@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_dpo_and_kto_equal_plain_transformers(algorithm, architecture, options, offline, model):
    folders = model(architecture, **options), model(architecture, seed=1, **options)
    sides = ("chosen", "rejected")
    pairs = zip(tiny.PAIRS, tiny.PAIRS[1:] + tiny.PAIRS[:1], strict=True)
    texts = [(own["prompt"], own[side], other[side]) for own, other in pairs for side in sides]
    # Whichever model is the policy, so that KTO's baseline is above 0 for one.
    for folder, reference_folder in (folders, folders[::-1]):
        policy, reference = tiny.plain_generator(folder), tiny.plain_generator(reference_folder)
        ratios = [
            [log_prob(policy, p, r) - log_prob(reference, p, r).detach() for r in replies] for p, *replies in texts
        ]
        own, mismatched = map(torch.stack, zip(*ratios, strict=True))
        if algorithm == "dpo":
            loss = -logsigmoid(0.1 * (own[::2] - own[1::2])).mean()
        else:
            loss = (1 - (0.1 * (own - mismatched.mean().detach().relu()) * torch.tensor([1, -1] * 7)).sigmoid()).mean()
        arguments = [f"algorithm={algorithm}", f"model.path={folder}", f"reference.path={reference_folder}"]
        assert first_step(*offline, *arguments) == loss_and_norm(policy, loss)


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "mistral", "gemma2", "lfm2", "qwen3_moe"])
def test_a_shared_prompt_runs_once_and_changes_nothing(architecture, offline, model):
    run = tiny.session(*offline, "algorithm=dpo", "loss=simpo", f"model.path={model(architecture)}")
    network, seen = run.policy.engine.network, []
    network.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    rows = [Row([1, 5, 6, 7, 8, 9], response) for response in ([2], [10, 11, 12, 13, 14, 2], [15, 16, 2])]
    batch = Batch([*rows, *rows[::-1]], group=3)
    run.policy.backward(batch, lambda outputs, part: {"loss": outputs.log_probs.sum()})
    last_tokens = 6 if architecture == "qwen3_moe" else 0  # which predict nothing, but count in the experts' load
    assert seen == [6 + 5 + 2 + 2 + 5 + last_tokens]
    plain = tiny.plain_model(model(architecture))
    sum(tiny.at_targets(tiny.plain_log_probs(plain, row), row).sum() for row in batch.rows).backward()
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (network.model, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", ["model.lora.rank=2", "model.adapter={}"])
def test_the_reference_is_the_policy_as_it_started(lora, offline, model, adapter):
    run = tiny.session(*offline, "algorithm=dpo", f"model.path={model('llama')}", lora.format(adapter))
    batch = run.plan.data.batch(1, 5)
    before = run.with_reference(batch)["reference_log_probs"]
    losses = [tiny.take_step(run, 1)["loss"] for _ in range(3)]
    assert losses[0] == pytest.approx(0.693147, abs=1e-5)
    assert losses[2] < losses[1] < losses[0]
    assert torch.equal(run.with_reference(batch)["reference_log_probs"], before)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_a_loss_that_needs_no_reference_loads_none(loss, offline, model):
    run = tiny.session(*offline, "algorithm=dpo", f"loss={loss}", f"model.path={model()}")
    assert (len(run.plan.specs), hasattr(run, "reference")) == (1, False)
    assert tiny.take_step(run, 1)["loss"] > tiny.take_step(run, 1)["loss"]


@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_a_stored_reference_equals_a_live_one_in_any_order_and_is_computed_once(
    algorithm, offline, model, tmp_path, caplog
):
    caplog.set_level("INFO", "alignlib")
    own = [
        *offline,
        f"algorithm={algorithm}",
        f"model.path={model()}",
        f"data.cache_dir={tmp_path}",
        "data.eval_fraction=0.2",
    ]
    for seed in (0, 1):
        live = tiny.session(*own, f"seed={seed}")
        caplog.clear()
        stored = tiny.session(*own, f"seed={seed}", "algorithm.precompute=true")
        assert ("Loading the reference" in caplog.text) == (seed == 0)
        assert not hasattr(stored, "reference")
        for step in range(1, 5):
            assert tiny.take_step(stored, step) == pytest.approx(tiny.take_step(live, step), abs=1e-4)


def test_a_resumed_dpo_run_reads_its_stored_reference_or_makes_it_again_from_the_first_weights(
    offline, model, tmp_path, caplog
):
    caplog.set_level("INFO", "alignlib")
    own = [*offline, "algorithm=dpo", f"model.path={model()}", f"data.cache_dir={tmp_path / 'cache'}"]
    own += ["train.max_steps=4", "checkpoint.every=2"]
    live = tiny.train(*own, f"output_dir={tmp_path / 'live'}")
    unbroken = tiny.train(*own, "algorithm.precompute=true", f"output_dir={tmp_path / 'unbroken'}")
    assert_same_run(unbroken, live)
    assert tiny.steps(live)[2]["loss"] < 0.68  # a reference with the checkpoint's weights would give log 2
    for cache_is_lost in (False, True):
        if cache_is_lost:
            shutil.rmtree(tmp_path / "cache")
        caplog.clear()
        folder = crashed_copy(unbroken, tmp_path / f"resumed-{cache_is_lost}", step=2)
        assert_same_run(tiny.train(*own, "algorithm.precompute=true", f"output_dir={folder}"), unbroken, tolerance=0)
        assert "Resuming from" in caplog.text
        assert ("Loading the reference" in caplog.text) == cache_is_lost


def test_a_separate_job_stores_the_reference_and_a_stale_file_is_refused(offline, model, tmp_path):
    file, output = tmp_path / "reference.safetensors", tmp_path / "run"
    own = [
        *offline,
        "algorithm=dpo",
        f"model.path={model()}",
        f"algorithm.reference_file={file}",
        f"output_dir={output}",
    ]
    result = tiny.command("precompute", *own, "parallel=zero3", "parallel.devices=2", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not output.exists()
    assert json.loads(next(tmp_path.glob("runs/precompute-*/run.json")).read_text())["status"] == "finished"
    made = file.stat().st_mtime_ns
    assert tiny.take_step(tiny.session(*own), 1)["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert file.stat().st_mtime_ns == made
    for change, what in (
        (f"model.path={model(seed=1)}", "reference"),
        ("data.template=hh", "data"),
        ("data.limit=6", "data"),
    ):
        with pytest.raises(UserError, match=f"is stale. It was computed with another {what}"):
            tiny.session(*own, change)
