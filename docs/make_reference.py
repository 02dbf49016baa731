"""Prints reference.md from the registered dataclasses. `make docs` saves it."""

import json

from alignlib.config.keys import REQUIRED, Key, classes, keys_of, scalar_keys

BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
OPENING = """\
# Config reference

Generated from the dataclasses by `make docs`. An algorithm may change another section's default, such as
`optimizer.lr`: add `--cfg job` to a command to see the values that it would use."""


def values(schema: dict) -> str:
    if "anyOf" in schema:
        return " or ".join(map(values, schema["anyOf"]))
    if listed := schema.get("enum") or [schema["const"]] if "const" in schema or "enum" in schema else None:
        return ", ".join(f"`{each}`" for each in listed)
    limits = " and ".join(f"{sign} {schema[name]}" for name, sign in BOUNDS.items() if name in schema)
    return f"{schema.get('type', 'anything')} {limits}".strip()


def table(keys: list[Key]) -> str:
    rows = [
        f"| `{key.name}` | {values(key.schema)} | "
        f"{'required' if key.default is REQUIRED else f'`{json.dumps(key.default)}`'} | {key.meaning} |"
        for key in keys
    ]
    return "\n".join(["| Key | Values | Default | Note |", "|---|---|---|---|", *rows]) if rows else "It has no keys."


def main() -> None:
    parts, previous = [OPENING, "## Top level", table(scalar_keys())], None
    for section, name, schema in classes():
        if section != "critic_optimizer":
            parts += [f"## {section}"] * (section != previous) + [f"### {section}={name}"] * bool(name)
            parts.append(table(list(keys_of(schema, section))))
        elif previous != section:
            parts += [f"## {section}", "The choices and keys of [optimizer](#optimizer)."]
        previous = section
    print("\n\n".join(parts))


if __name__ == "__main__":
    main()
