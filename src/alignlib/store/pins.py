"""The commits that a run has pinned its hub models and data sets to. They are under `revisions` in its run.json."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from alignlib.config.revisions import Pins, hub_names
from alignlib.core.errors import UserError
from alignlib.core.hub import is_commit
from alignlib.store import facts as run_json
from alignlib.store.checkpoint import Checkpoint
from alignlib.store.folder import ROLLOUT_JOB, RunFolder


def commit_in(fingerprint: str) -> str | None:
    """The commit that a hub model's fingerprint starts with. A folder's has none."""
    commit = fingerprint.partition("+")[0]
    return commit if is_commit(commit) else None


def pins_of(run: Path) -> Pins:
    """The pins of a run and of its rollout jobs. A folder that is not a run's has none."""
    pins = Pins()
    for folder in (RunFolder(run / ROLLOUT_JOB), RunFolder(run)):
        with suppress(UserError):
            pins |= _pins_in(folder.recovered_facts(warn=False))
    return pins


def pins_at(checkpoint: Checkpoint) -> Pins:
    """The pins of a checkpoint's run. One that was taken out of its run knows only the policy's."""
    return pins_of(checkpoint.run_folder) | _pins_in(run_json.rebuilt(checkpoint.state["config"], checkpoint.state))


def _pins_in(facts: Mapping[str, Any]) -> Pins:
    """The pins in a run.json. The first release's, or a rebuilt one, has them only in its models' fingerprints."""
    fingerprints = facts.get("fingerprints", {})
    commits = {each.label: commit_in(fingerprints.get(each.section, "")) for each in hub_names(facts["config"])}
    return {label: commit for label, commit in commits.items() if commit} | facts.get("revisions", {})
