"""A run's examples and tokens, and its memory under other layouts than its own."""

from dataclasses import dataclass

from alignlib.distributed.hardware import Hardware
from alignlib.engines import auto
from alignlib.engines.memory_estimate import MemoryEstimate
from alignlib.engines.settings import ParallelSettings
from alignlib.training.plan import RunPlan
from alignlib.training.workload import trained_lengths


@dataclass
class Estimate:
    """What a planned run would need, under its own layout or any other."""

    plan: RunPlan

    @property
    def samples_responses(self) -> bool:
        """Whether `example_tokens` counts sampled responses, each at its full length."""
        return self.plan.config.sampling is not None and self.plan.trainer.takes == "prompts"

    @property
    def example_tokens(self) -> float:
        """The mean tokens of an example."""
        return trained_lengths(self.plan.config, self.plan.trainer, self.plan.example_lengths).mean

    @property
    def examples(self) -> int:
        plan, size = self.plan, self.plan.step_size
        if not plan.data.train.size:
            return plan.total_steps * size
        epochs, more = divmod(plan.total_steps, plan.data.steps_per_epoch(size))
        return epochs * plan.data.train.size + more * size

    def memory(self, settings: ParallelSettings, hardware: Hardware) -> MemoryEstimate:
        """The memory under a layout, with the micro-batches and checkpointing that a run would choose there."""
        return auto.choose(settings, self.plan.layout.estimate.anatomies, self.plan.workload, hardware)
