"""A plugin whose trainers take each step once with every built-in loss of a family, so that one run tries them all."""

from dataclasses import make_dataclass

from alignlib import register
from alignlib.config import built_ins  # noqa: F401
from alignlib.core.registry import is_built_in, registered

ALGORITHMS = ("dpo", "kto", "reward-model", "kd", "ppo", "grpo", "rloo")  # one for each family


def _with_every_loss(trainer):
    def step(self, run, batch):
        for name, kind in registered("loss").items():
            if is_built_in(kind) and kind.family == trainer.loss_family:
                run.loss = kind()
                trainer.step(self, run, batch)
                run.log(**{f"tried/{name}": 1})

    return make_dataclass(f"Every{trainer.__name__}Loss", [], bases=(trainer,), namespace={"step": step})


for algorithm in ALGORITHMS:
    register("trainer", f"{algorithm}-every-loss")(_with_every_loss(registered("trainer")[algorithm]))
