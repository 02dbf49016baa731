"""What a plan takes from components of the user's own, and what its models leave behind."""

import gc
import weakref
from dataclasses import dataclass
from typing import ClassVar
from unittest import mock

import pytest
from support import tiny

from alignlib import UserError, register
from alignlib.core.registry import registered
from alignlib.distributed.hardware import Hardware
from alignlib.engines.optimizers import SGD
from alignlib.trainers.dpo import DPO
from alignlib.training.models import Models


def test_a_reference_that_a_trainer_names_is_loaded_under_lora(offline, model):
    other = str(model(seed=1))

    @dataclass
    class Anchored(DPO):
        sections: ClassVar = {**DPO.sections, "reference": {"path": other}}

    with mock.patch.dict(registered("trainer")):
        register("trainer", "anchored")(Anchored)
        roles = tiny.plan(*offline, "algorithm=anchored", f"model.path={model()}", "model.lora.rank=2").roles
    assert (roles.reference.source.path, roles.policy_is_reference) == (other, False)


def test_a_component_is_built_once_from_its_given_values_and_asked_as_an_instance(ppo):
    @dataclass
    class Halving(SGD):
        def __post_init__(self):
            self.momentum /= 2

        @property
        def elementwise(self):
            return False

    with mock.patch.dict(registered("optimizer")):
        register("optimizer", "halving")(Halving)
        own = ["~optimizer.eps", "optimizer=halving", "optimizer.momentum=0.8", "parallel=zero2"]
        plan = tiny.plan(*ppo, *own, hardware=Hardware("cpu", 2))
        assert plan.components.optimizer.momentum == 0.4
        with pytest.raises(UserError, match="needs each weight whole"):
            plan.settle()


def test_the_weights_are_freed_without_waiting_for_the_garbage_collector(ppo, caplog):
    # On some CPUs its import logs an exception. pytest would keep that, and with it the frames that load the model.
    caplog.set_level("ERROR", logger="bitsandbytes")
    gc.disable()
    try:
        with Models(tiny.plan(*ppo, "model.lora.rank=2")) as models:
            models.load()
            engine = weakref.ref(models.roles["policy"].engine)
        del models
        assert engine() is None
    finally:
        gc.enable()
