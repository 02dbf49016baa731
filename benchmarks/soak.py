"""Kills a run, a sweep, a file of stages and an export with SIGKILL, and checks that each ends as an unbroken one does.

After a kill the same command is given again. Work that comes to its end is compared, and then begun anew.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import alignlib.cli.main

KINDS = ("run", "sweep", "stages", "export")
# What is on the disk only while a checkpoint or a model is being written.
HALF_WRITTEN = [("save", "**/checkpoints/.step-*"), ("export", "**/.export"), ("export", ".*.alignlib-export/new")]
COMPARED = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl", "model.safetensors")
MOST_CHANGES = 12  # a kill that is not aimed comes after at most this many changes on the disk
STAGES = "stages:\n  sft: {algorithm: sft}\n  dpo: {algorithm: dpo, model: stage:sft}\n"


@dataclass
class Report:
    kills: int = 0
    cut_short: Counter[str] = field(default_factory=Counter)  # the kills that left something half written, by what
    compared: int = 0  # the times that work came to its end
    different: int = 0  # and was not as the unbroken work
    seconds: int = 0


class Command:
    """An `alignlib` command that is running."""

    def __init__(self, words: list[str], log: Path) -> None:
        with log.open("w") as file:
            self._process = subprocess.Popen([sys.executable, "-m", "alignlib", *words], stdout=file, stderr=file)
        self.pid = self._process.pid

    def status(self) -> int | None:
        return self._process.poll()


class ForkedCommand:
    """The same, forked from a process that has done the imports. They would be nearly all of an export's time."""

    def __init__(self, words: list[str], log: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["alignlib.training.export", "transformers.models.gpt2.modeling_gpt2"])
        self._process = context.Process(target=_run_here, args=(words, log))
        self._process.start()
        self.pid = self._process.pid

    def status(self) -> int | None:
        return self._process.exitcode


def _run_here(words: list[str], log: Path) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(alignlib.cli.main.main(words))


def save_inputs(work: Path) -> None:
    """A tiny random model, so that the time goes on starting, saving and resuming."""
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(["</s>", *string.printable])}, []))
    backend.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(work / "start")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=101, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(work / "start")
    (work / "reward.py").write_text(
        "def vowels(responses):\n    return [sum(map(r.count, 'aeiou')) for r in responses]\n"
    )
    (work / "stages.yaml").write_text(STAGES)


def training_words(kind: str, work: Path, kills: int) -> list[str]:
    """A training command with about enough steps to last for `kills` kills."""
    common = "train.batch_size=5 data.limit=20 optimizer.lr=1e-3 optimizer.schedule=cosine checkpoint.every=2"
    words = [*common.split(), "eval.every=5", f"model.path={work / 'start'}"]
    if kind == "run":
        ppo = "parallel=zero3 parallel.devices=2 buffer.epochs=2 algorithm.kl.controller=adaptive reward=function"
        places = [f"critic.path={work / 'start'}", f"reward.target={work / 'reward.py'}:vowels"]
        return [*words, *ppo.split(), *places, "sampling.max_new_tokens=8", f"train.max_steps={kills + 4}"]
    own = {
        "sweep": ["-m", "algorithm=dpo", "loss.beta=0.1,0.2", "sweep.jobs=2"],
        "stages": [str(work / "stages.yaml")],
        "export": ["algorithm=sft", "model.lora.rank=2"],
    }
    return [*own[kind], *words, f"train.max_steps={4 if kind == 'export' else kills // 2 + 4}"]


class Soak:
    """The kills of one kind of command, in a folder of their own."""

    def __init__(self, kind: str, work: Path, kills: int, seed: int) -> None:
        self.kind, self.kills, self.random, self.report = kind, kills, random.Random(f"{kind} {seed}"), Report()
        self.words, self.home = training_words(kind, work, kills), work / kind
        self.folder, self.log = self.home / "killed", self.home / "output.log"
        self._counted: set[tuple[str, Path, int]] = set()  # what one kill has left may still be there at the next

    def run(self) -> Report:
        started, report = time.monotonic(), self.report
        self.home.mkdir()
        if self.kind == "export":
            self._finish(Command([*self.words, f"output_dir={self.home / 'source'}"], self.log))
        self._finish(self._start(self.home / "unbroken"))
        while report.kills < self.kills:
            shutil.rmtree(self.folder, ignore_errors=True)
            while not self._attempt():
                pass
            report.compared += 1
            if results(self.folder) != results(self.home / "unbroken"):
                report.different += 1
                break  # so that the folder can be looked at
        report.seconds = round(time.monotonic() - started)
        return report

    def _start(self, folder: Path) -> Command | ForkedCommand:
        if self.kind == "export":
            return ForkedCommand(["export", str(self.home / "source"), str(folder / "model")], self.log)
        return Command([*self.words, f"output_dir={folder}"], self.log)

    def _finish(self, command: Command | ForkedCommand) -> None:
        wait(command, lambda: False)
        assert command.status() == 0, f"it failed by itself:\n{self.log.read_text()}"

    def _attempt(self) -> bool:
        """Gives the command once, and kills what it starts while kills are left. Returns whether the work is done."""
        command, before = self._start(self.folder), self.report.kills
        # A sweep outlives a job that is killed, so one command may take several kills.
        while self.report.kills < self.kills and self._wait_for_moment(command):
            self._kill(command)
        if self.report.kills == before:
            self._finish(command)
        wait(command, lambda: False)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
        return command.status() == 0 or (self.kind == "export" and (self.folder / "model").exists())

    def _wait_for_moment(self, command: Command | ForkedCommand) -> bool:
        """Returns false if the command ends first. Moments are tied to writes: a kill in the imports tests nothing."""
        aim = self.random.choice(["save", "save", "export", None, None, None])
        changes = self.random.randint(1, MOST_CHANGES) if aim is None else 3 * MOST_CHANGES
        if self.kind == "export":  # it makes only a few changes
            aim, changes = None, self.random.randint(1, 6)
        earlier, files = self._half_written(), listing(self.folder)

        def has_come() -> bool:
            nonlocal changes, files
            if files != (files := listing(self.folder)):
                changes -= 1
            return changes <= 0 or any(what == aim for what, *_ in self._half_written() - earlier)

        wait(command, has_come)
        time.sleep(self.random.uniform(0, 0.003 if aim else 0.02))  # a tiny save takes a few milliseconds
        return command.status() is None

    def _kill(self, command: Command | ForkedCommand) -> None:
        """Kills the command's own process or any beneath it, and waits until all beneath that one have gone too."""
        with suppress(psutil.NoSuchProcess):
            family = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
            victim = self.random.choice(family)
            doomed = [victim, *victim.children(recursive=True)]
            if not is_alive(victim):
                return
            victim.kill()
            while any(map(is_alive, doomed)):
                time.sleep(0.01)
            self.report.kills += 1
            left = self._half_written()
            self.report.cut_short.update({what for what, *_ in left - self._counted})
            self._counted |= left
            if self.kind != "sweep":
                wait(command, lambda: False)
            wait(command, lambda: is_alive(family[0]))

    def _half_written(self) -> set[tuple[str, Path, int]]:
        found = set()
        for what, pattern in HALF_WRITTEN:
            with suppress(FileNotFoundError):
                found |= {(what, path, path.stat().st_mtime_ns) for path in self.folder.glob(pattern)}
        return found


def wait(command: Command | ForkedCommand, condition: Callable[[], bool]) -> None:
    while command.status() is None and not condition():
        time.sleep(0.002)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def listing(folder: Path) -> set[tuple[str, int]]:
    """Each file and its size, apart from those that were set aside."""
    found = set()
    for inner, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "earlier"]
        with suppress(FileNotFoundError):
            found |= {(f"{inner}/{name}", os.path.getsize(f"{inner}/{name}")) for name in files}
    return found


def results(folder: Path) -> dict[Path, object]:
    """The metrics, samples and weights in a folder, and whatever is half written there."""
    found: dict[Path, object] = {}
    for file in folder.rglob("*"):
        name = file.relative_to(folder)
        if file.name in COMPARED and "earlier" not in name.parts:
            found[name] = _without_costs(file) if file.name == "metrics.jsonl" else file.read_bytes()
    assert any(name.suffix == ".safetensors" for name in found), f"{folder} has no model"
    return found | {path: what for what, pattern in HALF_WRITTEN for path in folder.glob(pattern)}


def _without_costs(metrics: Path) -> list[dict[str, object]]:
    lines = map(json.loads, metrics.read_text().splitlines())
    return [{key: line[key] for key in line if "second" not in key and "memory" not in key} for line in lines]


def soak(work: Path, kills: dict[str, int], seed: int) -> dict[str, Report]:
    """`kills` gives the number for each kind of command."""
    save_inputs(work)
    reports = {}
    for kind, count in kills.items():
        reports[kind] = Soak(kind, work, count, seed).run()
        print(f"{kind}, seed {seed}: {reports[kind]}", flush=True)
    return reports


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"any of {', '.join(KINDS)}; by default all")
    parser.add_argument("--kills", type=int, default=10, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"{min(unknown)} is not a kind")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # a sweep would give its jobs a number that depends on the others
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # a killed export cannot free its semaphores
    scratch = Path(tempfile.mkdtemp(prefix="alignlib-soak-"))
    outcome = soak(scratch, dict.fromkeys(options.kinds or KINDS, options.kills), options.seed)
    if any(report.different for report in outcome.values()):
        sys.exit(f"The results differ. They are in {scratch}")
    shutil.rmtree(scratch)
