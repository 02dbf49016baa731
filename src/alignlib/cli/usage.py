"""The text of `alignlib --help`, which fits on one screen."""

import itertools
import re
import textwrap

from alignlib.config.compose.request import Request
from alignlib.config.keys import choices

WIDTH = 100
OPENING = """\
usage: alignlib [FILE.yaml] [KEY=VALUE ...]      train, as in: alignlib algorithm=ppo parallel=zero3
       -m                                        sweep over lists, as in: optimizer.lr=1e-6,1e-5
       --cfg job | --config-dir DIR              print every key | find your own presets in DIR
       alignlib COMMAND [--help]
before:  init  check  plan  doctor  inspect  precompute  completion
after:   resume  compare  eval  generate  chat  export
"""
LISTED_GROUPS = (
    "algorithm",
    "loss",
    "buffer",
    "reward",
    "optimizer",
    "parallel",
    "generator",
    "environment",
    "data",
    "model",
    "experiment",
)
INDENT = 12
MOST_LISTED = 4


def usage(request: Request) -> str:
    """The commands, and then the choices of each group, with those of the user's own folders and plugins."""
    paragraphs = [OPENING]
    for group in LISTED_GROUPS:
        names = choices(group, request)
        paragraphs.append(
            textwrap.fill(
                " ".join(_folded(names) if group in ("model", "experiment") else names),
                WIDTH,
                initial_indent=f"{group}=".ljust(INDENT),
                subsequent_indent=" " * INDENT,
                break_on_hyphens=False,
                break_long_words=False,
            )
        )
    return "\n".join(paragraphs)


def _folded(names: list[str]) -> list[str]:
    """Shortens a list: demo-dpo and demo-kto become demo-{dpo,kto}, and a longer family becomes its stem and a star."""
    folded = []
    for stem, members in itertools.groupby(names, lambda name: re.sub(r"(?<=-).*", "", name)):
        ends = [name.removeprefix(stem) for name in members]
        listed = ends[0] if len(ends) == 1 else "{" + ",".join(ends) + "}"
        folded.append(stem + (listed if len(ends) <= MOST_LISTED else "*"))
    return folded
