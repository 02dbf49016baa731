"""Every check that a run makes before it loads weights, on a machine that may be imagined."""

import itertools
from dataclasses import replace
from pathlib import Path

from alignlib.config.config import ROLES, Config
from alignlib.core.errors import Problems, UserError
from alignlib.core.signals import StopRequest
from alignlib.data.files import Malformed
from alignlib.data.loading import train_readers
from alignlib.data.schemas import Item
from alignlib.data.settings import DEMO, Columns
from alignlib.distributed.ranks import Ranks
from alignlib.engines.layout import Layout
from alignlib.models.source import ModelSource
from alignlib.reporting.terminal import Terminal
from alignlib.store.folder import RunFolder
from alignlib.training.context import Session
from alignlib.training.job import Job
from alignlib.training.loop import Loop
from alignlib.training.plan import settle_terms
from alignlib.training.roles import RolePlan


def preflight(config: Config, ranks: Ranks, problems: Problems) -> RolePlan | None:
    """Adds what it finds to `problems`, and leaves out only the checks that need something broken."""
    _open_models(config, problems)
    config = _without_broken(config, problems.broken)
    if config.reward:
        with problems.noted():
            config.reward.fingerprint()  # which finds a function in its file
    cast = None
    if "model" not in problems.broken:
        with problems.noted():
            cast = settle_terms(config, Job(), problems.noted)[0]
            with problems.noted():
                Layout(config.parallel, cast.specs, ranks, config.optimizer.clip_norm)
    if "data" in problems.broken:
        return cast
    with problems.noted():
        if cast:
            session = Session(config, ranks, Job(), problems.noted)
            Loop(session, RunFolder(Path()), Terminal(None, silent=True), StopRequest())
        else:
            _recognise_rows(config)
    return cast


def _open_models(config: Config, problems: Problems) -> None:
    for role in ROLES:
        if (settings := getattr(config, role)) and settings.path and role not in problems.broken:
            with problems.noted(role):
                source = ModelSource(role, settings)
                _ = source.config, source.tokenizer


def _without_broken(config: Config, broken: set[str]) -> Config:
    gone: dict = dict.fromkeys(broken & {"reference", "critic", "reward_model", "teacher", "reward", "pretrain"})
    if "reward_model" in gone:
        gone["reward"] = None
    data, parallel = config.data, config.parallel
    if "data" in broken:
        data = replace(data, path=DEMO, subset=None, split="train", sources=[], columns=Columns())
    if "data.eval_path" in broken:
        data = replace(data, eval_path=None, eval_split=None, eval_fraction=0.0 if data.streaming else 0.01)
    if "data.template" in broken:
        data = replace(data, template="auto")
    if "parallel.deepspeed" in broken:
        parallel = replace(parallel, deepspeed=None)
    return replace(config, data=data, parallel=parallel, **gone)


def _recognise_rows(config: Config) -> None:
    """All that can be said of the data with no tokenizer."""
    for reader in train_readers(config.data, config.algorithm.takes):
        for origin, row in itertools.islice(reader.rows(), 0 if config.data.skip_malformed else 1000):
            try:
                _ = Item(origin, row, reader.columns, config.data.reads_as_written).record
            except Malformed as error:
                raise UserError(f"{origin}: {error}") from error
