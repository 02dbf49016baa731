"""Where a job starts: from nothing, from a checkpoint, or not at all because the run has finished."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from alignlib.config import changes
from alignlib.core.errors import UserError
from alignlib.data.cache import BUILDER_VERSION
from alignlib.store.checkpoint import Checkpoint
from alignlib.store.folder import RunFolder
from alignlib.training.best import check_is_measured
from alignlib.training.experience_store import ExperienceFolder
from alignlib.training.fingerprints import TOKENISED, Fingerprints, fingerprints_of, is_for_rollouts
from alignlib.training.plan import RunPlan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """What a run folder holds for a job to go on from."""

    fingerprints: Fingerprints
    checkpoint: Checkpoint | None = None
    is_finished: bool = False


def find_start(plan: RunPlan, folder: RunFolder) -> Start:
    """Reads the folder on the main rank, and refuses to continue another experiment. It changes nothing there."""
    return plan.ranks.on_main(lambda: _find_start(plan, folder))


def _find_start(plan: RunPlan, folder: RunFolder) -> Start:
    config, fingerprints = plan.config, fingerprints_of(plan)
    if plan.job.from_stored_rollouts:
        fingerprints |= _rollout_fingerprints(plan, folder)
    if not folder.has_trained():
        return Start(fingerprints)
    facts = folder.facts()
    found = changes.changed_settings(folder.tree(), config)
    found += changes.changed_content(facts.get("fingerprints", {}), fingerprints)
    is_corrected = False
    if facts.get("builder_version") != BUILDER_VERSION:
        found, is_corrected = _with_corrections_explained(found, plan, facts)
    changes.refuse_unless_allowed(found, config)
    earlier, train = folder.tree()["train"], config.train
    is_as_long = facts.get("total_steps") == plan.total_steps
    if is_corrected:  # an epoch may now have other steps
        is_as_long = is_as_long or (earlier.get("epochs"), earlier.get("max_steps")) == (train.epochs, train.max_steps)
    if facts["status"] == "finished" and is_as_long and earlier.get("max_updates") == train.max_updates:
        return Start(fingerprints, is_finished=True)
    if evaluations := folder.evaluations():
        check_is_measured(config.checkpoint, evaluations[0])
    checkpoint = folder.checkpoints.newest_sound()
    if not checkpoint:
        logger.info("There is no checkpoint, so the run starts again")
        return Start(fingerprints)
    if (step := checkpoint.state["step"]) > plan.total_steps:
        raise UserError(
            f"{folder.path} is at step {step}, past the {plan.total_steps} asked for. Raise train.max_steps."
        )
    if facts["total_steps"] != plan.total_steps and plan.components.optimizer.follows_run_length:
        logger.warning(
            f"The learning rate now follows a schedule of {plan.total_steps} steps, not {facts['total_steps']}."
        )
    logger.info(f"Resuming from {checkpoint.path}")
    return Start(fingerprints, checkpoint)


def _with_corrections_explained(
    found: list[changes.Change], plan: RunPlan, facts: dict[str, Any]
) -> tuple[list[changes.Change], bool]:
    """The changes since a run of an earlier version, and whether this version corrects the tokens of its data.

    The run's own token cache, if it is still there, proves that its files are the same. The run may then go on.
    """
    is_corrected = False
    if any(change.key == "data" for change in found) and (released := plan.released_split):
        is_corrected = released.train.fingerprint == facts["fingerprints"]["data"]
    if is_corrected:
        logger.warning(
            "This version corrects how the run's data becomes tokens. The steps so far trained on the old ones, and "
            "any further steps use the new ones. To train on those alone, choose a new output_dir."
        )
        found = [change for change in found if change.key != "data"]
    cause = ". If the files are as they were, the cause is that this version corrects how they become tokens"
    explained = [
        replace(each, description=each.description + cause) if each.key in TOKENISED else each for each in found
    ]
    return explained, is_corrected


def _rollout_fingerprints(plan: RunPlan, folder: RunFolder) -> Fingerprints:
    """Those of the reward and the reference. A job that trains on stored rollouts knows them only from those."""
    step = next(iter(folder.checkpoints.by_step()), 0)
    facts = ExperienceFolder(plan, folder.path).read(step + 1)[1] if step < plan.total_steps else folder.facts()
    return {key: value for key, value in facts["fingerprints"].items() if is_for_rollouts(key)}
