"""Columns that are not read, although other trainers give them a meaning. A row that fills one gets a warning."""

from collections.abc import Collection, Mapping
from typing import Any

from alignlib.data.messages import REASONING

_IS_MEDIA = "only text is trained"
# For each name, what the user can do or should know.
OF_THE_PROMPT = {
    **dict.fromkeys(("video", "videos", "audio", "audios"), _IS_MEDIA),
    **dict.fromkeys(("enable_thinking", "reasoning_effort", "documents"), "put it into chat_template_kwargs"),
    "template_kwargs": "rename it chat_template_kwargs",
    "history": "only rows with an instruction have a history",
    "functions": "data.columns.tools reads it",
    "developer": "data.columns.system reads it",
}
OF_THE_REPLY = {
    **dict.fromkeys(REASONING, "put it into the reply's message"),
    **dict.fromkeys(("weight", "sample_weight", "loss_weight", "loss_scale"), "all rows weigh the same"),
    **dict.fromkeys(("mask", "loss_mask", "completion_mask"), "weight: 0 in a message leaves that turn untrained"),
    "kto_tag": "data.columns.label reads it",
}
NAMES = OF_THE_PROMPT.keys() | OF_THE_REPLY.keys()


def unread_columns(values: Mapping[str, Any], read: Collection[str], with_replies: bool) -> list[str]:
    """The warnings for a row's `values`, by lower-case name. Each completes the sentence "Kept 3 rows ..."."""
    advice = OF_THE_PROMPT | OF_THE_REPLY if with_replies else OF_THE_PROMPT
    names = sorted(values.keys() & advice.keys() - set(read))
    return [f"whose {name} is not read ({advice[name]})" for name in names if is_filled(values[name])]


def is_filled(value: Any) -> bool:
    """Whether a cell holds anything. A table writes an empty list as text."""
    return value not in (None, "", "[]", "{}", [], {})
