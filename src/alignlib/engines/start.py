"""Choosing the engine for a model."""

import logging

import torch

from alignlib.core.errors import UserError
from alignlib.core.ranks import Ranks
from alignlib.engines.engine import Engine
from alignlib.engines.settings import OptimizerSettings, ParallelSettings
from alignlib.engines.torch_engine import TorchEngine
from alignlib.models.loading import Blueprint

logger = logging.getLogger(__name__)


def choose_stage(settings: ParallelSettings, ranks: Ranks) -> int | None:
    stage = settings.zero_stage
    if stage == "auto":
        stage = None if ranks.size == 1 else 2
    if stage is None and ranks.size > 1:
        raise UserError(f"parallel=single is one process, but {ranks.size} were launched. Use parallel=zero2.")
    engine = "plain torch" if stage is None else f"DeepSpeed ZeRO-{stage}"
    logger.info(f"Layout: {engine} on {ranks.size} x {ranks.device.type}")
    return stage


def start_engine(blueprint: Blueprint, optimizer: OptimizerSettings | None, ranks: Ranks, stage: int | None) -> Engine:
    engine: Engine
    # Below stage 3, ZeRO shards only gradients and optimizer state, and a frozen model has neither.
    if stage is None or (optimizer is None and stage < 3):
        engine = TorchEngine(blueprint, optimizer, ranks)
    else:
        from alignlib.engines.deepspeed_engine import DeepSpeedEngine

        engine = DeepSpeedEngine(blueprint, optimizer, ranks, stage)
    if blueprint.generates:
        with torch.no_grad():
            engine.run(engine.network.measure_logit_transform)
    return engine
