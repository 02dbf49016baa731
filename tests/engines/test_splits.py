"""Where a pipeline cuts, and what each split refuses. `test_layouts.py` holds them to the plain engine."""

import itertools
import random
import re

import pytest
import torch
from support import tiny, zoo

from alignlib.core.errors import UserError
from alignlib.distributed.hardware import Hardware
from alignlib.engines.tensor_parallel import TensorPlan
from alignlib.models.loading import ModelSpec
from alignlib.models.settings import TrainedModelSettings
from alignlib.models.source import ModelSource
from alignlib.models.stage_loading import load_stage
from alignlib.models.stages import PipelineCut, balanced_edges
from alignlib.models.starting_model import StartingModel


def test_the_cut_is_the_best_of_all():
    assert balanced_edges([1] * 8, 4, 2) == [0, 6, 8]
    draws = random.Random(0)
    for _ in range(50):
        blocks, head = [draws.randint(1, 9) for _ in range(draws.randint(4, 8))], draws.randint(0, 20)
        stages = draws.randint(2, 4)

        def dearest(edges, blocks=blocks, head=head):
            return max(sum(blocks[a:b]) + head * (b == len(blocks)) for a, b in itertools.pairwise(edges))

        every = ([0, *inner, len(blocks)] for inner in itertools.combinations(range(1, len(blocks)), stages - 1))
        assert dearest(balanced_edges(blocks, head, stages)) == min(map(dearest, every))


def test_a_rank_loads_only_its_stage(model):
    folder = model("llama", num_hidden_layers=3, tie_word_embeddings=True)
    spec = ModelSpec(ModelSource("model", TrainedModelSettings(str(folder))), "lm")
    whole = tiny.plain_model(folder).state_dict()
    for stage in range(3):
        part, _ = load_stage(StartingModel(spec), PipelineCut([0, 1, 2, 3], stage), torch.float32, torch.device("cpu"))
        held = {name: weight for name, weight in part.state_dict().items() if not weight.is_meta}
        ends = ("embed_tokens", "lm_head") if stage != 1 else ()
        assert held.keys() == {name for name in whole if any(each in name for each in (f".{stage}.", ".norm.", *ends))}
        assert all(torch.equal(weight, whole[name]) for name, weight in held.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("parallel=pp2 parallel.zero_stage=3", "Set parallel.zero_stage=1"),
        ("parallel=pp2 parallel.tensor_parallel=2", "cannot be combined with parallel.pipeline"),
        ("parallel=pp2 parallel.offload_frozen=true", "or use parallel=zero3-offload"),
        ("parallel=pp2 reference.zero_stage=3", "reference.zero_stage cannot be combined"),
        ("parallel=pp2 parallel.pipeline=4", "it has only 2 blocks"),
        ("parallel=pp2 model.path={bloom}", "its rows cannot be packed. Use parallel=zero3"),
        ("parallel=pp2 model.path={gemma4}", "a block needs more than the block before it made"),
        ("parallel=single parallel.sequence_parallel=2", "Use parallel=sp2"),
        ("parallel=sp2 parallel.sequence_parallel=8", "its 4 heads do not divide by 8"),
        ("parallel=ep2", "DeepSpeed splits the experts only of"),
        ("parallel=ep2 parallel.zero_stage=1", "Set parallel.zero_stage=2"),
        ("parallel=ep2 model.path={experts} model.lora.rank=2", "it has LoRA"),
        ("parallel=ep2 model.path={experts} parallel.expert_parallel=8", "its 4 experts do not divide by 8"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_one_that_does(arguments, message, ppo, model, tmp_path):
    names = {"bloom": model("bloom"), "experts": model("qwen3_moe")}
    if "gemma4" in arguments:
        names["gemma4"] = zoo.save_model(tmp_path, "gemma4_text")
    with pytest.raises(UserError, match=re.escape(message)):
        tiny.plan(*ppo, *arguments.format(**names).split(), hardware=Hardware("cpu", 8)).settle()


def test_tensor_parallelism_follows_the_plan_in_the_config(model):
    def split(architecture):
        source = ModelSource("model", TrainedModelSettings(str(model(architecture))))
        plan = TensorPlan.of(source)
        return {name.split(".")[-2]: at for name in source.weight_shapes if (at := plan.dimension(name)) is not None}

    attention = {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1}
    assert split("granite") == split("gemma3_text") == attention | {"gate_proj": 0, "up_proj": 0, "down_proj": 1}
    assert split("qwen3_moe") == attention


def test_auto_splits_the_tokens_of_a_row_that_is_too_long_for_one_device(offline, model, tmp_path):
    folder = model("llama", max_position_embeddings=300_000, hidden_size=512, intermediate_size=2048)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b" * 200_000}])

    def ways(gib):
        hardware = Hardware.of_gpus(4, gib * 2**30)
        own = ["algorithm=sft", f"model.path={folder}", f"data.path={rows}", "parallel=auto"]
        layout = tiny.plan(*offline, *own, hardware=hardware).layout
        return layout.settings.sequence_parallel, layout.estimate.fits

    assert [ways(80), ways(14), ways(5.5)] == [(1, True), (2, True), (4, True)]
