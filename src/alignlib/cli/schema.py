"""The JSON Schema of experiment files, with which editors complete and underline."""

import json
from collections import defaultdict
from typing import Any

from alignlib.cli.keys import REQUIRED, Key, all_keys, choices
from alignlib.config.compose.experiment import GROUPS
from alignlib.config.compose.request import Request
from alignlib.config.config import COMPONENTS

Schema = dict[str, Any]

# An interpolation, or a number such as 1e-5, which some YAML readers take for text.
AS_TEXT = {"type": "string", "pattern": r"\$\{|^[-+]?[\d.]+[eE][-+]?\d+$"}


def json_schema(request: Request) -> Schema:
    """Components share a section, so it allows the keys of any. `alignlib check` is stricter."""
    by_name: dict[str, list[Key]] = defaultdict(list)
    for key in all_keys():
        by_name[key.name].append(key)
    run = _section()
    for name, keys in by_name.items():
        *parents, last = name.split(".")
        holder = run
        for parent in parents:
            holder = holder["properties"].setdefault(parent, _section())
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
    run["patternProperties"] = {r"^(hydra|reward\.parts|parallel\.deepspeed|\w*optimizer\.schedule_options)\.": {}}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "An alignlib experiment", **run}


def _section() -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": {}}


def _value(keys: list[Key]) -> Schema:
    allowed = [AS_TEXT]
    for schema in (key.schema for key in keys):
        if '"array"' in json.dumps(schema):  # a list may also be given as one value
            schema = {"type": ["array", "string", "integer", "null"]}
        allowed += [schema] * (schema not in allowed)
    default = {"default": keys[0].default} if len(keys) == 1 and keys[0].default is not REQUIRED else {}
    meanings = "; or ".join(dict.fromkeys(key.meaning for key in keys if key.meaning))
    return {"anyOf": allowed, **default} | ({"description": meanings} if meanings else {})
