"""A line of samples.jsonl or eval_samples.jsonl."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from alignlib.core.batch import Message, Row
from alignlib.data.messages import as_text, shown_turns
from alignlib.data.template import Template


def sample_line(template: Template, row: Row, response: str) -> dict[str, Any]:
    """The line of a row that has not been scored yet."""
    if not (episode := row.episode):
        images = {"images": [image.path for image in row.images]} if row.images else {}
        return {"prompt": template.shown_prompt(row.record), **images, "response": response, "reward": None}
    record = replace(row.record, prompt=as_text(episode.opening), messages=episode.opening)
    line: dict[str, Any] = {"prompt": template.shown_prompt(record), "response": response, "reward": None}
    line |= {"messages": episode.messages, "first_reply": episode.first_reply, "ending": episode.ending}
    return line | ({"failure": episode.failure} if episode.failure else {})


def turns_in(line: Mapping[str, Any]) -> list[Message]:
    """The messages after the prompt in an episode's line. Any other line has none."""
    return line["messages"][line["first_reply"] :] if "first_reply" in line else []


def shown_response(line: Mapping[str, Any]) -> str:
    """A line's response, or its episode turn by turn."""
    return shown_turns(turns_in(line)) or line["response"]
