"""The one loop that serves every trainer: it feeds steps, logs, evaluates, saves and resumes."""

import logging
import shlex
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import transformers

from alignlib.buffers.disk import DiskBuffer
from alignlib.config import changes
from alignlib.core.errors import Interrupted, UserError, suggest
from alignlib.core.secrets import redacted
from alignlib.core.signals import StopRequest
from alignlib.core.streams import stream
from alignlib.engines.memory import peak_gb
from alignlib.evaluation.rollouts import PATIENCE, CollapseWatch
from alignlib.reporting.report import write_report
from alignlib.reporting.terminal import Terminal
from alignlib.reporting.trackers import Trackers
from alignlib.store.checkpoint import Checkpoint
from alignlib.store.folder import RunFolder, now
from alignlib.training import scoring, state
from alignlib.training.context import Session
from alignlib.training.costs import measured, traced
from alignlib.training.export import export_run
from alignlib.training.models import only_rolls_out
from alignlib.training.rollouts import ExperienceStore
from alignlib.training.step_metrics import StepMetrics

logger = logging.getLogger(__name__)

SAMPLE_SHOWINGS = 4  # in a run with no held-out rows to show
SMOOTHING = 0.9  # of `reward_smoothed`


@dataclass
class Loop:
    run: Session
    folder: RunFolder
    terminal: Terminal
    stop: StopRequest
    step: int = 0  # the last one finished
    best: dict[str, Any] | None = None  # the metric of checkpoint.best, its value and its step

    def __post_init__(self) -> None:
        run = self.run
        if run.config.checkpoint.best and not run.data.held_out:
            raise UserError("checkpoint.best needs held-out rows. Set data.eval_path or data.eval_fraction.")
        if (run.config.log.profile_step or 0) > run.total_steps:
            raise UserError(f"log.profile_step is past the run's {run.total_steps} steps. Lower it.")
        self._metrics = scoring.chosen_metrics(run)
        self._trackers = Trackers()
        self._smoothed: float | None = None
        self._store = ExperienceStore(run, self.folder.path) if isinstance(run.buffer, DiskBuffer) else None
        if self._store:
            run.stored_experience = self._store.recall if run.learns_only else self._store.make

    def _start(self) -> tuple[bool, Checkpoint | None]:
        finished, checkpoint, self._fingerprints = self.run.ranks.on_main(
            lambda: (*self._find_start(), self._fingerprints)
        )
        if finished:
            self.terminal.say(f"This run has already finished. The model is in {self.folder.path / 'model'}")
        elif self._store:
            self._store.start(checkpoint, self._fingerprints)
        return finished, checkpoint

    def train(self) -> None:
        run = self.run
        finished, checkpoint = self._start()
        if finished:
            return
        run.load()
        if checkpoint:
            state.restore(run, checkpoint)
            self.step = checkpoint.state["step"]
            best = checkpoint.state["best"]
            self.best = best if best and self._contest.items() <= best.items() else None
        # Nothing of an earlier attempt is touched until this one is known to start.
        run.ranks.on_main(self._take_over_folder)
        with self._trackers.opened(run.config, self.folder, self.step) if run.ranks.is_main else nullcontext():
            if not checkpoint:
                self._evaluate()
            self.stop.patient = True
            with self.terminal.progress(self.step, run.total_steps):
                self._train_to_the_end()
            if self._is_over:
                return self._finish()
        run.ranks.on_main(lambda: self.folder.note(status="interrupted", ended=now()))
        self.terminal.say(
            f"\nStep {self.step + 1} has no experience yet. Run the same command with buffer.job=rollout."
        )

    def roll_out(self) -> None:
        """The job that only makes experience, with the weights of the newest checkpoint. It leaves the run as it is."""
        run, store = self.run, self._store
        assert store
        finished, checkpoint = self._start()
        if finished:
            return
        steps = range(store.first_step + 1, min(store.first_step + store.buffer.steps, run.total_steps) + 1)
        if checkpoint:
            state.restore_components(run, checkpoint.state["components"])
        if not all(map(store.has, steps)):
            run.load(frozen_at=checkpoint)
        for step in steps:
            self.step, exists = step - 1, store.has(step)
            if not exists and self.step == store.first_step and (not self.step or self._is_due(run.config.eval.every)):
                store.evaluation = self._evaluation()
            self.step, run.steps_done = step, step - 1
            self._fresh_sheet("train")
            with self._profiled():
                (store.recall if exists else store.make)(run.data.batch(step, run.config.step_size))
            reward = run.sheet.metrics().get("reward")
            figure = "" if reward is None else f", with reward {reward:.3f},"
            self.terminal.say(f"Step {step}{figure} {'was already' if exists else 'is'} in {store.file(step).path}")

    @property
    def _is_over(self) -> bool:
        most = self.run.config.train.max_updates
        return self.step == self.run.total_steps or bool(most and self.run.learners["policy"].updates >= most)

    @property
    def _must_wait(self) -> bool:
        return bool(self._store and self.run.learns_only and not self._store.has(self.step + 1))

    def _find_start(self) -> tuple[bool, Checkpoint | None]:
        """Whether there is nothing left to do, and otherwise the checkpoint to go on from."""
        run, folder = self.run, self.folder
        self._fingerprints = run.fingerprints()
        if self._store and run.learns_only:
            step = next(iter(folder.checkpoints.by_step()), 0)
            self._fingerprints |= (
                self._store.rollout_fingerprints(step + 1)
                if step < run.total_steps
                else {key: value for key, value in folder.facts()["fingerprints"].items() if only_rolls_out(key)}
            )
        if not folder.has_trained():
            return False, None
        facts = folder.facts()
        found = changes.changed_settings(folder.tree(), run.config)
        found += changes.changed_content(facts.get("fingerprints", {}), self._fingerprints)
        changes.refuse_unless_allowed(found, run.config)
        same_end = (facts.get("total_steps"), folder.tree()["train"].get("max_updates"))
        if facts["status"] == "finished" and same_end == (run.total_steps, run.config.train.max_updates):
            return True, None
        if evaluations := self._evaluations():
            self._check_best_is_among(evaluations[0])
        checkpoint = folder.checkpoints.newest_sound()
        step = checkpoint.state["step"] if checkpoint else 0
        if step > run.total_steps:
            raise UserError(
                f"{folder.path} is at step {step}, past the {run.total_steps} asked for. Raise train.max_steps."
            )
        if checkpoint and facts["total_steps"] != run.total_steps and run.config.optimizer.follows_run_length:
            logger.warning(
                f"The learning rate now follows a schedule of {run.total_steps} steps, not {facts['total_steps']}."
            )
        logger.info(
            f"Resuming from {checkpoint.path}" if checkpoint else "There is no checkpoint, so the run starts again"
        )
        return False, checkpoint

    def _take_over_folder(self) -> None:
        self.folder.begin(self.run.config.tree, self.step)
        self.folder.note(ranks=self.run.ranks.size, total_steps=self.run.total_steps, fingerprints=self._fingerprints)
        for line in self.folder.lines("metrics.jsonl"):
            self._smoothed = line.get("reward_smoothed", self._smoothed)

    def _train_to_the_end(self) -> None:
        run, saving, watch = self.run, self.run.config.checkpoint, CollapseWatch()
        waits = False
        for line in deque((line for line in self.folder.lines("metrics.jsonl") if "loss" in line), PATIENCE - 1):
            list(watch.warnings(line))  # a streak outlasts a job
        while not (self._is_over or waits):
            self.step += 1
            for warning in watch.warnings(self._take_step()):
                logger.warning(warning)
            last = self._is_over
            waits = not last and self._must_wait
            is_best = (last or self._is_due(run.config.eval.every)) and self._is_best(self._evaluate())
            signal = 0 if last else max(run.ranks.gather(self.stop.signal))
            if signal or waits or is_best or self._is_due(saving.every) or (last and saving.at_end):
                self._save()
            if signal:
                run.ranks.on_main(lambda: self.folder.note(status="interrupted", ended=now()))
                raise Interrupted(signal)

    def _is_due(self, every: int | str | None) -> bool:
        steps = self.run.data.steps_per_epoch(self.run.config.step_size) if isinstance(every, str) else every
        return steps is not None and self.step % steps == 0

    def _profiled(self) -> AbstractContextManager[None]:
        name = f"{self.run.job.name}-step-{self.step}-rank-{self.run.ranks.rank}.json"
        wanted = self.step == self.run.config.log.profile_step
        return traced(self.folder.path / "profile" / name) if wanted else nullcontext()

    def _take_step(self) -> dict[str, float]:
        run, step = self.run, self.step
        self._fresh_sheet("train")
        run.steps_done = step - 1
        with self._profiled(), measured(run.ranks) as costs:
            with run.ranks.clock.phase("waiting"):
                batch = run.data.batch(step, run.config.step_size)
            run.config.algorithm.step(run, batch)
        metrics = run.sheet.metrics()
        if self._store and self._store.evaluation and step - 1 not in (line["step"] for line in self._evaluations()):
            self._record(self._store.evaluation)
        if "reward" in metrics:
            earlier = metrics["reward"] if self._smoothed is None else self._smoothed
            metrics["reward_smoothed"] = self._smoothed = SMOOTHING * earlier + (1 - SMOOTHING) * metrics["reward"]
        # A step that found nothing to learn from still has every common key.
        line = {
            "step": step,
            "loss": None,
            "grad_norm": None,
            "lr": run.learners["policy"].lr,
            "tokens": batch.token_count,
        }
        line |= metrics | costs | {"tokens_per_second": metrics.get("tokens", batch.token_count) / costs["seconds"]}
        if run.ranks.is_main:
            samples = run.sheet.samples[: run.config.log.samples]
            self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples))
            self.folder.append("metrics.jsonl", [line])
        shown = run.sheet.samples if (step - 1) % max(1, run.total_steps // SAMPLE_SHOWINGS) == 0 else []
        if self._is_due(run.config.log.every) or self._is_over:
            self.terminal.step(line)
            self._trackers.log(line)
        if shown:
            self._trackers.log({"step": step}, shown[: run.config.log.samples])
            self.terminal.samples([] if run.data.held_out else shown)
        return metrics

    def _evaluate(self) -> dict[str, float]:
        evaluation = None if self.run.learns_only else self._evaluation()
        return self._record(evaluation) if evaluation else {}

    def _evaluation(self) -> dict[str, Any] | None:
        run = self.run
        if not run.data.held_out:
            return None
        self._fresh_sheet("eval")
        run.config.algorithm.evaluate(run, run.data.held_out_batch())
        metrics = {
            f"eval/{name}": value for name, value in (run.sheet.metrics() | scoring.measure(run, self._metrics)).items()
        }
        if self.step == 0:
            self._check_best_is_among(metrics)
        return {"step": self.step, "metrics": metrics, "samples": run.sheet.samples}

    def _record(self, evaluation: dict[str, Any]) -> dict[str, float]:
        step, metrics, samples = (evaluation[key] for key in ("step", "metrics", "samples"))
        if self.run.ranks.is_main:
            self.folder.append("eval_samples.jsonl", ({"step": step, **sample} for sample in samples))
            self.folder.append("metrics.jsonl", [{"step": step, **metrics}])
        self._trackers.log({"step": step, **metrics})
        self.terminal.evaluation(step, metrics)
        self.terminal.samples(samples)
        return metrics

    def _fresh_sheet(self, purpose: str) -> None:
        """Also seeds the global generators, so that a user's reward which draws from them resumes exactly too."""
        self.run.sheet = StepMetrics()
        key = (self.run.config.seed, "global", purpose, self.step, self.run.ranks.rank)
        transformers.set_seed(int(stream(*key).integers(2**32)))

    def _evaluations(self) -> list[dict[str, Any]]:
        return [line for line in self.folder.lines("metrics.jsonl") if "loss" not in line]

    def _check_best_is_among(self, metrics: dict[str, Any]) -> None:
        if (best := self.run.config.checkpoint.best) and isinstance(metrics.get(best, []), list):
            raise UserError(
                f"checkpoint.best={best} is not a metric of this run. {suggest(best, set(metrics) - {best})}"
            )

    @cached_property
    def _contest(self) -> dict[str, Any]:
        """A best value stands only against the same metric on the same rows."""
        saving = self.run.config.checkpoint
        return {"metric": f"{saving.best_is} {saving.best}", "rows": self.run.data.held_out_fingerprint}

    def _is_best(self, metrics: dict[str, float]) -> bool:
        saving = self.run.config.checkpoint
        if (value := metrics.get(saving.best or "")) is None:
            return False
        sign = 1 if saving.best_is == "highest" else -1
        if self.best and sign * value <= sign * self.best["value"]:
            return False
        self.best = {**self._contest, "value": value, "step": self.step}
        return True

    @property
    def _warnings(self) -> list[str]:
        """Those of earlier attempts too."""
        return list(dict.fromkeys([*self.folder.facts().get("warnings", ()), *map(redacted, self.terminal.warnings)]))

    def _save(self) -> None:
        run, checkpoints = self.run, self.folder.checkpoints
        tensors = {name: learner.tensors() for name, learner in run.learners.items()}
        if run.ranks.is_main:
            self.folder.sync_lines()  # a checkpoint must never be ahead of the metrics
            checkpoints.write(self.step, {"step": self.step, "best": self.best, **state.capture(run)}, tensors)
            checkpoints.prune(run.config.checkpoint.keep, self.best["step"] if self.best else None)
            self.folder.note(best=self.best, warnings=self._warnings)
            write_report(self.folder)
        else:
            for each in tensors.values():
                deque(each, maxlen=0)  # every rank joins each gather

    def _finish(self) -> None:
        run, folder, terminal = self.run, self.folder, self.terminal
        run.data.report_streams()
        export_run(run, folder, self.step)
        peaks = run.ranks.gather(round(peak_gb(run.ranks.device), 2))
        run.ranks.on_main(
            lambda: folder.note(status="finished", ended=now(), peak_memory_gb=peaks, warnings=self._warnings)
        )
        if not run.data.held_out:
            terminal.say(
                "\nNo rows were held out. To compare before and after, set data.eval_path or data.eval_fraction."
            )
        elif run.learns_only:
            terminal.say(f"\nTo score the result on the held-out rows: alignlib eval {shlex.quote(str(folder.path))}")
        elif run.ranks.is_main and (evaluations := self._evaluations()):
            terminal.comparison(evaluations[0], evaluations[-1])
        if self.best:
            terminal.say(
                f"\nThe {self.best['metric']} was {self.best['value']:.3f}, in checkpoints/step-{self.best['step']}"
            )
        terminal.say(f"\nThe model is in {folder.path / 'model'}", style="bold")
