"""PPO's step against a naive one, its guards, and its warnings."""

import copy
import json

import pytest
import torch
import transformers
from support import tiny
from torch.testing import assert_close

from alignlib.core.errors import UserError


class NaivePPO:
    """The paper's algorithm on plain transformers, a row at a time. It is given the sampled rows and their scores."""

    def __init__(self, policy, critic, estimator, temperature):
        self.policy, self.reference = tiny.plain_model(policy), tiny.plain_model(policy)
        self.estimator, self.temperature, self.beta = estimator, temperature, 0.3
        if critic:
            self.critic = tiny.plain_model(critic, transformers.AutoModelForSequenceClassification)
            self.trunk, self.head, self.value_coef = self.critic.base_model, self.critic.score, 1.0
            self.groups = [list(self.policy.parameters()), list(self.critic.parameters())]
        else:
            self.trunk, self.head, self.value_coef = self.policy.base_model, torch.nn.Linear(32, 1), 0.1
            self.head.load_state_dict({"weight": torch.zeros(1, 32), "bias": torch.zeros(1)})
            self.groups = [[*self.policy.parameters(), *self.head.parameters()]]
        self.optimizers = [torch.optim.Adam(group, 1e-3, (0.9, 0.95), 1e-6) for group in self.groups]

    def log_probs(self, model, row):
        return tiny.plain_log_probs(model, row, self.temperature)

    def values(self, row):
        hidden = self.trunk(torch.tensor([row.prompt + row.response])).last_hidden_state[0]
        return self.head(hidden[len(row.prompt) - 1 : -1])[:, 0]

    @torch.no_grad()
    def experience(self, row, score):
        mine, theirs = self.log_probs(self.policy, row), self.log_probs(self.reference, row)
        old, values = tiny.at_targets(mine, row), self.values(row)
        delta = old - tiny.at_targets(theirs, row)
        penalty = {"kl": delta, "k3": (-delta).exp() - 1 + delta, "full": (mine.exp() * (mine - theirs)).sum(-1)}
        rewards = -self.beta * penalty[self.estimator]
        rewards[-1] += min(score, 0.5) - 0.25 * (row.response[-1] != tiny.EOS)
        errors = rewards + 0.99 * torch.cat([values[1:], torch.zeros(1)]) - values
        advantages = [sum((0.99 * 0.95) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]
        return old, values, torch.stack(advantages), delta

    def step(self, rows, scores):
        old, old_values, advantages, delta = map(torch.cat, zip(*map(self.experience, rows, scores), strict=True))
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt()
        losses, norms = [], []
        for _ in range(2):
            ratio = (torch.cat([tiny.at_targets(self.log_probs(self.policy, row), row) for row in rows]) - old).exp()
            values = torch.cat([self.values(row) for row in rows])
            clipped = old_values + (values - old_values).clamp(-0.2, 0.2)
            loss = -torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
            loss = loss + self.value_coef * 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2).mean()
            loss.backward()
            losses.append(loss.item())
            norms.append([torch.nn.utils.clip_grad_norm_(group, 1.0).item() for group in self.groups][0])  # noqa: RUF015
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        kl, beta = delta.sum().item() / len(rows), self.beta
        self.beta *= 1 + max(-0.2, min(0.2, kl / 0.05 - 1)) * len(rows) / 10
        return {"loss": sum(losses) / 2, "grad_norm": sum(norms) / 2, "kl": kl, "kl_coef": beta}


@pytest.mark.parametrize(("separate", "estimator", "temperature"), [(0, "kl", 1.0), (1, "full", 0.7), (1, "k3", 1.2)])
def test_three_steps_match_a_naive_ppo(separate, estimator, temperature, model, ppo):
    critic = model(labels=1, seed=1) if separate else None
    run = tiny.session(
        *ppo,
        *([f"critic.path={critic}", "critic_optimizer.lr=1e-3", "critic_optimizer.eps=1e-6"] if critic else []),
        f"algorithm.kl={{coef:0.3,estimator:{estimator},controller:adaptive,target:0.05,horizon:10}}",
        "algorithm.score={clip:0.5,missing_eos_penalty:0.25}",
        "algorithm.gamma=0.99",
        f"sampling.temperature={temperature}",
        "buffer.epochs=2",
        "train.micro_batch_tokens=40",
    )
    naive = NaivePPO(model(), critic, estimator, temperature)
    for step in (1, 2, 3):
        rollout = run.score(run.policy.sample(run.plan.data.batch(step, 5)))
        expected, metrics = naive.step(rollout.rows, rollout["scores"].tolist()), tiny.take_step(run, step)
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    for name, weight in run.policy.engine.network.model.named_parameters():
        assert_close(weight, naive.policy.get_parameter(name), atol=1e-4, rtol=0)


def test_the_first_update_starts_at_ratio_one_and_no_kl_despite_dropout(ppo):
    run = tiny.session(*ppo, "sampling.temperature=0.6")
    assert run.policy.spec.source.config.resid_pdrop == 0.1
    metrics = tiny.take_step(run, 1)
    assert (metrics["ratio"], metrics["kl"], metrics["log_prob_gap"]) == pytest.approx((1, 0, 0), abs=1e-5)


def test_sampler_and_trainer_agree_after_updates(ppo):
    run = tiny.session(*ppo, "buffer.epochs=2")
    assert max(tiny.take_step(run, step)["sampler_gap"] for step in (1, 2, 3)) < 1e-5
    rollout = run.policy.sample(run.plan.data.batch(4, 5))
    assert_close(run.policy.log_probs(rollout), rollout["old_log_probs"], atol=1e-4, rtol=0)
    assert (run.reference.log_probs(rollout) - rollout["old_log_probs"]).abs().max() > 1e-2


def test_a_skipped_update_moves_neither_weights_nor_momentum_nor_schedule(model, ppo):
    run = tiny.session(*ppo, f"critic.path={model(labels=1)}", "optimizer.schedule=linear")
    tiny.take_step(run, 1)
    engines = [learner.role.engine for learner in run.learners.values()]

    def state():
        return copy.deepcopy(
            [(engine.network.state_dict(), engine.optimizer.state_dict()["state"]) for engine in engines]
        )

    before = state()
    run.plan.trainer.ratio_threshold = 0.5
    assert tiny.take_step(run, 2)["skipped_updates"] == 1
    assert_close(state(), before, atol=0, rtol=0)
    assert tiny.take_step(run, 3)["lr"] == pytest.approx(1e-3 * 2 / 3)


def test_target_kl_skips_the_update_and_ends_the_step(ppo):
    run = tiny.session(*ppo, "buffer.epochs=5", "algorithm.target_kl=1e-6")
    assert tiny.take_step(run, 1)["skipped_updates"] == 1
    assert run.learners["policy"].updates == 1


def test_the_schedule_spans_all_updates(ppo):
    # Seven rows make steps of 5, 2 and 5 rows, so 3, 1 and 3 mini-batches in each of two passes.
    arguments = ["optimizer.schedule=linear", "optimizer.warmup_steps=2", "buffer.epochs=2", "buffer.mini_batch_size=2"]
    assert [line["lr"] for line in tiny.steps(tiny.train(*ppo, *arguments))] == pytest.approx([0, 8e-3 / 12, 6e-3 / 12])


def test_weight_decay_spares_biases_and_norms(ppo):
    run = tiny.session(*ppo, "optimizer.weight_decay=0.1")
    for group in run.policy.engine.optimizer.param_groups:
        assert {weight.ndim for weight in group["params"]} == ({2} if group["weight_decay"] == 0.1 else {1})


def test_reward_rises_on_held_out_prompts(ppo, prompts_file):
    arguments = ["train.max_steps=25", "train.batch_size=7", "optimizer.lr=3e-3", "algorithm.kl.coef=0.001"]
    folder = tiny.train(*ppo, *arguments, f"data.eval_path={prompts_file}")
    before, after = (line["eval/reward"] for line in tiny.read_lines(folder / "metrics.jsonl") if "eval/reward" in line)
    assert after > before + 0.2


def test_evaluating_does_not_change_training(ppo, prompts_file, tmp_path):
    arguments = [*ppo, "algorithm.score.scaling=std", "algorithm.kl.controller=adaptive"]
    watched = tiny.train(*arguments, f"data.eval_path={prompts_file}", "eval.every=2", f"output_dir={tmp_path / 'b'}")
    assert_close(tiny.weights(watched), tiny.weights(tiny.train(*arguments)), atol=0, rtol=0)
    assert [line["step"] for line in tiny.read_lines(watched / "metrics.jsonl") if "eval/kl" in line] == [0, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (tiny.reward("constant"), "same reward"),
        (tiny.reward("nothing"), "scores no row"),
        (["sampling.max_new_tokens=1", "sampling.top_k=1", "data.limit=1"], None),
    ],
)
def test_degenerate_runs_warn_and_stay_finite(arguments, warning, ppo):
    folder = tiny.train(*ppo, *arguments)
    assert all(weight.isfinite().all() for weight in tiny.weights(folder).values())
    assert {"entropy", "length", "stop_rate", "repeat_rate"} <= tiny.steps(folder)[-1].keys()
    warnings = " ".join(json.loads((folder / "run.json").read_text())["warnings"])
    assert warning in warnings if warning else "same reward" not in warnings


def test_responses_that_are_all_alike_warn(ppo, tmp_path):
    (tmp_path / "same.txt").write_text("the soup\n" * 5)
    folder = tiny.train(*ppo, f"data.path={tmp_path / 'same.txt'}", "sampling.top_k=1")
    assert "the same text" in (folder / "run.json").read_text()


class TestChoiceOfCritic:
    def test_a_reward_model_with_the_policys_tokens_starts_it(self, small, model):
        scorer = model("llama", labels=1)
        run = tiny.session(*small, f"model.path={model()}", "reward=model", f"reward_model.path={scorer}")
        assert run.critic is not run.policy
        expected = tiny.plain_model(scorer, transformers.AutoModelForSequenceClassification).state_dict()
        assert_close(run.critic.engine.network.model.state_dict(), expected)

    def test_another_tokenizer_or_an_encoder_leaves_a_value_head(self, small, model, tmp_path):
        other = tiny.save_model(tmp_path, "llama", labels=1, tokenizer=tiny.make_tokenizer(tiny.TOKENS[::-1]))
        for scorer in (other, model("bert", labels=1)):
            run = tiny.session(*small, f"model.path={model()}", "reward=model", f"reward_model.path={scorer}")
            assert run.critic is run.policy

    def test_a_language_model_gets_a_new_head(self, ppo, model):
        critic = tiny.train(*ppo, f"critic.path={model('llama')}") / "critic"
        trained = transformers.AutoModelForSequenceClassification.from_pretrained(critic)
        assert 0 < trained.score.weight.abs().max() < 1e-4  # from zero, at the critic's own learning rate

    @pytest.mark.parametrize("role", ["critic", "reference"])
    def test_another_tokenizer_is_refused(self, role, ppo, tmp_path):
        other = tiny.save_model(tmp_path, "llama", tokenizer=tiny.make_tokenizer(tiny.TOKENS[::-1]))
        with pytest.raises(UserError, match=f"{role}.path.*another tokenizer"):
            tiny.session(*ppo, f"{role}.path={other}")

    def test_a_value_head_refuses_an_optimizer_of_its_own(self, ppo):
        with pytest.raises(UserError, match=r"critic_optimizer has no effect.*critic\.path"):
            tiny.session(*ppo, "critic_optimizer.lr=1e-4")
