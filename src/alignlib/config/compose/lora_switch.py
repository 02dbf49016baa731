"""`lora.rank=0` turns LoRA off, whatever other LoRA keys the files beneath it have set.

The order of the layers matters. A LoRA key that is set over a rank of 0, such as that of a saved config, means that the
user has forgotten the rank, and the config's checks refuse it.
"""

from collections.abc import Mapping
from typing import Any

from alignlib.config.sections import ROLES
from alignlib.core.trees import Tree

# A saved config of any release lists these, with a rank of 0 as a mere default.
SAVED_KEYS = {"rank", "alpha", "target_modules", "modules_to_save", "lr", "dropout"}


def switches(layer: Mapping[str, Any]) -> dict[str, bool]:
    """For each role of which one layer sets LoRA keys, whether it turns LoRA off. `layer` has dotted keys."""
    found = {}
    for role in ROLES:
        prefix = f"{role}.lora."
        if keys := {key.removeprefix(prefix) for key in layer if key.startswith(prefix)}:
            found[role] = str(layer.get(f"{prefix}rank")) == "0" and not keys >= SAVED_KEYS
    return found


def apply(tree: Tree, turned_off: Mapping[str, bool]) -> None:
    """Removes the other LoRA keys of each role whose LoRA was turned off. A saved adapter still uses them."""
    for role, is_off in turned_off.items():
        if is_off and isinstance(tree.get(role), dict) and not tree[role].get("adapter"):
            tree[role]["lora"] = {"rank": 0}
