"""A run's layout: the parallel settings and each role's placement, settled with no weights."""

import logging
from collections.abc import Sequence
from typing import Any

from alignlib.core.errors import UserError
from alignlib.distributed.hardware import Hardware
from alignlib.engines import auto
from alignlib.engines.anatomy import Anatomy
from alignlib.engines.placement import Placement, check_machine, place
from alignlib.engines.settings import ParallelSettings
from alignlib.engines.workload import Workload
from alignlib.models.loading import ModelSpec

logger = logging.getLogger(__name__)


class Layout:
    """Where each model of a run will live, and how its passes run.

    Making it resolves `parallel=auto`, the micro-batch and gradient checkpointing, and refuses what cannot work.
    """

    def __init__(
        self,
        asked: ParallelSettings,
        specs: Sequence[ModelSpec],
        hardware: Hardware,
        clip_norm: float,
        workload: Workload | None = None,
    ) -> None:
        """The first of `specs` is the policy. With no `workload`, only the models at rest have to fit."""
        devices = hardware.devices
        if asked.zero_stage is None and devices > 1:
            raise UserError(f"parallel=single is one process, but {devices} were launched. Use parallel=zero2.")
        if devices % asked.ways:
            raise UserError(f"parallel.{asked.split}={asked.ways} must divide the {devices} ranks launched.")
        self.hardware, self.specs = hardware, list(specs)
        workload = workload or Workload()
        anatomies = [Anatomy(spec) for spec in (*specs, *workload.brief_specs)]
        self.estimate = auto.choose(asked, anatomies, workload, hardware)
        self.settings, self.passes = self.estimate.settings, self.estimate.passes
        policy = self.place(specs[0])
        if policy.pipeline > 1 or policy.sequence_parallel > 1:
            for spec in specs[1:]:
                if getattr(self.place(spec), self.settings.split) == 1:
                    logger.info(f"{spec.source.key} is not split, and runs whole on every rank.")
        self.raw_deepspeed: dict[str, Any] = {}
        if asked.deepspeed:
            from alignlib.engines.deepspeed.config import raw_settings

            self.raw_deepspeed = raw_settings(self.settings, policy, clip_norm, hardware)
        logger.info(f"Layout: {policy}, on {devices} x {hardware.device_type}")
        logger.info(auto.explain(asked, self.estimate))

    def place(self, spec: ModelSpec) -> Placement:
        return place(spec, self.settings, self.hardware)

    def uses_gpu_kernels(self, spec: ModelSpec) -> bool:
        """Whether FlexAttention and the recorded decoding step are tried for this model."""
        return self.hardware.device_type == "cuda" and self.settings.gpu_kernels and spec.packs

    def check_machine(self) -> None:
        """Refuses a layout that needs something which this machine lacks. `check` and `plan` leave this out."""
        for spec in self.specs:
            placement = self.place(spec)
            check_machine(spec, placement, self.settings, self.hardware)
            if placement.stage is not None and placement.pipeline == 1:
                from alignlib.engines.deepspeed.config import check_precision

                check_precision(placement)
