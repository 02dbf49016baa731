"""Recording a run as it trains: to its folder, to the terminal and to the trackers."""

import logging
import shlex
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from alignlib.core.secrets import redacted
from alignlib.evaluation.rollouts import PATIENCE, CollapseWatch
from alignlib.reporting.terminal import Terminal
from alignlib.reporting.trackers import Trackers
from alignlib.store.folder import RunFolder
from alignlib.training.plan import RunPlan

logger = logging.getLogger(__name__)

SAMPLE_SHOWINGS = 4  # in a run with no held-out rows to show
SMOOTHING = 0.9  # of `reward_smoothed`

Samples = list[dict[str, Any]]


class RunLog:
    """Takes the loop's results on every rank, and writes them on the main one."""

    def __init__(self, plan: RunPlan, folder: RunFolder, terminal: Terminal) -> None:
        self.plan, self.folder, self.terminal = plan, folder, terminal
        self._trackers, self._watch = Trackers(), CollapseWatch()
        self._smoothed_reward: float | None = None

    @contextmanager
    def opened(self, step: int) -> Iterator[None]:
        """Opens the trackers, and takes up the running figures of the lines that the folder has up to `step`."""
        recent: deque[dict[str, Any]] = deque(maxlen=PATIENCE - 1)
        for line in self.folder.lines("metrics.jsonl"):
            self._smoothed_reward = line.get("reward_smoothed", self._smoothed_reward)
            if "loss" in line:
                recent.append(line)
        for line in recent:
            list(self._watch.warnings(line))  # a streak of bad signs outlasts a job
        with self._trackers.opened(self.plan.config, self.folder, step) if self.plan.ranks.is_main else nullcontext():
            yield

    def smoothed(self, reward: float) -> float:
        """The moving average of the reward, after one more step."""
        earlier = reward if self._smoothed_reward is None else self._smoothed_reward
        self._smoothed_reward = SMOOTHING * earlier + (1 - SMOOTHING) * reward
        return self._smoothed_reward

    def step(self, line: dict[str, Any], samples: Samples, is_last: bool) -> None:
        """Records a step's line of metrics and its samples, and warns of any signs of collapse."""
        plan, settings, step = self.plan, self.plan.config.log, line["step"]
        if plan.ranks.is_main:
            self.folder.append("samples.jsonl", ({"step": step, **sample} for sample in samples[: settings.samples]))
            self.folder.append("metrics.jsonl", [line])
        if is_last or plan.is_due(settings.every, step):
            self.terminal.step(line)
            self._trackers.log(line)
        if samples and (step - 1) % max(1, plan.total_steps // SAMPLE_SHOWINGS) == 0:
            self._trackers.log({"step": step}, samples[: settings.samples])
            if not plan.data.held_out:
                self.terminal.samples(samples)
        for warning in self._watch.warnings(line):
            logger.warning(warning)

    def evaluation(self, step: int, metrics: dict[str, Any], samples: Samples) -> None:
        """Records the evaluation of the weights after a step."""
        if self.plan.ranks.is_main:
            self.folder.append("eval_samples.jsonl", ({"step": step, **sample} for sample in samples))
            self.folder.append("metrics.jsonl", [{"step": step, **metrics}])
        self._trackers.log({"step": step, **metrics})
        self.terminal.evaluation(step, metrics)
        self.terminal.samples(samples)

    def has_evaluation(self, step: int) -> bool:
        return any(line["step"] == step for line in self.folder.evaluations())

    @property
    def warnings(self) -> list[str]:
        """The run's warnings so far, those of earlier attempts included."""
        return list(dict.fromkeys([*self.folder.facts().get("warnings", ()), *map(redacted, self.terminal.warnings)]))

    def summary(self, best: dict[str, Any] | None, evaluated: bool) -> None:
        """Tells the user what came of the run. `evaluated` is false if this job could not evaluate its last step."""
        folder, terminal = self.folder, self.terminal
        if not self.plan.data.held_out:
            terminal.say(
                "\nNo rows were held out. To compare before and after, set data.eval_path or data.eval_fraction."
            )
        elif not evaluated:
            terminal.say(f"\nTo score the result on the held-out rows: alignlib eval {shlex.quote(str(folder.path))}")
        elif self.plan.ranks.is_main and (evaluations := folder.evaluations()) and not evaluations[0]["step"]:
            terminal.comparison(evaluations[0], evaluations[-1])
        if best:
            terminal.say(f"\nThe {best['metric']} was {best['value']:.3f}, in checkpoints/step-{best['step']}")
        terminal.say(f"\nThe model is in {folder.path / 'model'}", style="bold")
