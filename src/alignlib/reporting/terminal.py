"""What a run shows while it trains: a progress bar on a terminal, plain lines in a pipe."""

import logging
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from alignlib.data.messages import shown_turns
from alignlib.evaluation.samples import turns_in
from alignlib.reporting.pipes import LastingConsole

# The metrics in the line of a step or an evaluation, in this order.
SHOWN_IN_PROGRESS = (
    "reward",
    "turns",
    "kl",
    "loss",
    "accuracy",
    "margin",
    "perplexity",
    "forward_kl",
    "reverse_kl",
    "teacher_kl",
    "rouge_l",
)
# The held-out metrics in the table at the end of a run.
SHOWN_IN_SUMMARY = (
    *SHOWN_IN_PROGRESS,
    "chosen_nll",
    "exact_match",
    "preference_accuracy",
    "mean_reward",
    "reference_kl",
    "reverse_kl_per_byte",
    "exposure_bias",
    "distinct_4",
    "response_length",
    "good_reward",
    "bad_reward",
    "length",
    "tool_calls",
    "tool_errors",
    "entropy",
    "stop_rate",
    "repeat_rate",
)
SAMPLES_SHOWN = 3
TURNS_SHOWN = 6  # of an episode


def printable(text: str) -> str:
    """Escapes control characters other than line feeds, so that data or a response cannot command the terminal."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], text)


class Terminal(logging.Handler):
    """Prints a run's progress, samples and messages. Each rank makes one, and all but the main rank's are `silent`.

    It is also the logging handler of alignlib's loggers. It shows each warning once, and keeps them in `warnings`.
    """

    def __init__(self, stream: TextIO | None, silent: bool) -> None:
        super().__init__(logging.INFO)
        self.console = LastingConsole(
            file=stream, quiet=silent, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.warnings: list[str] = []
        self._bar: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            self.say(message)
        elif message not in self.warnings:
            self.warnings.append(message)
            self.say(f"Warning: {message}", style="yellow")

    def say(self, text: str = "", style: str | None = None) -> None:
        """Prints a text with its control characters escaped. `style` is a style of `rich`."""
        self.console.print(printable(text), style=style)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Shows the records of alignlib's loggers during the block."""
        logger = logging.getLogger("alignlib")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    @contextmanager
    def progress(self, done: int, total: int) -> Iterator[None]:
        """The block in which `step` is called. `done` is the number of steps that were taken before a resume."""
        self._first, self._total, self._started = done, total, time.monotonic()
        if not self.console.is_interactive:
            yield
            return
        columns = (BarColumn(bar_width=16), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=self.console, redirect_stdout=False, redirect_stderr=False) as self._bar:
            self._task = self._bar.add_task("", total=total, completed=done)
            yield

    def step(self, line: Mapping[str, Any]) -> None:
        """Shows a step's line of `metrics.jsonl`, with an estimate of the time that is left."""
        step = line["step"]
        seconds_per_step = (time.monotonic() - self._started) / (step - self._first)
        left = seconds_per_step * (self._total - step)
        figures = [f"{name} {_figure(line[name])}" for name in SHOWN_IN_PROGRESS if line.get(name) is not None]
        figures += [f"{line['tokens_per_second']:,.0f} tok/s", f"{timedelta(seconds=round(left))} left"]
        if self._bar:
            self._bar.update(self._task, completed=step, description="  ".join(figures))
        else:
            self.say("  ".join([f"step {step}/{self._total}", *figures]))

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Prints the main metrics of an evaluation, whose names start with `eval/`."""
        figures = [
            f"{name} {_figure(metrics[f'eval/{name}'])}" for name in SHOWN_IN_PROGRESS if f"eval/{name}" in metrics
        ]
        self.say(f"Held-out at step {step}: {'  '.join(figures)}", style="bold")

    def samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        """Prints the first few samples, with the reward, the prompt's end, and the start of each turn after it."""
        for sample in samples[:SAMPLES_SHOWN]:
            reward = "-" if sample["reward"] is None else f"{sample['reward']:.2f}"
            prompt = sample["prompt"] if len(sample["prompt"]) <= 80 else f"...{sample['prompt'][-77:]}"
            if turns := turns_in(sample):
                self.say(f"  {reward:>5}  {prompt}".replace("\n", "\\n"))
                for turn in turns[:TURNS_SHOWN]:
                    self.say(" " * 9 + _start_of(shown_turns([turn]).replace("\n  ", "\\n")))
                if len(turns) > TURNS_SHOWN:
                    self.say(" " * 9 + f"... and {len(turns) - TURNS_SHOWN} more")
                continue
            response = _start_of(sample["response"])
            self.say(f"  {reward:>5}  {prompt} |{response}".replace("\n", "\\n"))

    def comparison(self, before: Mapping[str, float], after: Mapping[str, float]) -> None:
        """Prints a table of the held-out metrics before and after training."""
        measured = [key.removeprefix("eval/") for key in after if key in before]
        names = [name for name in SHOWN_IN_SUMMARY if name in measured]
        names += [name for name in measured if f"{name}_sem" in measured and name not in names]  # as pass@k and tasks
        width = max([20, *map(len, names)])
        self.say(f"\n{'Held-out':<{width}}{'before':>9}{'after':>9}", style="bold")
        for name in names:
            self.say(f"{name:<{width}}{_figure(before[f'eval/{name}']):>9}{_figure(after[f'eval/{name}']):>9}")


@contextmanager
def warnings_on_stderr() -> Iterator[None]:
    """Shows alignlib's warnings during the block, each once, where no run's terminal is there to do it."""
    terminal = Terminal(sys.stderr, silent=False)
    terminal.setLevel(logging.WARNING)
    with terminal.listening():
        yield


def _start_of(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:197]}..."


def _figure(value: float | None) -> str:
    """Formats a metric. One that was not finite is None when it has been read back from metrics.jsonl."""
    return "-" if value is None else f"{value:z.3f}"
