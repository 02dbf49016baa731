"""The public face of a run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from alignlib.core.errors import UserError
from alignlib.core.ranks import Ranks
from alignlib.runs.config import build_config
from alignlib.runs.folder import RunFolder, default_path
from alignlib.runs.launch import count_devices, launch


class Run:
    """One experiment. Making it checks the config, and `train` does the work."""

    def __init__(self, config: Mapping[Any, Any]) -> None:
        tree: Any = OmegaConf.to_container(config) if isinstance(config, DictConfig) else config
        self._config = build_config(tree)

    def train(self, *, isolated: bool = False) -> Path:
        """Trains, and returns the run folder.

        On one device this happens in the calling process, unless `isolated` asks for a worker. On several, it starts
        a worker for each. Under a launcher such as torchrun, every rank calls it and no worker is started.
        """
        from alignlib.runs.worker import work

        if "RANK" in os.environ:
            ranks = Ranks.join()
            self._check_launched(ranks)
            folder = self._shared_folder(ranks)
            work(self._config, folder, ranks, own_process=isolated)
            return folder.path
        devices = count_devices(self._config.parallel)
        folder = self._new_folder()
        if isolated or devices > 1:
            launch(folder, devices)
        else:
            work(self._config, folder, Ranks.join(), own_process=False)
        return folder.path

    def _new_folder(self) -> RunFolder:
        named = self._config.output_dir
        folder = RunFolder(Path(named).expanduser() if named else default_path(self._config.tree))
        folder.create(self._config.tree)
        return folder

    def _shared_folder(self, ranks: Ranks) -> RunFolder:
        """The main rank chooses, since ranks that start seconds apart would each name a folder of their own."""
        outcome: RunFolder | UserError | None = None
        if ranks.is_main:
            try:
                outcome = self._new_folder()
            except UserError as error:
                outcome = error
        outcome = ranks.from_main(outcome)
        if isinstance(outcome, UserError):
            raise outcome
        assert outcome
        return outcome

    def _check_launched(self, ranks: Ranks) -> None:
        here = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or ranks.size)
        if self._config.parallel.devices not in (None, here):
            raise UserError(
                f"parallel.devices={self._config.parallel.devices}, but the launcher started {here} processes on "
                "this node. Make them agree, or set parallel.devices=null."
            )
