"""A run's layout: settled and checked for all its models, and then the start of each one's engine."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from alignlib.core.errors import UserError
from alignlib.distributed.ranks import ImaginedRanks, Ranks
from alignlib.engines import auto, memory
from alignlib.engines.engine import Engine
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.placement import Placement, check_machine, place
from alignlib.engines.settings import ParallelSettings
from alignlib.engines.torch_engine import TorchEngine
from alignlib.generation.static_decoding import StaticDecoding
from alignlib.models.blocks import compile_blocks
from alignlib.models.kernels.flex import Flex, Survey
from alignlib.models.kernels.matmul import use_fast_matmul
from alignlib.models.loading import ModelSpec

logger = logging.getLogger(__name__)


class Layout:
    def __init__(self, asked: ParallelSettings, specs: Sequence[ModelSpec], ranks: Ranks, clip_norm: float) -> None:
        """The first spec is the policy's."""
        if asked.zero_stage is None and ranks.size > 1:
            raise UserError(f"parallel=single is one process, but {ranks.size} were launched. Use parallel=zero2.")
        if ranks.size % asked.tensor_parallel:
            raise UserError(
                f"parallel.tensor_parallel={asked.tensor_parallel} must divide the {ranks.size} ranks launched."
            )
        self.ranks = ranks
        self.capacity = memory.capacity(ranks, asked.max_memory_gb)
        self.settings = auto.choose(asked, specs, ranks, self.capacity) if asked.zero_stage == "auto" else asked
        self.raw: dict[str, Any] = {}
        self._swap_folders: list[tempfile.TemporaryDirectory[str]] = []
        placements = [self.place(spec) for spec in specs]
        for spec, placement in () if isinstance(ranks, ImaginedRanks) else zip(specs, placements, strict=True):
            check_machine(spec, placement, self.settings, ranks)
            if placement.stage is not None:
                from alignlib.engines.deepspeed.config import check_precision

                check_precision(placement)
        if asked.deepspeed:
            from alignlib.engines.deepspeed.config import raw_settings

            self.raw = raw_settings(self.settings, placements[0], clip_norm, ranks)
        logger.info(f"Layout: {placements[0]}, on {ranks.size} x {ranks.device.type}")

    def place(self, spec: ModelSpec) -> Placement:
        return place(spec, self.settings, self.ranks)

    def start(self, spec: ModelSpec, optimizer: OptimizerSettings | None) -> Engine:
        placement = self.place(spec)
        engine: Engine
        if placement.stage is None:
            engine = TorchEngine(spec, placement, optimizer, self.ranks)
        else:
            from alignlib.engines.deepspeed.config import deepspeed_config
            from alignlib.engines.deepspeed.engine import DeepSpeedEngine

            config = deepspeed_config(spec, placement, self.raw, self._swap_folder(placement))
            engine = DeepSpeedEngine(spec, placement, optimizer, self.ranks, config, self._may_gather)
        if spec.generates:
            with torch.no_grad():
                engine.run(engine.network.measure_logit_transform)
        self._speed_up(engine, spec)
        if placement.is_offloaded:
            engine.network.to("cpu")
        return engine

    def _speed_up(self, engine: Engine, spec: ModelSpec) -> None:
        network, on_cpu = engine.network, self.ranks.device.type == "cpu"
        if not on_cpu and self.settings.gpu_kernels and spec.packs:
            use_gpu_kernels(engine, spec)
        if self.settings.compile and spec.packs:
            return compile_blocks(network.model, "parallel.compile")
        if self.settings.compile:
            logger.warning(f"parallel.compile leaves {spec.source.path} as it is: only packed models are compiled.")
        if on_cpu:
            use_fast_matmul(network)

    def close(self) -> None:
        for folder in self._swap_folders:
            folder.cleanup()

    def _swap_folder(self, placement: Placement) -> Path:
        """One for each role and rank, since DeepSpeed's file names would collide."""
        if "nvme" not in (placement.offload_optimizer, placement.offload_params):
            return Path()
        self._swap_folders.append(tempfile.TemporaryDirectory(prefix="alignlib-swap-", dir=self.settings.nvme_path))
        logger.info(f"Swapping to {self._swap_folders[-1].name}")
        return Path(self._swap_folders[-1].name)

    def _may_gather(self, size: float) -> bool:
        if self.settings.gather_for_sampling != "auto":
            return self.settings.gather_for_sampling
        if self.ranks.any(memory.in_use(self.ranks.device) + size > memory.FOR_GATHERING * self.capacity):
            logger.warning(
                "The gathered weights would not fit, so sampling gathers them for each token: slower, same results."
            )
            return False
        return True


def use_gpu_kernels(engine: Engine, spec: ModelSpec) -> None:
    """Neither communicates, so ranks may come to different verdicts."""
    network, survey = engine.network, Survey()
    with torch.no_grad():
        engine.run(lambda: network.packed([[network.pad_id]], survey))
    if survey.flex_works(spec.learns):
        network.layout = Flex
    if spec.generates and engine.placement.tensor_parallel == 1:
        network.static_decoding = StaticDecoding(network)
