"""The JSON Schema of experiment files, with which editors complete keys and underline mistakes."""

import json
from collections import defaultdict
from typing import Any

from alignlib.config.compose.request import Request
from alignlib.config.compose.spellings import GROUPS
from alignlib.config.keys import REQUIRED, Key, all_keys, choices
from alignlib.config.sections import COMPONENTS, OPEN_SECTIONS

Schema = dict[str, Any]

# An interpolation, or a number such as 1e-5, which some YAML readers take for text.
AS_TEXT = {"type": "string", "pattern": r"\$\{|^[-+]?[\d.]+[eE][-+]?\d+$"}


def json_schema(request: Request) -> Schema:
    """The schema for the registered components, and for the presets that `request` can find.

    A section that holds a component allows the keys of every component, so `alignlib check` is stricter.
    """
    by_name: dict[str, list[Key]] = defaultdict(list)
    for key in all_keys():
        by_name[key.name].append(key)
    run = _section()
    for name, keys in by_name.items():
        *parents, last = name.split(".")
        holder = run
        for parent in parents:
            holder = holder["properties"].setdefault(parent, _section())
        # A file may write a key nested or dotted.
        holder["properties"][last] = run["properties"][name] = _value(keys)
    for group in GROUPS:
        names = choices(group, request)
        run["properties"][group] |= {"type": ["object", "string"], "examples": names}
        if group in COMPONENTS:
            run["properties"][group]["properties"]["name"] = {"type": "string", "examples": names}
    run["properties"] |= {
        "extends": {"type": ["string", "array"], "description": "the files that this one builds on"},
        "defaults": {"type": "array", "description": "Hydra's defaults list"},
        "hydra": {"type": "object", "description": "the sweeper and the launcher of `alignlib -m`"},
        "stages": {"type": "object", "additionalProperties": {"$ref": "#"}, "description": "runs, in their order"},
    }
    free = "|".join(["hydra", *OPEN_SECTIONS])
    run["patternProperties"] = {rf"^({free})\.": {}}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "An alignlib experiment", **run}


def _section() -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": {}}


def _value(keys: list[Key]) -> Schema:
    """The schema of a key, given its definition in each component that has it."""
    allowed = [AS_TEXT]
    for schema in (key.schema for key in keys):
        if '"array"' in json.dumps(schema):  # a list may also be given as one value
            schema = {"type": ["array", "string", "integer", "null"]}
        if schema not in allowed:
            allowed.append(schema)
    value: Schema = {"anyOf": allowed}
    if len(keys) == 1 and keys[0].default is not REQUIRED:
        value["default"] = keys[0].default
    if meanings := "; or ".join(dict.fromkeys(key.meaning for key in keys if key.meaning)):
        value["description"] = meanings
    return value
