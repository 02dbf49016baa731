"""Starting the engine that a role's placement asks for."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import torch

from alignlib.distributed.ranks import Ranks
from alignlib.engines import memory
from alignlib.engines.engine import Engine
from alignlib.engines.layout import Layout
from alignlib.engines.offloading import OffloadedWeights
from alignlib.engines.optimizers import OptimizerSettings
from alignlib.engines.placement import Placement
from alignlib.engines.torch_engine import TorchEngine
from alignlib.models.blocks import blocks_of, checkpoint_blocks, compile_blocks
from alignlib.models.classes import decoder_of
from alignlib.models.kernels.flex import Flex, Survey
from alignlib.models.kernels.llama_layers import fuse_llama_layers
from alignlib.models.kernels.matmul import use_fast_matmul
from alignlib.models.loading import ModelSpec
from alignlib.models.stretches import Stretch

logger = logging.getLogger(__name__)


class EngineFactory:
    """Loads each model of a layout into its engine, and owns the folders that they swap to."""

    def __init__(self, layout: Layout, ranks: Ranks) -> None:
        self.layout, self.ranks = layout, ranks
        self._swap_folders: list[tempfile.TemporaryDirectory[str]] = []

    def start(self, spec: ModelSpec, optimizer: OptimizerSettings | None) -> Engine:
        """An engine with the model's weights loaded. With no `optimizer`, it only runs the model."""
        engine = self._build(spec, self.layout.place(spec), optimizer)
        if spec.trained and spec.trained.gradient_checkpointing is None and self.layout.passes.checkpoints(spec):
            _checkpoint_if_possible(engine)
        if spec.generates and (engine.mesh.pipeline == 1 or engine.mesh.is_leader):
            with torch.no_grad():
                engine.run(engine.network.measure_logit_transform)
        self._speed_up(engine)
        if engine.mesh.sequence_parallel > 1:
            from alignlib.engines.deepspeed.ulysses import sequence_split

            engine.network.sequence = sequence_split(engine.mesh, self.ranks)
        if engine.placement.is_offloaded and self.ranks.device.type != "cpu":
            engine.offloaded = OffloadedWeights(engine.network, self.ranks.device)
        return engine

    def close(self) -> None:
        for folder in self._swap_folders:
            folder.cleanup()

    def _build(self, spec: ModelSpec, placement: Placement, optimizer: OptimizerSettings | None) -> Engine:
        if placement.pipeline > 1:
            from alignlib.engines.pipeline.engine import PipelineEngine

            return PipelineEngine(spec, placement, optimizer, self.ranks)
        if placement.stage is None:
            return TorchEngine(spec, placement, optimizer, self.ranks)
        from alignlib.engines.deepspeed.config import deepspeed_config
        from alignlib.engines.deepspeed.engine import DeepSpeedEngine

        config = deepspeed_config(spec, placement, self.layout.raw_deepspeed, self._swap_folder(placement))
        return DeepSpeedEngine(spec, placement, optimizer, self.ranks, config, partial(self._may_gather, spec))

    def _speed_up(self, engine: Engine) -> None:
        spec, settings = engine.spec, self.layout.settings
        if self.layout.uses_gpu_kernels(spec):
            use_flex_attention(engine)
        if settings.compile and spec.packs:
            compile_blocks(decoder_of(engine.network.model), "parallel.compile")
            return
        if settings.compile:
            logger.warning(f"parallel.compile leaves {spec.source.path} as it is: only packed models are compiled.")
        if spec.source.architecture.llama_layers:
            fuse_llama_layers(engine.network)
        if self.ranks.device.type == "cpu":
            use_fast_matmul(engine.network)

    def _swap_folder(self, placement: Placement) -> Path:
        """A new folder on the NVMe disk. Each role and rank needs its own, as DeepSpeed's file names would collide."""
        if "nvme" not in (placement.offload_optimizer, placement.offload_params):
            return Path()
        folder = tempfile.TemporaryDirectory(prefix="alignlib-swap-", dir=self.layout.settings.nvme_path)
        self._swap_folders.append(folder)
        logger.info(f"Swapping to {folder.name}")
        return Path(folder.name)

    def _may_gather(self, spec: ModelSpec, size: float) -> bool:
        """Whether a role's `size` bytes of weights may be gathered for a rollout. Every rank gets the same answer."""
        estimate = self.layout.estimate
        gathers = estimate.gathers(spec.source.key)
        if self.layout.settings.gather_for_sampling != "auto":
            return gathers
        # The estimate cannot know what a user's own code keeps on the device.
        if gathers and not self.ranks.any(memory.in_use(self.ranks.device) + size > estimate.capacity):
            return True
        logger.warning(
            "The gathered weights would not fit, so sampling gathers them for each token: slower, same results."
        )
        return False


def _checkpoint_if_possible(engine: Engine) -> None:
    model, key = engine.network.model, f"{engine.spec.source.key}.gradient_checkpointing"
    if blocks_of(model):
        checkpoint_blocks(model, key)
    else:
        logger.warning(f"The run may not fit without {key}, which {model.config.model_type} models do not allow.")


def use_flex_attention(engine: Engine) -> None:
    """Turns FlexAttention on if it passes its self-check. Ranks may differ in this, as it uses no collectives."""
    network, survey = engine.network, Survey()
    with torch.no_grad():
        engine.run(lambda: network.relayed(lambda: network.packed([Stretch([network.pad_id])], survey)))
    if survey.flex_works(engine.spec.learns):
        network.packed_pattern = Flex
