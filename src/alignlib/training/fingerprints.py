"""Hashes of all that a run starts from. A resume compares them, so a file may move but not change."""

import hashlib
import sys
from pathlib import Path

from alignlib.training.component_state import components_by_key
from alignlib.training.plan import RunPlan

Fingerprints = dict[str, str]  # by the name that a message gives the thing
TOKENISED = ("data", "pretrain", "the held-out rows")  # the fingerprints that hash tokens


def fingerprints_of(plan: RunPlan) -> Fingerprints:
    """The fingerprints of the data, the models and the user's code that training depends on, and this job holds."""
    config, roles = plan.config, plan.roles

    def is_compared(key: str) -> bool:
        is_elsewhere = plan.job.from_stored_rollouts and is_for_rollouts(key)
        return not (is_elsewhere or config.only_measures(key.partition(".")[0]))

    sources = roles.sources | {spec.source.key: spec.source for spec in plan.reward_context.classifier_specs}
    if roles.reference and config.reference and config.reference.adapter:
        sources["reference"] = roles.reference.source
    found = {"data": plan.data.train.fingerprint}
    found |= {key: source.fingerprint for key, source in sources.items() if is_compared(key)}
    if plan.corpus:
        found["pretrain"] = plan.corpus.rows.fingerprint
    if plan.trainer.validates:
        found["the held-out rows"] = plan.data.held_out_fingerprint
    reward = plan.components.reward
    if reward and is_compared("reward") and (code := reward.fingerprint()):
        found["reward"] = code
    if plan.episodes and is_compared("environment"):
        found["environment"] = plan.episodes.catalogue.fingerprint()
    for key, component in components_by_key(plan.components):
        if is_compared(key) and (file := _plugin_file(component)):
            found[f"{key}.code"] = hashlib.sha256(file.read_bytes()).hexdigest()
    return found


def is_for_rollouts(key: str) -> bool:
    """Whether a fingerprint is of something that a job which trains on stored rollouts lacks."""
    return key.startswith(("reward", "reference", "environment"))


def _plugin_file(component: object) -> Path | None:
    module = type(component).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file and module.partition(".")[0] not in ("alignlib", "__main__") else None
