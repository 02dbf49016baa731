"""The one training loop, which serves every trainer: it feeds steps, evaluates, saves and exports."""

import copy
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from alignlib.buffers.disk import DiskBuffer
from alignlib.core.errors import Interrupted
from alignlib.core.signals import StopRequest
from alignlib.data.cache import BUILDER_VERSION
from alignlib.engines.memory import peak_gb
from alignlib.generation.generator import GeneratorFailure
from alignlib.reporting.report import write_report
from alignlib.reporting.terminal import Terminal
from alignlib.store.facts import now
from alignlib.store.folder import RunFolder
from alignlib.training import checkpointing, component_state
from alignlib.training.best import BestSoFar, check_is_measured
from alignlib.training.context import TrainerRun
from alignlib.training.costs import measured, profiled
from alignlib.training.experience_store import ExperienceFolder, ExperienceStore
from alignlib.training.export import export_run
from alignlib.training.held_out import evaluate_after
from alignlib.training.lagged import LaggedRollouts
from alignlib.training.models import Models
from alignlib.training.resuming import Start
from alignlib.training.rollouts import FreshRollouts, RecordedRollouts, RolloutSource, StoredRollouts
from alignlib.training.run_log import RunLog


class Loop:
    """Trains from a `Start` to the end of the run. Every rank runs it alike."""

    def __init__(self, models: Models, start: Start, folder: RunFolder, terminal: Terminal, stop: StopRequest) -> None:
        plan = self.plan = models.plan
        self.models, self.start, self.folder, self.terminal, self.stop = models, start, folder, terminal, stop
        self.rollouts = _rollout_source(models, start, folder)
        self.run = TrainerRun(models, self.rollouts)
        self.log, self.best = RunLog(plan, folder, terminal), BestSoFar(plan)
        self.step = 0  # the last one finished
        self._saved_step = 0  # that of the newest checkpoint

    def train(self) -> None:
        """Returns when the run has finished or must wait for a rollout job. A signal ends it with `Interrupted`."""
        plan, checkpoint = self.plan, self.start.checkpoint
        self.models.load()
        if checkpoint:
            checkpointing.restore(self.models, checkpoint)
            self.step = self._saved_step = checkpoint.state["step"]
            self.best.restore(checkpoint.state["best"])
        if not self._is_over:
            self.models.prepare_generator()
        # Nothing of an earlier attempt is touched until this one is known to start.
        plan.ranks.on_main(self._take_over_folder)
        with self.log.opened(self.step), closing(self.rollouts):
            if not checkpoint:
                self._evaluate()
            elif checkpoint.state.get("owes_evaluation") and not self.log.has_evaluation(self.step):
                self.best.offer(self._evaluate(), self.step)
            self.stop.patient = True  # from here a signal waits for the step to end and be saved
            with self.terminal.progress(self.step, plan.total_steps):
                self._take_steps()
            if self._is_over:
                self._finish()
                return
        self._note_interrupted()
        self.terminal.say(
            f"\nStep {self.step + 1} has no experience yet. Run the same command with buffer.job=rollout."
        )

    @property
    def _is_over(self) -> bool:
        most = self.plan.config.train.max_updates
        return self.step == self.plan.total_steps or bool(most and self.models.learners["policy"].updates >= most)

    def _take_steps(self) -> None:
        plan, config = self.plan, self.plan.config
        must_wait = False
        while not (self._is_over or must_wait):
            with self._saving_if_sampling_fails():
                self.step += 1
                self._take_step()
            is_last = self._is_over
            must_wait = not is_last and not self.rollouts.is_ready(self.step + 1)
            is_best = False
            if is_last or plan.is_due(config.eval.every, self.step):
                with self._saving_if_sampling_fails(owes_evaluation=True):
                    is_best = self.best.offer(self._evaluate(), self.step)
            signal = 0 if is_last else max(plan.ranks.gather(self.stop.signal))
            is_due = plan.is_due(config.checkpoint.every, self.step) or (is_last and config.checkpoint.at_end)
            if is_due or is_best or must_wait or signal:
                with self._saving_if_sampling_fails():
                    self.rollouts.settle()
                self._save(self.step, checkpointing.Extras())
            if signal:
                self._note_interrupted()
                raise Interrupted(signal)

    @contextmanager
    def _saving_if_sampling_fails(self, **state: Any) -> Iterator[None]:
        """If vLLM or the environment fails in the block, this saves the run as it was before, with `state`."""
        if not (self.plan.served or self.plan.episodes):
            yield
            return
        learners = self.models.learners.values()
        step, updates = self.step, [learner.updates for learner in learners]
        components = copy.deepcopy(component_state.capture(self.plan))
        try:
            yield
        except GeneratorFailure as failure:
            # A plugin may have updated before it sampled, and half a step cannot be saved.
            if step == self._saved_step or updates != [learner.updates for learner in learners]:
                raise
            self._save(step, checkpointing.Extras(state, components))
            raise GeneratorFailure(f"{failure} The run is saved at step {step}.") from failure

    def _take_step(self) -> None:
        plan, run, step = self.plan, self.run, self.step
        run.begin("train", step)
        with profiled(plan, self.folder, step), measured(self.models) as costs:
            with plan.ranks.clock.phase("waiting"):
                batch = self.rollouts.prompts(step)
            plan.trainer.step(run, batch)
        if (carried := self.rollouts.evaluation) and not self.log.has_evaluation(step - 1):
            self.log.evaluation(**carried)
        # A step that found nothing to learn from still has every common key.
        line: dict[str, Any] = {"step": step, "loss": None, "grad_norm": None}
        line |= {"lr": self.models.learners["policy"].lr, "tokens": batch.token_count} | run.metrics.values()
        if "reward" in line:
            line["reward_smoothed"] = self.log.smoothed(line["reward"])
        line |= costs | {"tokens_per_second": line["tokens"] / costs["seconds"]}
        self.log.step(line, run.metrics.samples, is_last=self._is_over)

    def _evaluate(self) -> dict[str, float]:
        """Evaluates and logs the current weights, where this job can. Returns the metrics."""
        evaluation = evaluate_after(self.run, self.step) if self.rollouts.can_evaluate else None
        if not evaluation:
            return {}
        if self.step == 0:
            check_is_measured(self.plan.config.checkpoint, evaluation["metrics"])
        self.log.evaluation(**evaluation)
        return evaluation["metrics"]

    def _save(self, step: int, own: checkpointing.Extras) -> None:
        ranks, extras = self.plan.ranks, self.rollouts.extras(step)
        extras.state, extras.components = own.state | extras.state, own.components | extras.components
        ranks.on_main(self.folder.sync_lines)  # a checkpoint must never be ahead of the metrics
        checkpointing.save(self.models, self.folder.checkpoints, step, self.best.record, extras)
        self._saved_step = step
        ranks.on_main(self._note_saved)

    def _finish(self) -> None:
        ranks = self.plan.ranks
        self.plan.data.report_streams()
        export_run(self.models, self.folder, self.step)
        peaks = ranks.gather(round(peak_gb(ranks.device), 2))
        ranks.on_main(lambda: self._note_finished(peaks))
        self.log.summary(self.best.record, evaluated=self.rollouts.can_evaluate)

    def _take_over_folder(self) -> None:
        plan = self.plan
        self.folder.begin(
            plan.config.given_tree,
            self.step,
            ranks=plan.ranks.size,
            total_steps=plan.total_steps,
            fingerprints=self.start.fingerprints,
            builder_version=BUILDER_VERSION,
        )

    def _note_saved(self) -> None:
        folder, best = self.folder, self.best.record
        folder.checkpoints.prune(self.plan.config.checkpoint.keep, best["step"] if best else None)
        folder.note(best=best, warnings=self.log.warnings)
        write_report(folder)

    def _note_finished(self, peaks: list[float]) -> None:
        self.folder.note(
            status="finished",
            ended=now(),
            last_step=self.step,
            results=self.folder.exports.hashes(),
            peak_memory_gb=peaks,
            warnings=self.log.warnings,
        )

    def _note_interrupted(self) -> None:
        self.plan.ranks.on_main(lambda: self.folder.note(status="interrupted", ended=now()))


def _rollout_source(models: Models, start: Start, folder: RunFolder) -> RolloutSource:
    plan = models.plan
    if plan.config.generator.lag:
        return LaggedRollouts(models, start.checkpoint)
    if not isinstance(plan.components.buffer, DiskBuffer):
        return FreshRollouts(plan)
    store = ExperienceStore(ExperienceFolder(plan, folder.path), start.checkpoint, start.fingerprints)
    return StoredRollouts(store) if plan.job.from_stored_rollouts else RecordedRollouts(store)
