"""The shipped presets and examples, and the docs of their keys."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support import tiny

from alignlib import compose
from alignlib.config.compose.request import SHIPPED, Request
from alignlib.planning.dry_run import checked

PRESETS = [f"{file.parent.name}={file.stem}" for file in sorted(SHIPPED.glob("*/*.yaml"))]


NEEDS = {"reward=model": ["reward_model=gpt2"], "reward=function": ["reward.target=module:name"]}


NEEDS |= {f"loss={name}": ["algorithm=dpo"] for name in ("sigmoid", "hinge", "ipo", "simpo", "orpo")}


NEEDS |= {f"loss={name}": ["algorithm=reward-model"] for name in ("bradley-terry", "log-exp")}


NEEDS |= {preset: ["algorithm=kd"] for preset in PRESETS if re.fullmatch("loss=(.*-kl|jsd|tvd)", preset)}


NEEDS |= {f"loss={name}": ["algorithm=grpo"] for name in ("grpo", "dr-grpo", "dapo", "gspo", "cispo")}


NEEDS |= {
    "loss=rloo": ["algorithm=rloo"],
    "reward=regex": ["reward.pattern=a"],
    "reward=judge": ["reward.url=http://127.0.0.1:8000/v1", "reward.model=big"],
    "reward=classifier": ["reward.path=a/b"],
}


NEEDS |= {"reward=http": ["reward.url=http://127.0.0.1:8000"], "reward=mix": ["reward.parts.length.weight=1"]}


NEEDS |= {"loss=kto": ["algorithm=kto"], "buffer=replay": ["algorithm=distillm"]}


NEEDS |= {
    "environment=tools": ["environment.tools=[module:name]", "reward=length"],
    "environment=custom": ["environment.target=module:Name"],
    "environment=mcp": ["environment.command=server", "reward=length"],
    "environment=openenv": ["environment.url=http://127.0.0.1:8000"],
    "environment=by-column": ["environment.choices.a.tools=[module:name]"],
    "reward=environment": ["environment=custom", "environment.target=module:Name"],
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_shipped_preset_composes(preset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for stage in ("student", "teacher"):
        write(tmp_path / "runs/dolly-gpt2" / stage / "model/config.json", "{}")
    for stage in ("sft", "reward-model"):
        write(tmp_path / "runs/deepspeed-chat" / stage / "model/config.json", "{}")
    assert compose([preset, *NEEDS.get(preset, [])]).model.path


def test_every_built_in_component_is_registered_in_a_fresh_process():
    cases = [[preset, *NEEDS.get(preset, [])] for preset in PRESETS if not preset.startswith(("model", "experiment"))]
    result = tiny.command(f"import alignlib; list(map(alignlib.compose, {cases}))", launcher=[sys.executable, "-c"])
    assert (result.returncode, result.stderr) == (0, "")


def test_the_defaults():
    config = compose()
    assert (config.algorithm.name, config.reward.name, config.model.path) == (
        "ppo",
        "sentiment",
        "distilbert/distilgpt2",
    )
    assert (config.algorithm.kl.coef, config.algorithm.score.clip, config.critic_optimizer.lr) == (0.1, 5, 5e-6)
    assert (config.sampling.top_k, config.sampling.top_p) == (0, 1)


def test_the_demos_settings_go_with_its_data():
    assert compose().optimizer.lr == 5e-5
    assert compose(["optimizer.lr=1e-6"]).optimizer.lr == 1e-6
    assert compose(["data.path=team/prompts"]).optimizer.lr == 9.65e-6


def test_a_model_preset_changes_the_path_alone():
    config = compose(["algorithm=ppo", "parallel=zero3", "model=opt-1.3b"])
    assert config == compose(["parallel=zero3", "model.path=facebook/opt-1.3b"])


@pytest.mark.parametrize("earlier", ["tp2", "pp2", "sp2", "ep2", "zero3-offload"])
def test_a_layout_replaces_the_whole_of_a_saved_one(earlier, tmp_path):
    OmegaConf.save(compose([f"parallel={earlier}"]), tmp_path / "config.yaml")
    for later in (each for each in PRESETS if each.startswith("parallel=")):
        assert compose([str(tmp_path / "config.yaml"), later]).parallel == compose([later]).parallel


def test_roles_share_the_model_presets_but_not_their_values():
    config = compose(["critic=opt-350m", "reference=gpt2", "reference.revision=v2"])
    assert (config.critic.path, config.reference.path) == ("facebook/opt-350m", "openai-community/gpt2")
    assert (config.model.path, config.model.revision) == ("distilbert/distilgpt2", None)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A copy of the examples, beside the data that one of them has to draw first."""
    folder = shutil.copytree(SHIPPED.parent / "examples", tmp_path_factory.mktemp("checkout") / "examples")
    runpy.run_path(str(folder / "dots.py"))["main"](folder.parent / "data" / "dots")
    return folder


@pytest.mark.parametrize("file", sorted((SHIPPED.parent / "examples").glob("*.yaml")), ids=lambda file: file.stem)
def test_every_stage_of_every_example_composes(file, examples):
    request = Request.parse([str(examples / file.name)])
    assert len(checked(request)) == len(request.by_stage())


@pytest.mark.parametrize(
    "preset",
    [preset for preset in PRESETS if preset.startswith(("algorithm", "loss", "buffer", "reward", "optimizer"))],
)
def test_the_docs_list_every_key(preset):
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    reference = "".join(page.read_text() for page in pages if page.stem != "reference")

    def keys(tree, prefix=""):
        for key, value in tree.items():
            yield from keys(value, f"{prefix}{key}.") if hasattr(value, "items") and value else [f"{prefix}{key}"]

    own = [
        key
        for key in keys(compose([preset, *NEEDS.get(preset, [])]))
        if not key.startswith(("critic", "reference", "teacher", "reward_model", "reward.parts."))
        and not key.endswith(".name")
    ]
    assert [key for key in own if f"`{key}`" not in reference] == []
