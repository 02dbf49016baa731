"""What a job takes from the hub. The main rank pins each name to a commit, and one rank of each node downloads."""

import os
from collections.abc import Iterator

from alignlib.config.config import Config
from alignlib.config.revisions import HubName, Pins, hub_names, pinned_config
from alignlib.config.sections import ROLES
from alignlib.data.settings import Source
from alignlib.data.sources import Reader
from alignlib.distributed.ranks import Ranks
from alignlib.models.settings import FrozenModelSettings
from alignlib.models.source import ModelSource
from alignlib.store.folder import RunFolder
from alignlib.store.pins import pins_of
from alignlib.training.job import Job


def pin_and_download(config: Config, job: Job, run: RunFolder, ranks: Ranks) -> tuple[Config, Pins]:
    """The config with a commit for each hub name, and those commits. Every rank must call this.

    Afterwards every node has the configs, the tokenizers and the data. Weights wait until their role is loaded.
    """
    if not (names := list(_used_by(job, config))):
        return config, {}
    pins = ranks.on_main(lambda: _pin(names, _earlier_pins(config, job, run)))
    is_first_on_node = os.environ.get("LOCAL_RANK", "0") == "0"
    ranks.on_each(lambda: _download(names, pins, config) if is_first_on_node else None)
    return pinned_config(config, pins), pins


def _used_by(job: Job, config: Config) -> Iterator[HubName]:
    """The hub names that this job reads. It must not fail for lack of the others."""
    unused = set()
    if job.is_inference:
        unused.add("pretrain")
    if job.weights and not (config.reference and not config.reference.path):
        unused.add("model")
    if job.from_stored_rollouts:
        unused.add("reward")
        if not (config.critic and not config.critic.path):  # which starts as a copy of the reward model
            unused.add("reward_model")
    unused.update(role for role in ROLES if not getattr(config, role))
    return (each for each in hub_names(config.tree) if each.section.partition(".")[0] not in unused)


def _earlier_pins(config: Config, job: Job, run: RunFolder) -> Pins:
    """A folder in which nothing was trained or sampled starts afresh, since its model or data may have been fixed."""
    if job.name in ("train", "rollout") and (run.has_trained() or config.buffer_job != "both"):
        return pins_of(run.path)
    return job.revisions


def _pin(names: list[HubName], earlier: Pins) -> Pins:
    pins = dict(earlier)
    for each in names:
        if each.label not in pins and (commit := _open(each, each.revision).commit):
            pins[each.label] = commit
    return pins


def _download(names: list[HubName], pins: Pins, config: Config) -> None:
    data = config.data
    only_streams = data.streaming and (data.eval_path or not data.eval_split)  # held-out rows are never streamed
    for each in names:
        if each.section == "pretrain" and config.pretrain:
            subset = config.pretrain.subset
        elif each.section.startswith("data.sources."):
            subset = data.sources[int(each.section.rpartition(".")[2])].subset
        else:
            subset = data.subset
        opened = _open(each, pins.get(each.label, each.revision), subset)
        if isinstance(opened, ModelSource):
            _ = opened.folder
        elif not only_streams or each.section == "pretrain" or each.prefix:
            _ = opened.hub_splits


def _open(each: HubName, revision: str | None, subset: str | None = None) -> ModelSource | Reader:
    if each.repo_type == "model":
        return ModelSource(each.section, FrozenModelSettings(each.name, revision))
    return Reader(Source(each.name, subset, revision=revision), f"{each.section}.{each.prefix}path")
