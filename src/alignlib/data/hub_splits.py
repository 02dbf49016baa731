"""The splits of a hub data set at one commit, through `datasets`.

`datasets` asks the hub on every load, and offline it takes whichever commit it prepared last. So the first load leaves
a note of the commit's Arrow files in the cache of `datasets`, and all later ones, on any rank, open those directly.
"""

import hashlib
import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alignlib.core import storage
from alignlib.core.errors import UserError
from alignlib.core.hub import is_commit

NOTES = "alignlib-commits-v1"


@dataclass(frozen=True)
class HubSplit:
    """One split of a hub data set."""

    rows: Any  # a `Dataset`, or for a stream an `IterableDataset`
    fingerprint: str = ""  # that of `datasets`, which names the split's table in the token cache; a stream has none


def load_splits(name: str, subset: str | None, commit: str | None, streaming: bool) -> dict[str, HubSplit]:
    """Each split by its name. With no `commit`, it is whatever `datasets` finds."""
    import datasets

    if streaming:
        streams = datasets.load_dataset(name, subset, revision=commit, streaming=True)
        return {split: HubSplit(rows) for split, rows in streams.items()}
    if not commit:
        return _prepared(name, subset, None)
    digest = hashlib.sha256(ascii([name, subset, commit]).encode()).hexdigest()[:32]
    note = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / NOTES / f"{digest}.json"
    if splits := _noted(note):
        return splits
    with ExitStack() as stack:
        with suppress(UserError):  # a shared cache may be read-only
            stack.enter_context(storage.one_at_a_time(note, "HF_DATASETS_CACHE"))
        if splits := _noted(note):  # another process downloaded it while we waited
            return splits
        splits = _prepared(name, subset, commit)
        noted = {key: {"files": _files(each), "fingerprint": each.fingerprint} for key, each in splits.items()}
        with suppress(OSError):
            storage.replace_text(note, json.dumps(noted))
        return splits


def with_images_undecoded(rows: Any) -> Any:
    """The rows with each image as its path and bytes. `datasets` would decode it, and fetch one that is a URL."""
    import datasets

    def undecoded(feature: Any) -> Any:
        if isinstance(feature, datasets.Image):
            return datasets.Image(decode=False)
        if isinstance(feature, dict):
            return {name: undecoded(inner) for name, inner in feature.items()}
        return replace(feature, feature=undecoded(feature.feature)) if hasattr(feature, "feature") else feature

    for name, feature in (getattr(rows, "features", None) or {}).items():
        if undecoded(feature) != feature:
            rows = rows.cast_column(name, undecoded(feature))
    return rows


def _prepared(name: str, subset: str | None, commit: str | None) -> dict[str, HubSplit]:
    import datasets

    loaded = datasets.load_dataset(name, subset, revision=commit)
    splits = {split: HubSplit(rows, rows._fingerprint) for split, rows in loaded.items()}
    for file in (file for split in splits.values() for file in _files(split)):
        if commit and is_commit(found := Path(file).parent.name) and found != commit:
            raise ConnectionError(f"the hub is out of reach, and the cache has commit {found} in place of {commit}")
    return splits


def _files(split: HubSplit) -> list[str]:
    return [file["filename"] for file in split.rows.cache_files]


def _noted(note: Path) -> dict[str, HubSplit] | None:
    """The splits that a note lists, unless it or one of their files is lost or damaged."""
    import datasets

    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        return {
            split: HubSplit(
                datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in each["files"]]),
                each["fingerprint"],
            )
            for split, each in json.loads(note.read_bytes()).items()
        }
    return None
