"""Writing `data.system` and `data.template_kwargs` into a template, so that an export prompts as it was trained."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from alignlib.data.chat.traits import Traits

HEADING = "{# The defaults that this model was trained with. #}\n"
_SYSTEM_LINE = re.compile(r"""^\{% set trained_system = ((['"])(?:\\.|(?!\2)[^\\])*\2) %}$""", re.MULTILINE)


def with_defaults(template: str | Mapping[str, str], traits: Traits, system: str | None) -> Any:
    """A tokenizer's `chat_template`, which may be several by name, with the defaults set at the top.

    A caller's own system turn and variables still win. Values go in as literals, which Python and Jinja spell alike.
    """
    if not isinstance(template, str):
        return {name: with_defaults(source, traits, system) for name, source in template.items()}
    render = traits.render
    lines = [
        _set_if(f"{name} is not defined", name, repr(value))
        for name, value in render.kwargs.items()
        if render.may_read(name)
    ]
    if system:
        lines.append(f"{{% set trained_system = {system!r} %}}\n")
        content = "[{'type': 'text', 'text': trained_system}]" if render.content_as_parts else "trained_system"
        turn = f"{{'role': 'system', 'content': {content}}}"
        lines.append(_set_if("messages[0]['role'] not in ['system', 'developer']", "messages", f"[{turn}] + messages"))
    if system and not traits.writes_system:
        gap = render.content("\n\n")
        first = f"{{'role': messages[1]['role'], 'content': messages[0]['content'] + {gap!r} + messages[1]['content']}}"
        lines.append(_set_if("messages | length > 1", "messages", f"[{first}] + messages[2:]"))
    opening = HEADING + "".join(lines)
    return template if not lines or template.startswith(opening) else opening + template


def has_defaults(template: str) -> bool:
    """Whether `with_defaults` has written into a template."""
    return template.startswith(HEADING)


def default_system(template: str) -> str | None:
    """The system text that `with_defaults` has written into a template, if any."""
    found = _SYSTEM_LINE.search(template) if has_defaults(template) else None
    return ast.literal_eval(found[1]) if found else None


def _set_if(condition: str, name: str, value: str) -> str:
    return f"{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}\n"
