import pytest
from support import tiny

from alignlib.config.generator_rules import correction_of
from alignlib.core.errors import UserError
from alignlib.engines.settings import ParallelSettings
from alignlib.generation.settings import GeneratorSettings
from alignlib.launch import workers

PLUGIN = """
from dataclasses import dataclass
import alignlib

@alignlib.register("loss", "own-call")
@dataclass
class OwnCall(alignlib.GRPOLoss):
    def __call__(self, outputs, batch):
        return {"loss": batch.token_mean(outputs.log_probs)}

@alignlib.register("loss", "own-defaults")
@dataclass
class OwnDefaults(alignlib.GRPOLoss):
    epsilon: float = 0.1
"""


@pytest.fixture(scope="module")
def plan(small, model, tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "generator_rule_losses.py"
    plugin.write_text(PLUGIN)
    given = [*small, f"model.path={model('llama')}", f"plugins=[{plugin}]"]

    def make(words):
        words = words.format(llama=model("llama"), t5=model("t5")).split()
        own = [] if any(word.startswith("algorithm=") for word in words) else ["algorithm=grpo", "reward=length"]
        return tiny.plan(*given, *own, *words)

    return make


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("", "none"),
        ("generator=vllm", "truncate"),
        ("generator.lag=1", "truncate"),
        ("algorithm.correction.kind=mask", "mask"),
        ("generator=vllm loss=own-defaults", "truncate"),
        ("generator=vllm loss=own-call", "none"),
        ("generator.lag=1 loss=own-call algorithm.correction.kind=none", "none"),
    ],
)
def test_the_correction_is_on_with_vllm_or_lag(words, kind, plan):
    made = plan(words)
    assert correction_of(made.config, made.components).kind == kind


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generator.lag=1 loss=own-call", "loss=own-call does not apply algorithm.correction"),
        ("generator=vllm algorithm=minillm-kd teacher.path={llama}", "algorithm.teacher_mix=0"),
        ("generator.lag=1 algorithm=seqkd teacher.path={llama}", "no rollouts to sample ahead"),
        ("generator.lag=1 loss=dapo", "loss.resample"),
        ("generator.lag=1 buffer=disk", "buffer.steps"),
        ("generator=vllm generator.lag=1 generator.sleep=true", "Servers that sleep"),
        ("generator=vllm generator.url=localhost:8000", "generator.url must look like"),
        ("generator=vllm generator.url=['http://localhost:1','http://localhost:1/v1']", "twice"),
        ("generator=vllm generator.url=http://localhost:1 algorithm=distillm2 teacher.path={llama}", "two models"),
        ("generator=vllm generator.arguments=['--host','0.0.0.0']", "cannot set the address"),
        ("generator=vllm generator.devices=3 generator.tensor_parallel=2", "must divide"),
        ("generator=vllm generator.devices=[1,1]", "each GPU once"),
        ("generator=vllm model.path={t5}", "encoder-decoder"),
        ("generator=vllm generator.command=no-such-vllm", "there is no program no-such-vllm"),
        ("generator=vllm generator.sync=nccl", "needs GPUs"),
        ("generator=vllm generator.url=http://localhost:1 generator.token_variable=NO_SUCH_KEY", "token_variable"),
        ("generator=sglang", "not a preset"),
        ("algorithm.correction.kind=mask algorithm.correction.low=3", "every token is masked"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(words, message, plan):
    with pytest.raises(UserError, match=message):
        made = plan(words)
        made.settle()
        made.check_machine()


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("generator.url=http://localhost:1", "generator.url"),
        ("generator=vllm generator.url=http://localhost:1 generator.devices=2", "generator.devices"),
        ("generator=vllm generator.replace_model=true", "generator.replace_model"),
        ("generator.lag=1 algorithm.correction.low=0.1", "algorithm.correction.low"),
    ],
)
def test_a_key_that_does_nothing_gets_a_warning(words, key, plan):
    assert [warning.key for warning in plan(words).config.warnings] == [key]


@pytest.mark.parametrize(
    ("settings", "ranks", "servers"),
    [
        ({}, 7, [[7]]),
        ({"devices": 4, "tensor_parallel": 2}, 4, [[4, 5], [6, 7]]),
        ({"devices": [5, 7]}, 5, [[5], [7]]),
        ({"sleep": True, "tensor_parallel": 4}, 8, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_eight_gpus_are_divided(settings, ranks, servers, monkeypatch):
    monkeypatch.setattr(workers, "count_gpus", lambda: 8)
    generator = GeneratorSettings("vllm", **settings)
    assert workers.count_devices(ParallelSettings(zero_stage=3), generator) == ranks
    assert generator.devices_of_servers(8, ranks) == servers


@pytest.mark.parametrize(
    ("devices", "gpus", "ranks", "message"),
    [(None, 1, 1, "generator.sleep=true"), (2, 8, 7, "Lower parallel.devices"), ([8], 8, 1, "more than this node's")],
)
def test_servers_and_ranks_never_share_a_gpu_unasked(devices, gpus, ranks, message):
    with pytest.raises(UserError, match=message):
        GeneratorSettings("vllm", devices=devices).devices_of_servers(gpus, ranks)
