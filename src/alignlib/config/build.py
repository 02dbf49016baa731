"""From a tree of plain values to a checked `Config`. Nothing heavy is imported, so a mistake is reported at once."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic_core import to_jsonable_python

from alignlib.config import paths
from alignlib.config.config import Components, Config
from alignlib.config.contradictions import contradictions
from alignlib.config.demo_defaults import demo_defaults
from alignlib.config.environment_rules import environment_warnings
from alignlib.config.interpolation import limited_interpolation
from alignlib.config.limits import Tally
from alignlib.config.no_effect import keys_without_effect
from alignlib.config.sections import ALWAYS, COMPONENTS, ROLES, SCALARS, SETTINGS, Schema, has_environment, schema_for
from alignlib.config.unknown_keys import known_part
from alignlib.core import secrets, urls
from alignlib.core.errors import Problem, Problems, UserError, first_line, separate
from alignlib.core.registry import load_listed
from alignlib.core.trees import Tree, merged
from alignlib.core.validation import validated

DEFAULT_TEACHERS = {"distilbert/distilgpt2": "openai-community/gpt2"}


def build_config(given: Mapping[str, Any]) -> Config:
    """Fills in the defaults and resolves interpolations. One error lists every wrong key, value and path."""
    problems = Problems()
    with problems.noted():
        config = examine(given, problems)
    problems.refuse()
    return config


def examine(given: Mapping[str, Any], problems: Problems) -> Config:
    """Builds the config, and adds each mistake to `problems`. A wrong value's default takes its place.

    It raises only a mistake that leaves nothing to check, such as an unknown algorithm.
    """
    Tally("The settings").add(given)
    load_listed(given.get("plugins"))
    if not has_environment(given):
        given = {key: value for key, value in given.items() if key != "environment"}
    schema = schema_for(given)
    known = known_part(given, schema.defaults, [*COMPONENTS, *SETTINGS], problems)
    with limited_interpolation("The settings"):
        tree = _resolved(known, schema.defaults, problems)
    if "teacher" in tree and not any(map(tree["teacher"].get, ("path", "url", "choices"))):
        tree["teacher"]["path"] = DEFAULT_TEACHERS.get(str(tree["model"]["path"]))
    paths.anchor(tree)
    for leak in secrets.leaks(tree):
        problems.add(UserError(str(leak)))
    paths.check(tree, problems)
    built, inputs = _build_sections(tree, schema, problems)
    components = {section: built.pop(section) for section in COMPONENTS if section in built}
    types = {section: type(component) for section, component in components.items()}
    values = {section: inputs[section] for section in types}
    config = Config(urls.without_queries(tree), types, values, whole_urls=urls.with_queries(tree), **built)
    built_components = Components(**components)
    _add_contradictions(config, built_components, problems)
    if not (getattr(components.get("loss"), "uses_reference", True) or "reference" in config.metric_sections):
        config = config.without(["reference"])  # a value has turned it off, such as loss.beta=0
    warnings = [*keys_without_effect(config, built_components), *demo_defaults(config, given)]
    warnings += environment_warnings(config, given)
    return dataclasses.replace(config, warnings=warnings)


def _resolved(given: Tree, defaults: Tree, problems: Problems) -> Tree:
    """The given values over the defaults, with interpolations resolved. One that fails is left at its default."""
    if _is_literal(defaults) and _is_literal(given):  # OmegaConf would take most of the time of a build
        return copy.deepcopy(merged(defaults, given))
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.merge(defaults, given), resolve=True)
    except OmegaConfBaseException as error:
        key = str(error.full_key)
        problems.add(Problem(key.partition("[")[0], f"{key}: {first_line(error)}"))
        *parents, last = key.partition("[")[0].split(".")
        holder = functools.reduce(lambda values, name: values.get(name) or {}, parents, given)
        if holder.pop(last, None) is None:
            problems.refuse()
        if last == "path":
            problems.broken.update(parents[:1])
        return _resolved(given, defaults, problems)
    return tree


def _is_literal(value: Any) -> bool:
    """Whether a value is plain data in which OmegaConf has nothing to resolve, convert or refuse."""
    if type(value) is dict:
        return all(type(key) is str and _is_literal(inner) for key, inner in value.items())
    if type(value) is list:
        return all(map(_is_literal, value))
    if type(value) is str:
        return "${" not in value and value != MISSING
    return value is None or type(value) in (bool, int, float)


def _build_sections(tree: Tree, schema: Schema, problems: Problems) -> tuple[dict[str, Any], dict[str, Any]]:
    """The object of each section that can be built, and the values that it was built from.

    The tree gets the values as they were understood, so that "0.1" and 0.1 are one setting to a resume or a sweep.
    """
    built, inputs = {}, {}
    for section, kind in schema.types.items():
        values = tree[section]
        if section in COMPONENTS:
            values = {key: value for key, value in values.items() if key != "name"}
        value, inputs[section] = _build_section(section, kind, values, schema.defaults[section], problems)
        if section in SCALARS:
            built[section] = tree[section] = value
        elif value is not None:
            built[section] = value
            tree[section] = tree[section] | _plain_values(value)
    if not all(section in built for section in ALWAYS):
        problems.refuse()
    return built, inputs


def _build_section(section: str, kind: Any, values: Any, defaults: Any, problems: Problems) -> tuple[Any, Any]:
    """A section's object and its values, with the default for each key that has a problem.

    The object is None if that does not help.
    """
    while True:
        try:
            return validated(section, kind, copy.deepcopy(values)), values
        except UserError as error:
            problems.add(error)
            if section in SCALARS:
                return defaults, defaults
            wrong = _fields_named(section, error)
            replaced = {key: defaults[key] for key in wrong if key in values and values[key] != defaults[key]}
            if not replaced or "path" in replaced or "sources" in replaced:  # a default would be another model or data
                problems.broken.add(section)
            if not replaced:
                return None, values
            values = values | replaced


def _fields_named(section: str, error: UserError) -> set[str]:
    """The fields of a section that the keys of an error's problems lie in."""
    keys = [key.split(".") for each in separate(error) if isinstance(each, Problem) for key in each.keys]
    return {key[1] for key in keys if key[0] == section and len(key) > 1}


def _plain_values(settings: Any) -> Tree:
    fields = [field.name for field in dataclasses.fields(settings) if field.init]
    return {name: to_jsonable_python(getattr(settings, name)) for name in fields}


def _add_contradictions(config: Config, components: Components, problems: Problems) -> None:
    """Leaves out one that involves a wrong key, since it may follow from the default that took that key's place."""
    wrong = problems.keys
    for problem in contradictions(config, components):
        if not wrong.intersection(problem.keys):
            section, _, name = problem.key.partition(".")
            problems.add(problem)
            if section in ROLES and name == "path":
                problems.broken.add(section)
