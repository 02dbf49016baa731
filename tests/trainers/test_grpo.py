"""GRPO, its variants and RLOO, against naive implementations, and the work that a group's rows share."""

import itertools

import pytest
import torch
from support import tiny
from torch.testing import assert_close


def naive_loss(variant, beta, policy, old, reference, rows, scores):
    """The variant's loss on groups of three, computed a row at a time."""
    new, before, start = (
        [tiny.at_targets(tiny.plain_log_probs(m, row), row) for row in rows] for m in (policy, old, reference)
    )
    rewards = torch.tensor(scores)
    if variant == "rloo":
        rewards = (rewards - beta * torch.stack([(a - b).sum() for a, b in zip(before, start, strict=True)])).view(
            -1, 3
        )
        advantages = rewards - (rewards.sum(1, keepdim=True) - rewards) / 2
    else:
        rewards = rewards.view(-1, 3)
        advantages = rewards - rewards.mean(1, keepdim=True)
        advantages = advantages if variant == "dr-grpo" else advantages / (rewards.std(1, keepdim=True) + 1e-4)
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(variant, (0.2, 0.2))
    losses = []
    for mine, earlier, first, advantage in zip(new, before, start, advantages.flatten(), strict=True):
        change = mine - earlier
        ratio = {"rloo": change.sum(), "gspo": change.mean()}.get(variant, change).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        losses.append(loss + beta * ((first - mine).exp() - (first - mine) - 1) if variant == "grpo" else loss)
    if variant in ("rloo", "gspo"):
        return sum(losses) / len(rows)
    return torch.cat(losses).sum() / (len(rows) * 12) if variant == "dr-grpo" else torch.cat(losses).mean()


@pytest.mark.parametrize(
    ("variant", "beta", "architecture"),
    [("grpo", 0.5, "llama"), ("dr-grpo", 0, "gpt2"), ("dapo", 0, "t5"), ("gspo", 0, "bloom"), ("rloo", 0.05, "gpt2")],
)
def test_two_steps_of_two_updates_match_a_naive_implementation(variant, beta, architecture, ppo, model):
    run = tiny.session(
        *ppo,
        f"algorithm={'rloo' if variant == 'rloo' else 'grpo'}",
        f"model.path={model(architecture)}",
        *f"loss={variant} loss.beta={beta} algorithm.group_size=3 buffer.epochs=2 optimizer.lr=3e-3".split(),
        *(["loss.resample=0"] if variant == "dapo" else []),
    )
    policy, old, reference = (tiny.plain_generator(model(architecture)) for _ in range(3))
    old.requires_grad_(False), reference.requires_grad_(False)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3, (0.9, 0.95), 1e-6)
    for step in (1, 2):
        metrics, rollout = tiny.take_step(run, step), next(run.buffer.batches())
        old.load_state_dict(policy.state_dict())
        losses, norms = [], []
        for _ in range(2):
            losses.append(naive_loss(variant, beta, policy, old, reference, rollout.rows, rollout["scores"].tolist()))
            losses[-1].backward()
            norms.append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item())
            optimizer.step()
            optimizer.zero_grad()
        assert metrics["loss"] == pytest.approx(sum(losses).item() / 2, abs=1e-4)
        assert metrics["grad_norm"] == pytest.approx(sum(norms) / 2, rel=1e-3)
        assert metrics["clip_fraction"] > 0 or step == 2
        assert metrics["sampler_gap"] < 1e-5  # the sampler scores tokens as the training pass does
    assert_close(run.policy.engine.network.model.state_dict(), policy.state_dict(), atol=2e-4, rtol=0)
    assert hasattr(run, "reference") == bool(beta)


@pytest.fixture
def grpo(ppo):
    return [*ppo, "algorithm=grpo", "algorithm.group_size=4"]


def test_a_repeated_prompt_makes_two_groups_and_no_sample_repeats(grpo, tmp_path):
    path = tiny.write_rows(tmp_path / "twice.jsonl", [{"prompt": "the soup"}] * 2)
    run = tiny.session(*grpo, f"data.path={path}", "loss=dr-grpo")
    tiny.take_step(run, 1)
    rollout = next(run.buffer.batches())
    scores = rollout["scores"].view(2, 4)
    assert_close(rollout["advantages"].view(2, 4), scores - scores.mean(1, keepdim=True))
    assert len({tuple(row.response) for row in rollout.rows}) == 8


def test_a_group_reads_its_prompt_once_in_sampling_and_once_in_training(grpo):
    run = tiny.session(*grpo)
    with tiny.tokens_through(run.policy.engine.network.model.get_input_embeddings()) as counts:
        tiny.take_step(run, 1)
    rows = next(run.buffer.batches()).rows
    prompts, responses = sum(len(row.prompt) for row in rows[::4]), sum(len(row.response) for row in rows)
    in_sampling = prompts - len(rows[::4]) + responses  # each row's first step runs the prompt's last token
    assert sum(counts) == in_sampling + prompts + responses - len(rows)


def test_an_encoder_reads_a_groups_prompt_once_in_sampling_and_once_in_training(grpo, model):
    run = tiny.session(*grpo, f"model.path={model('t5')}", "train.batch_size=1")
    with tiny.tokens_through(run.policy.engine.network.model.encoder.final_layer_norm) as counts:
        tiny.take_step(run, 1)
    assert counts == [len(next(run.buffer.batches()).rows[0].prompt)] * 2


def test_dapo_replaces_tied_groups_with_other_prompts(grpo):
    run = tiny.session(*grpo, "loss=dapo", "loss.resample=20", "reward=regex", "~reward.target", "reward.pattern=q")
    metrics, rollout = tiny.take_step(run, 1), next(run.buffer.batches())
    assert metrics["tied_groups"] > 0 and metrics["resampled_groups"] >= 5 * metrics["tied_groups"]
    assert metrics["trained_groups"] == 5
    assert rollout["scores"].view(5, 4).std(1).all()


def test_responses_that_were_cut_off_count_in_the_mean_but_are_not_trained_on(grpo):
    common = [*grpo, "loss=dr-grpo", "sampling.stop_tokens=[b]"]
    runs = [tiny.session(*common, f"loss.mask_truncated={masked}") for masked in (False, True)]
    whole, masked = (tiny.take_step(run, 1) and next(run.buffer.batches()) for run in runs)
    stopped = [row.stopped for row in whole.rows]
    assert 0 < sum(stopped) < len(stopped)
    assert masked["advantages"].tolist() == list(itertools.compress(whole["advantages"].tolist(), stopped))
    expected = -(masked["advantages"] * torch.tensor(masked.lengths)).sum() / (len(whole) * 12)
    assert runs[1].metrics.values()["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_run_whose_responses_are_all_masked_says_so(grpo, caplog):
    tiny.train(*grpo, "loss.mask_truncated=true", "sampling.max_new_tokens=1", "sampling.top_k=1")
    assert "Every response is cut off" in caplog.text


@pytest.mark.parametrize("variant", ["loss=gspo", "algorithm=rloo"])
def test_rounding_in_half_precision_clips_no_whole_response(variant, grpo):
    metrics = tiny.take_step(tiny.session(*grpo, variant, "parallel.precision=bf16"), 1)
    assert (metrics["clip_fraction"], metrics["log_prob_gap"]) == (0, 0)


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
def test_unscored_responses_are_left_out_of_their_groups(architecture, grpo, model):
    own = [f"model.path={model(architecture)}", "loss=dr-grpo", "sampling.stop_tokens=[b,c]"]
    run = tiny.session(*grpo, *own, *tiny.reward("long_ones_alone"))
    metrics, rollout = tiny.take_step(run, 1), next(run.buffer.batches())
    assert 0 < metrics["unscored"] == 20 - len(rollout)
    for group in rollout["group"].unique():
        scores = rollout["scores"][rollout["group"] == group]
        assert_close(rollout["advantages"][rollout["group"] == group], scores - scores.mean())


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
def test_a_run_whose_groups_all_tie_warns_and_moves_nothing(architecture, grpo, model, caplog):
    lines = tiny.steps(tiny.train(*grpo, f"model.path={model(architecture)}", *tiny.reward("from_column")))
    assert [(line["tied_groups"], line["grad_norm"]) for line in lines] == [(1, 0)] * 3
    assert {"entropy", "length", "stop_rate"} <= lines[0].keys()
    assert "group" in caplog.text
