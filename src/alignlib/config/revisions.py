"""The settings that name something on the hub, and a config in which each names one commit."""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from alignlib.config.config import Config
from alignlib.config.sections import ROLES
from alignlib.core.hub import RepoType
from alignlib.core.registry import registered
from alignlib.core.trees import Tree
from alignlib.data.settings import is_on_hub
from alignlib.rewards.classifiers import ClassifierReward

Pins = dict[str, str]  # the commit of each `HubName.label`, as `revisions` of run.json has them


@dataclass(frozen=True)
class HubName:
    """A model or a data set on the hub, as one setting names it."""

    section: str  # the dotted key of the values that hold it, such as `model` or `data.sources.0`
    name: str
    revision: str | None  # as the user gave it
    repo_type: RepoType
    prefix: str = ""  # of its two keys, `path` and `revision`

    @property
    def label(self) -> str:
        """What it is pinned under. Settings with the same name and revision share one commit."""
        return f"{'datasets/' if self.repo_type == 'dataset' else ''}{self.name}@{self.revision or 'main'}"


def hub_names(tree: Tree) -> Iterator[HubName]:
    """Every hub name in a complete config, which may be that of an earlier release."""
    data, reward = tree["data"], tree.get("reward", {})
    parts = reward.get("parts", {}) if reward.get("name") == "mix" else {}
    rewards = {"reward": reward} | {f"reward.parts.{label}": each for label, each in parts.items()}
    models = {role: tree.get(role, {}) for role in ROLES} | {k: v for k, v in rewards.items() if _names_classifier(v)}
    for section, values in models.items():
        if (path := values.get("path")) and not os.path.isabs(path):
            yield HubName(section, path, values.get("revision"), "model")
    sources = {f"data.sources.{at}": each for at, each in enumerate(data["sources"])}
    for section, values in {"data": data, "pretrain": tree.get("pretrain", {}), **sources}.items():
        if is_on_hub(values.get("path")):
            yield HubName(section, values["path"], values.get("revision"), "dataset")
    if is_on_hub(path := data.get("eval_path")):
        inherited = data.get("revision") if path == data["path"] else None
        yield HubName("data", path, data.get("eval_revision") or inherited, "dataset", prefix="eval_")


def pinned_tree(tree: Tree, pins: Mapping[str, str]) -> Tree:
    """A copy of a config's tree, in which each hub name that has a pin has that commit as its revision."""
    pinned = copy.deepcopy(tree)
    for each in hub_names(tree):
        if each.label in pins:
            values: Any = pinned
            for part in each.section.split("."):
                values = values[int(part) if isinstance(values, list) else part]
            values[f"{each.prefix}revision"] = pins[each.label]
    return pinned


def pinned_config(config: Config, pins: Mapping[str, str]) -> Config:
    """The config with commits in its sections. Its `tree`, which is saved and compared, stays as the user gave it."""
    tree, sections, values = pinned_tree(config.tree, pins), dict[str, Any](), copy.deepcopy(config.component_values)
    for section in (*ROLES, "pretrain"):
        if settings := getattr(config, section):
            sections[section] = replace(settings, revision=tree[section]["revision"])
    data, sources = tree["data"], zip(config.data.sources, tree["data"]["sources"], strict=True)
    sections["data"] = replace(
        config.data,
        revision=data["revision"],
        eval_revision=data["eval_revision"],
        sources=[replace(source, revision=pinned["revision"]) for source, pinned in sources],
    )
    for each in hub_names(config.tree):
        section, _, label = each.section.partition(".parts.")
        if section == "reward" and each.label in pins:
            keys = values["reward"]["parts"][label] if label else values["reward"]
            keys["revision"] = pins[each.label]
    return replace(config, component_values=values, **sections)


def _names_classifier(values: Tree) -> bool:
    """Whether a reward's keys name a model and its revision. Another plugin's `path` may mean anything."""
    kind = registered("reward").get(values.get("name", ""))
    fields = getattr(kind, "__dataclass_fields__", {})
    return isinstance(kind, type) and issubclass(kind, ClassifierReward) and "revision" in fields
