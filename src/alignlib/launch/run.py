"""The public face of a run."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from alignlib.config import changes
from alignlib.config.build import build_config
from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.secrets import redact_file
from alignlib.core.trees import escaped
from alignlib.distributed.ranks import Ranks, is_launched
from alignlib.launch.workers import count_devices, launch
from alignlib.reporting.report import write_report
from alignlib.reporting.terminal import printable, warnings_on_stderr
from alignlib.store.folder import ROLLOUT_JOB, RunFolder, default_path
from alignlib.store.lock import locked
from alignlib.store.ownership import check_may_write
from alignlib.trainers.base import OfflineTrainer
from alignlib.trainers.nothing import NoTraining
from alignlib.training.job import Job


class Run:
    """One experiment. Making it checks the config, and `train` does the work.

    `config` is what `compose` returns, or a dictionary of the keys that differ from their defaults.
    """

    def __init__(self, config: Mapping[Any, Any]) -> None:
        tree: Any = OmegaConf.to_container(config) if isinstance(config, DictConfig) else config
        self._config = build_config(tree)
        self.late_signal = 0  # a stop signal that came too late for this run, and so stops the next stage or job

    def train(self, *, isolated: bool = False) -> Path:
        """Trains, or goes on with the run in `output_dir`, and returns the run folder.

        On one device this happens in the calling process, unless `isolated` asks for a worker. On several, it starts
        a worker for each. Under a launcher such as torchrun, every rank calls it and no worker is started.
        """
        if issubclass(self._config.trainer_type, NoTraining):
            raise UserError("algorithm=none trains nothing. It is for `alignlib eval` and `alignlib generate`.")
        job = Job.for_training(self._config)
        folder = self.do(job, isolated)
        return folder.parent if job.name == "rollout" else folder

    def precompute(self, *, isolated: bool = False) -> None:
        """Stores the reference's log-probabilities for DPO or KTO, and trains nothing. `output_dir` is not touched."""
        tree = self._config.given_tree
        if not (issubclass(self._config.trainer_type, OfflineTrainer) and self._config.reference):
            raise UserError(
                "There is nothing to precompute. Use algorithm=dpo or kto, with a loss that has a reference."
            )
        Run(escaped(tree | {"algorithm": tree["algorithm"] | {"precompute": True}, "output_dir": None})).do(
            Job("precompute"), isolated
        )

    def do(self, job: Job, isolated: bool) -> Path:
        """Does a job in this process or in workers, and returns the job's folder."""
        from alignlib.launch.worker import work

        config, launched = self._config, is_launched()
        devices = 1 if launched else count_devices(config.parallel, config.generator if job.uses_vllm(config) else None)
        ranks = Ranks.join() if launched or not (isolated or devices > 1) else None
        if ranks and launched:
            self._check_launched()
        with ExitStack() as held:
            # The main rank chooses, since ranks that start seconds apart would each name a folder of their own.
            folder, lock = ranks.on_main(lambda: self._claim(held, job)) if ranks else self._claim(held, job)
            if ranks:
                _check_shared(folder, ranks)
            try:
                if ranks:
                    work(config, folder, ranks, own_process=isolated, job=job)
                else:
                    self.late_signal = launch(config.given_tree, folder, devices, lock, job)
            except KeyboardInterrupt:
                if not ranks or ranks.is_main:
                    folder.end("interrupted")
                    print(printable(f"Interrupted.{folder.way_back()}"), file=sys.stderr, flush=True)
                if ranks and ranks.size > 1 and not ranks.is_main:
                    time.sleep(1)  # a launcher kills the main rank as soon as another has left
                raise
            finally:
                if not ranks or ranks.is_main:
                    _leave_in_order(folder, job)
        return folder.path

    def _claim(self, held: ExitStack, job: Job) -> tuple[RunFolder, int]:
        """Locks the job's folder for as long as `held` is open. Returns it with the lock's descriptor."""
        config = self._config
        name = config.tree["algorithm"]["name"] if job.name == "train" else job.name
        path = Path(config.output_dir).expanduser() if config.output_dir else default_path(name, config.tree)
        folder = RunFolder(path / ROLLOUT_JOB if job.name == "rollout" else path)  # for its logs and its lock
        for each in {path, folder.path}:
            check_may_write(each, scores=job.name == "eval")
        lock = held.enter_context(locked(folder.path))
        with warnings_on_stderr():
            if job.name == "train" or not folder.has_trained():
                folder.repair()
            if not folder.has_trained():
                folder.begin(config.given_tree, step=0)
            elif job.name != "train":
                raise UserError(f"output_dir: {folder.path} holds a run. Choose another folder for the results.")
            elif not config.checkpoint.allow_changes:  # the worker checks too, but this answers at once
                changes.refuse_unless_allowed(changes.changed_settings(folder.tree(), config), config)
        folder.failure_file.unlink(missing_ok=True)
        return folder, lock

    def _check_launched(self) -> None:
        asked, here = self._config.parallel.devices, os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
        if asked and here and asked != int(here):
            raise UserError(
                f"parallel.devices={asked}, but the launcher started {here} processes on this node. "
                "Make them agree, or set parallel.devices=null."
            )


def _check_shared(folder: RunFolder, ranks: Ranks) -> None:
    """Refuses a folder that a node lacks, or has its own copy of. Every rank writes a part of each checkpoint."""
    mark = ranks.on_main(folder.lock_mark)
    if ranks.any(not storage.soon(lambda: folder.lock_mark() == mark)):
        raise UserError(f"Not every node can see {folder.path}. Put output_dir on a shared file system.")


def _leave_in_order(folder: RunFolder, job: Job) -> None:
    """Removes secrets from the logs and writes the report, however the job ended."""
    for log in folder.log_files():
        with suppress(OSError):
            redact_file(log)
    if job.name == "train" and ((folder.path / "metrics.jsonl").exists() or folder.has_trained()):
        with warnings_on_stderr():
            write_report(folder)
