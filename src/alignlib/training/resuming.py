"""Where a job starts: from nothing, from a checkpoint, or not at all because the run has finished."""

import logging
from dataclasses import dataclass, replace

from alignlib.config import changes
from alignlib.core.errors import UserError
from alignlib.data.cache import BUILDER_VERSION
from alignlib.store.checkpoint import Checkpoint
from alignlib.store.facts import UNKNOWN, Facts
from alignlib.store.folder import RunFolder
from alignlib.training.best import check_is_measured
from alignlib.training.experience_store import ExperienceFolder
from alignlib.training.export import asks_for_another_dtype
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
    """Reads the folder, and refuses to continue another experiment. It changes nothing there.

    Every rank must call this. They share the hashing of the checkpoint, and the main rank does the rest.
    """
    ranks = plan.ranks
    start, facts = ranks.on_main(lambda: _compare_with_earlier(plan, folder))
    if facts is None:
        return start
    checkpoint = folder.checkpoints.newest_sound(ranks)
    if not checkpoint:
        logger.info("There is no checkpoint, so the run starts again")
        return start
    return replace(start, checkpoint=ranks.on_main(lambda: _accepted(checkpoint, plan, folder, facts)))


def _compare_with_earlier(plan: RunPlan, folder: RunFolder) -> tuple[Start, Facts | None]:
    """A start with no checkpoint, and the facts of the earlier attempt if the job is to go on from one."""
    config, fingerprints = plan.config, fingerprints_of(plan)
    if plan.job.from_stored_rollouts:
        fingerprints |= _rollout_fingerprints(plan, folder)
    if not folder.has_trained():
        return Start(fingerprints), None
    facts = folder.recovered_facts()
    found = changes.changed_settings(facts["config"], config) + _changed_content(facts, fingerprints)
    is_corrected = False
    if facts.get("builder_version") != BUILDER_VERSION and "fingerprints" in facts:
        found, is_corrected = _with_corrections_explained(found, plan, facts)
    changes.refuse_unless_allowed(found, config)
    earlier, train = facts["config"]["train"], config.train
    is_as_long = facts.get("total_steps") == plan.total_steps
    if is_corrected:  # an epoch may now have other steps
        is_as_long = is_as_long or (earlier.get("epochs"), earlier.get("max_steps")) == (train.epochs, train.max_steps)
    is_over = facts["status"] == "finished" and is_as_long and earlier.get("max_updates") == train.max_updates
    if is_over and plan.job.name != "rollout" and asks_for_another_dtype(plan, folder, facts):
        is_over = False
    if is_over and (plan.job.name == "rollout" or not _must_export_again(folder, facts)):
        return Start(fingerprints, is_finished=True), None
    if evaluations := folder.evaluations():
        check_is_measured(config.checkpoint, evaluations[0])
    return Start(fingerprints), facts


def _accepted(checkpoint: Checkpoint, plan: RunPlan, folder: RunFolder, facts: Facts) -> Checkpoint:
    """The checkpoint with its state read, unless it is past the end of the run."""
    if (step := checkpoint.state["step"]) > plan.total_steps:
        raise UserError(
            f"{folder.path} is at step {step}, past the {plan.total_steps} asked for. Raise train.max_steps."
        )
    if facts.get("total_steps", plan.total_steps) != plan.total_steps and plan.components.optimizer.follows_run_length:
        logger.warning(
            f"The learning rate now follows a schedule of {plan.total_steps} steps, not {facts['total_steps']}."
        )
    if (logged := max((line["step"] for line in folder.lines("metrics.jsonl")), default=0)) < step:
        logger.warning(f"{folder.path / 'metrics.jsonl'} has lost its lines from step {logged + 1} to step {step}.")
    logger.info(f"Resuming from {checkpoint.path}")
    return checkpoint


def _changed_content(facts: Facts, fingerprints: Fingerprints) -> list[changes.Change]:
    """A run.json that was rebuilt knows only the data and the model, so the rest is taken on trust."""
    known = facts.get("fingerprints", {})
    if facts["status"] == UNKNOWN:
        if unknown := fingerprints.keys() - known.keys():
            logger.warning(f"Without the first run.json, a change cannot be seen in: {', '.join(sorted(unknown))}.")
        fingerprints = {key: value for key, value in fingerprints.items() if key in known}
    return changes.changed_content(known, fingerprints)


def _must_export_again(folder: RunFolder, facts: Facts) -> bool:
    """Whether a finished run has lost a result, and can make it again. Without its model it is not finished."""
    if not (damage := folder.exports.damage(facts.get("results"))):
        return False
    steps = folder.checkpoints.by_step()
    has_model = not folder.exports.damage(facts.get("results"), only="model")
    if has_model and facts.get("last_step", facts.get("total_steps")) not in steps:
        logger.warning(f"{damage}, and the last step has no checkpoint to make it again from.")
        return False
    if not steps:
        raise UserError(
            f"{damage}, and there is no checkpoint to make it again from. Restore it, or choose a new output_dir to "
            "train again."
        )
    logger.warning(f"{damage}, so the run's results are written again.")
    return True


def _with_corrections_explained(
    found: list[changes.Change], plan: RunPlan, facts: Facts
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
    return {key: value for key, value in facts.get("fingerprints", {}).items() if is_for_rollouts(key)}
