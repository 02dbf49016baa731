"""The one loop that serves every trainer: it feeds steps, logs, evaluates, saves and resumes."""

import logging
import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import transformers

from alignlib.core.errors import Interrupted, UserError, suggest
from alignlib.core.signals import StopRequest
from alignlib.core.streams import stream
from alignlib.engines.memory import peak_gb
from alignlib.evaluation.rollouts import CollapseWatch
from alignlib.runs import changes, scoring, state
from alignlib.runs.checkpoint import Checkpoint
from alignlib.runs.folder import RunFolder, now
from alignlib.runs.outputs import export_run
from alignlib.runs.session import Session, Sheet
from alignlib.runs.terminal import Terminal

logger = logging.getLogger(__name__)

SAMPLE_SHOWINGS = 4  # in a run with no held-out rows to show


@dataclass
class Loop:
    run: Session
    folder: RunFolder
    terminal: Terminal
    stop: StopRequest
    step: int = 0  # the last one finished
    best: dict[str, Any] | None = None  # the metric of checkpoint.best, its value and its step

    def train(self) -> None:
        run = self.run
        if run.config.checkpoint.best and not run.data.held_out:
            raise UserError("checkpoint.best needs held-out rows. Set data.eval_path or data.eval_fraction.")
        self._metrics = scoring.chosen_metrics(run)
        finished, checkpoint = run.ranks.on_main(self._find_start)
        if finished:
            self.terminal.say(f"This run has already finished. The model is in {self.folder.path / 'model'}")
            return
        run.load()
        if checkpoint:
            state.restore(run, checkpoint)
            self.step = checkpoint.state["step"]
            best = checkpoint.state["best"]
            self.best = best if best and self._contest.items() <= best.items() else None
        # Nothing of an earlier attempt is touched until this one is known to start.
        run.ranks.on_main(self._take_over_folder)
        if not checkpoint:
            self._evaluate()
        self.stop.patient = True
        with self.terminal.progress(self.step, run.total_steps):
            self._train_to_the_end()
        self._finish()

    def _find_start(self) -> tuple[bool, Checkpoint | None]:
        """Whether there is nothing left to do, and otherwise the checkpoint to go on from."""
        run, folder = self.run, self.folder
        self._fingerprints = run.fingerprints()
        if not folder.has_trained():
            return False, None
        facts = folder.facts()
        found = changes.changed_settings(folder.tree(), run.config)
        found += changes.changed_content(facts.get("fingerprints", {}), self._fingerprints)
        changes.refuse_unless_allowed(found, run.config)
        if facts["status"] == "finished" and facts["total_steps"] == run.total_steps:
            return True, None
        if evaluations := self._evaluations():
            self._check_best_is_among(evaluations[0])
        checkpoint = folder.checkpoints.newest_sound()
        step = checkpoint.state["step"] if checkpoint else 0
        if step > run.total_steps:
            raise UserError(
                f"{folder.path} is at step {step}, past the {run.total_steps} asked for. Raise train.max_steps."
            )
        if checkpoint and facts["total_steps"] != run.total_steps and run.config.optimizer.schedule != "constant":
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

    def _train_to_the_end(self) -> None:
        run, saving, watch = self.run, self.run.config.checkpoint, CollapseWatch()
        while self.step < run.total_steps:
            self.step += 1
            last = self.step == run.total_steps
            for warning in watch.warnings(self._take_step()):
                logger.warning(warning)
            is_best = (last or self._is_due(run.config.eval.every)) and self._is_best(self._evaluate())
            signal = 0 if last else max(run.ranks.gather(self.stop.signal))
            if signal or is_best or self._is_due(saving.every) or (last and saving.at_end):
                self._save()
            if signal:
                run.ranks.on_main(lambda: self.folder.note(status="interrupted", ended=now()))
                raise Interrupted(signal)

    def _is_due(self, every: int | str | None) -> bool:
        steps = self.run.data.steps_per_epoch(self.run.config.train.batch_size) if isinstance(every, str) else every
        return steps is not None and self.step % steps == 0

    def _take_step(self) -> dict[str, float]:
        run, step, started = self.run, self.step, time.perf_counter()
        self._fresh_sheet("train")
        run.steps_done = step - 1
        batch = run.data.batch(step, run.config.train.batch_size)
        run.config.algorithm.step(run, batch)
        metrics = run.sheet.metrics()
        # A step that found nothing to learn from still has every common key.
        line = {
            "step": step,
            "loss": None,
            "grad_norm": None,
            "lr": run.learners["policy"].lr,
            "tokens": batch.token_count,
        }
        line |= {**metrics, "seconds": time.perf_counter() - started}
        if run.ranks.is_main:
            samples = run.sheet.samples[: run.config.log.samples]
            self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples))
            self.folder.append("metrics.jsonl", [line])
        self.terminal.step(line)
        if not run.data.held_out and (step - 1) % max(1, run.total_steps // SAMPLE_SHOWINGS) == 0:
            self.terminal.samples(run.sheet.samples)
        return metrics

    def _evaluate(self) -> dict[str, float]:
        run, step = self.run, self.step
        if not run.data.held_out:
            return {}
        self._fresh_sheet("eval")
        run.config.algorithm.evaluate(run, run.data.held_out_batch())
        metrics = {
            f"eval/{name}": value for name, value in (run.sheet.metrics() | scoring.measure(run, self._metrics)).items()
        }
        if step == 0:
            self._check_best_is_among(metrics)
        if run.ranks.is_main:
            self.folder.append("eval_samples.jsonl", ({"step": step, **sample} for sample in run.sheet.samples))
            self.folder.append("metrics.jsonl", [{"step": step, **metrics}])
        self.terminal.evaluation(step, metrics)
        self.terminal.samples(run.sheet.samples)
        return metrics

    def _fresh_sheet(self, purpose: str) -> None:
        """Also seeds the global generators, so that a user's reward which draws from them resumes exactly too."""
        self.run.sheet = Sheet()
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

    def _save(self) -> None:
        run, checkpoints = self.run, self.folder.checkpoints
        tensors = {name: learner.tensors() for name, learner in run.learners.items()}
        if run.ranks.is_main:
            self.folder.sync_lines()  # a checkpoint must never be ahead of the metrics
            checkpoints.write(self.step, {"step": self.step, "best": self.best, **state.capture(run)}, tensors)
            checkpoints.prune(run.config.checkpoint.keep, self.best["step"] if self.best else None)
            self.folder.note(best=self.best)
        else:
            for each in tensors.values():
                deque(each, maxlen=0)  # every rank joins each gather

    def _finish(self) -> None:
        run, folder, terminal = self.run, self.folder, self.terminal
        run.data.report_streams()
        export_run(run, folder)
        peaks = run.ranks.gather(round(peak_gb(run.ranks.device), 2))
        run.ranks.on_main(
            lambda: folder.note(status="finished", ended=now(), peak_memory_gb=peaks, warnings=terminal.warnings)
        )
        if not run.data.held_out:
            terminal.say(
                "\nNo rows were held out. To compare before and after, set data.eval_path or data.eval_fraction."
            )
        elif run.ranks.is_main and (evaluations := self._evaluations()):
            terminal.comparison(evaluations[0], evaluations[-1])
        if self.best:
            terminal.say(
                f"\nThe {self.best['metric']} was {self.best['value']:.3f}, in checkpoints/step-{self.best['step']}"
            )
        terminal.say(f"\nThe model is in {folder.path / 'model'}", style="bold")
