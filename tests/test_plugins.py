"""The public API, and the plugins that docs/plugins.md builds on it, against naive calculations."""

import ast
import inspect
import math
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.oracles import distributions, loss_and_norm
from support.pages import DOCS, plugin_files
from torch.nn.functional import logsigmoid

import alignlib
from alignlib.core.validation import validated
from alignlib.engines.role import Role

API_PAGE = (DOCS / "api.md").read_text()
BOUNDS = re.findall(r"^\| `(\w+)` \| `(int|float)` \| (.*) \|$", API_PAGE, re.M)
DEFINED = sorted(set(alignlib.__all__) - {name for name, _, _ in BOUNDS})  # the classes and functions


def test_the_public_api_loads_without_torch():
    code = "import sys; from alignlib import *; sys.exit('torch' in sys.modules)"
    result = tiny.command("-c", code, launcher=[sys.executable])
    assert result.returncode == 0, result.stderr


def test_the_api_reference_lists_every_exported_name_and_role():
    listed = re.findall(r"^::: alignlib\.(\S+)$", API_PAGE, re.M)
    assert sorted(listed) == sorted([*DEFINED, "engines.role.Role"])


def test_every_exported_name_has_a_docstring():
    def docstring(value):
        """From the source, since `__doc__` may be inherited, or be made up for a dataclass."""
        return ast.get_docstring(ast.parse(inspect.getsource(value)).body[0])

    exported = [*(getattr(alignlib, name) for name in DEFINED), Role]
    assert [value.__name__ for value in exported if not docstring(value)] == []


@pytest.mark.parametrize(("name", "kind", "condition"), BOUNDS, ids=[name for name, _, _ in BOUNDS])
def test_a_bounded_type_takes_the_numbers_that_the_reference_says(name, kind, condition):
    def accepted(value):
        try:
            validated("x", getattr(alignlib, name), value)
        except alignlib.UserError:
            return False
        return True

    rule = condition.replace("≥", ">=").replace("≤", "<=").replace("any", "True")
    for x in (-1, 0, 0.25, 0.5, 1, 1.5, 2):
        assert accepted(x) == (eval(rule, {"x": x}) and (kind == "float" or x == int(x))), x
    assert not any(map(accepted, (True, math.inf, math.nan)))


@pytest.mark.parametrize("file", plugin_files())
def test_a_plugin_of_the_docs_uses_only_the_public_api(file):
    nodes = list(ast.walk(ast.parse(plugin_files()[file].read_text())))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert modules - sys.stdlib_module_names - {"torch"} == {"alignlib"}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "alignlib"}
    assert used <= set(alignlib.__all__)


@pytest.mark.parametrize("name", ["on_policy_kd", "online_dpo", "rft"])
def test_these_trainers_need_only_the_public_api(name):
    nodes = ast.walk(ast.parse((Path(alignlib.__file__).parent / f"trainers/{name}.py").read_text()))
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("alignlib")]
    assert {alias.name for node in ours for alias in node.names} <= {"torch", *alignlib.__all__}


def plugin(file):
    return f"plugins=[{plugin_files()[file]}]"


def first_step(arguments, responses):
    """The metrics of a run's first step, and the (score, row) of each prompt's `responses` in it."""
    run = tiny.session(*arguments, "train.micro_batch_tokens=40")
    # A batch's key decides its samples, so these are the ones that the step draws.
    rollout = run.score(run.policy.sample(run.plan.data.batch(1, 5).repeated(responses)))
    groups = {}
    for score, row in zip(rollout["scores"].tolist(), rollout.rows, strict=True):
        groups.setdefault(row.record.prompt, []).append((score, row))
    return tiny.take_step(run, 1), list(groups.values())


def log_probs(plain, row):
    return tiny.at_targets(tiny.plain_log_probs(plain, row), row)


def by_score(group):
    return [row for _, row in sorted(group, key=lambda entry: -entry[0])]


def test_best_of_n_imitates_the_best_response_to_each_prompt(ppo, model):
    metrics, groups = first_step([*ppo, plugin("keep_best.py"), "algorithm=keep-best", "algorithm.n=3"], responses=3)
    plain = tiny.plain_model(model())
    loss = -torch.cat([log_probs(plain, by_score(group)[0]) for group in groups]).mean()
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(plain, loss)


def test_online_dpo_prefers_the_better_of_two_responses(ppo, model):
    own = [plugin("online_dpo.py"), "algorithm=paired-dpo", f"reference.path={model(seed=1)}"]
    metrics, groups = first_step([*ppo, *own], responses=2)
    policy, reference = tiny.plain_model(model()), tiny.plain_model(model(seed=1))
    pairs = [by_score(group) for group in groups if group[0][0] != group[1][0]]
    ratios = [[(log_probs(policy, row) - log_probs(reference, row).detach()).sum() for row in pair] for pair in pairs]
    loss = -sum(logsigmoid(0.1 * (chosen - rejected)) for chosen, rejected in ratios) / len(pairs)
    assert metrics["pairs"] == len(pairs) > 1
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(policy, loss)


@pytest.mark.parametrize(("file", "algorithm"), [("keep_best.py", "keep-best"), ("online_dpo.py", "paired-dpo")])
@pytest.mark.parametrize(("reward", "learns"), [("long_ones_alone", True), ("nothing", False)])
def test_a_trainer_of_the_docs_runs_whole_when_rows_go_unscored(file, algorithm, reward, learns, ppo, prompts_file):
    own = [plugin(file), f"algorithm={algorithm}", f"data.eval_path={prompts_file}", "sampling.stop_tokens=[b]"]
    lines = tiny.read_lines(tiny.train(*ppo, *own, *tiny.reward(reward)) / "metrics.jsonl")
    assert any(line.get("unscored") for line in lines)
    assert any(line.get("grad_norm") for line in lines) == learns
    assert "eval/length" in lines[-1]


def test_the_grpo_loss_is_reinforce_with_a_capped_weight(ppo, model):
    own = [plugin("capped.py"), "algorithm=grpo", "algorithm.group_size=3", "loss=capped", "loss.cap=0.5"]
    metrics, groups = first_step([*ppo, *own], responses=3)
    plain, terms = tiny.plain_model(model()), []
    for group in groups:
        scores = torch.tensor([score for score, _ in group])
        terms += [(score - scores.mean()) / (scores.std() + 1e-4) * log_probs(plain, row) for score, row in group]
    # In a first update every ratio is 1, which is above this cap.
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(plain, -0.5 * torch.cat(terms).mean())
    assert metrics["capped_share"] == pytest.approx(1)


def test_the_divergence_is_the_squared_hellinger_distance(offline, model):
    folders = model(), model("llama", seed=1)
    own = [plugin("hellinger.py"), "algorithm=kd", "algorithm.kd_ratio=1", "loss=hellinger"]
    run = tiny.session(*offline, *own, f"model.path={folders[0]}", f"teacher.path={folders[1]}")
    rows, (student, teacher) = run.plan.data.batch(1, 5).rows, map(tiny.plain_model, folders)
    q, p = (torch.cat([distributions(plain, row) for row in rows]).exp() for plain in (student, teacher))
    loss = ((p.detach().sqrt() - q.sqrt()) ** 2).sum(-1).mean() / 2
    metrics = tiny.take_step(run, 1)
    assert [metrics["loss"], metrics["grad_norm"]] == loss_and_norm(student, loss)


def test_the_preference_loss_is_the_squared_distance_from_its_target():
    # The starter repository has a loss of this name too, which another test may have registered.
    code = plugin_files()["losses.py"].read_text().replace('@alignlib.register("loss", "square")\n', "")
    exec(code, names := {"__name__": __name__})
    pair = alignlib.Batch([alignlib.Row([1], [3])] * 2).grouped(2).with_rows(reference_log_probs=torch.zeros(2))
    terms = names["Square"](beta=0.5, target=2)(SimpleNamespace(log_probs=torch.tensor([-1.0, -2.0])), pair)
    assert terms["loss"].item() == (0.5 - 2) ** 2


def test_the_rewards_counts_survive_a_resume(small, model, tmp_path):
    own = [*small, plugin("novelty.py"), "algorithm=grpo", "reward=novelty", f"model.path={model()}"]
    # Words of one letter repeat, and a step this small logs all of its samples.
    own += ["sampling.max_new_tokens=1", "algorithm.group_size=3", f"output_dir={tmp_path}"]
    tiny.train(*own, "train.max_steps=2")
    before = tiny.steps(tmp_path)
    tiny.train(*own, "train.max_steps=3")
    assert tiny.steps(tmp_path)[:2] == before  # with their timings, so these steps were not run again

    samples, seen = tiny.read_lines(tmp_path / "samples.jsonl"), Counter()
    for step in (1, 2, 3):
        words = [line["response"].strip() for line in samples if line["step"] == step]
        expected = [1 / (1 + seen[word]) if word else 0 for word in words]
        assert [line["reward"] for line in samples if line["step"] == step] == pytest.approx(expected)
        seen.update(words)
    assert any(0 < score < 1 for score in expected)


@alignlib.register("buffer", "twice-over")
@dataclass
class TwiceOver(alignlib.Buffer):
    def add(self, rollout):
        self.rollout = rollout

    def batches(self):
        return iter([self.rollout] * 2)

    def updates(self, rows):
        return 2


@alignlib.register("optimizer", "plain-descent")
@dataclass
class PlainDescent(alignlib.OptimizerSettings):
    def build(self, groups):
        return torch.optim.SGD(groups)


@alignlib.register("schedule", "straight-down")
@dataclass
class StraightDown(alignlib.Schedule):
    def shape(self, warmup, total):
        return lambda done: 1 - done / total


def test_a_buffer_an_optimizer_and_a_schedule_from_the_public_bases_equal_the_built_in_ones(ppo):
    common = [*(word for word in ppo if not word.startswith("optimizer.eps")), "optimizer.lr=0.1"]
    plugged = tiny.session(*common, "buffer=twice-over", "optimizer=plain-descent", "optimizer.schedule=straight-down")
    built_in = tiny.session(*common, "buffer.epochs=2", "optimizer=sgd", "optimizer.schedule=linear")
    for step in (1, 2):
        assert tiny.take_step(plugged, step) == pytest.approx(tiny.take_step(built_in, step))
