"""The one loop that serves every trainer: it feeds steps, logs, evaluates and exports."""

import logging
import time
from collections import deque
from dataclasses import dataclass

import torch

from alignlib.evaluation.rollouts import CollapseWatch
from alignlib.models.export import export
from alignlib.runs.folder import RunFolder, now
from alignlib.runs.session import Session, Sheet
from alignlib.runs.terminal import Terminal

logger = logging.getLogger(__name__)

SAMPLE_SHOWINGS = 4  # in a run with no held-out rows to show


@dataclass
class Loop:
    run: Session
    folder: RunFolder
    terminal: Terminal

    def train(self) -> None:
        run, every = self.run, self.run.config.eval.every
        torch.manual_seed(run.config.seed)
        run.load()
        if run.ranks.is_main:
            models = {role: source.fingerprint() for role, source in run.cast.sources.items()}
            self.folder.note(ranks=run.ranks.size, fingerprints={"data": run.data.fingerprint(), **models})
        before = after = self._evaluate(0)
        watch = CollapseWatch()
        with self.terminal.progress(0, run.total_steps):
            for step in range(1, run.total_steps + 1):
                for warning in watch.warnings(self._step(step)):
                    logger.warning(warning)
                if step == run.total_steps or (every and step % every == 0):
                    after = self._evaluate(step)
        self._export()
        if run.ranks.is_main:
            self.folder.note(status="finished", ended=now(), warnings=self.terminal.warnings)
        if before:
            self.terminal.comparison(before, after)
        else:
            self.terminal.say(
                "\nNo rows were held out. To compare before and after, set data.eval_path or data.eval_fraction."
            )
        self.terminal.say(f"\nThe model is in {self.folder.path / 'model'}", style="bold")

    def _step(self, step: int) -> dict[str, float]:
        run, started = self.run, time.perf_counter()
        run.sheet = Sheet()
        run.config.algorithm.step(run, run.data.batch(step, run.config.train.batch_size))
        metrics = run.sheet.metrics()
        # A step that found nothing to learn from still has every common key.
        line = {"step": step, "loss": None, "grad_norm": None, "lr": run.learners["policy"].current_lr, "tokens": 0}
        line |= {**metrics, "seconds": time.perf_counter() - started}
        if run.ranks.is_main:
            samples = run.sheet.samples[: run.config.log.samples]
            self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples))
            self.folder.append("metrics.jsonl", [line])
        self.terminal.step(line)
        if not run.data.held_out and (step - 1) % max(1, run.total_steps // SAMPLE_SHOWINGS) == 0:
            self.terminal.samples(run.sheet.samples)
        return metrics

    def _evaluate(self, step: int) -> dict[str, float]:
        run = self.run
        if not run.data.held_out:
            return {}
        run.sheet = Sheet()
        run.config.algorithm.evaluate(run, run.data.held_out_batch())
        metrics = run.sheet.metrics()
        if run.ranks.is_main:
            self.folder.append("eval_samples.jsonl", ({"step": step, **sample} for sample in run.sheet.samples))
            self.folder.append("metrics.jsonl", [{"step": step} | {f"eval/{name}": metrics[name] for name in metrics}])
        self.terminal.evaluation(step, metrics)
        self.terminal.samples(run.sheet.samples)
        return metrics

    def _export(self) -> None:
        for name, learner in self.run.learners.items():
            weights = learner.role.engine.trained_weights()
            if self.run.ranks.is_main:
                folder = self.folder.path / ("model" if name == "policy" else name)
                export(learner.role.blueprint, weights, folder, self.folder.path / "critic")
            else:
                deque(weights, maxlen=0)  # every rank joins each gather
        self.run.ranks.gather(None)
