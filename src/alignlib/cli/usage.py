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
STAR_NOTE = "(*\N{NO-BREAK SPACE}also\N{NO-BREAK SPACE}-instruct)"  # with no-break spaces, to stay on one line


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
    """Shortens a list: opt-125m and opt-350m become opt-{125m,350m}, and a star stands for a name's -instruct twin."""
    plain = [name for name in names if not name.endswith("-instruct")]
    marked = [f"{name}*" if f"{name}-instruct" in names else name for name in plain]
    marked += [name for name in names if name not in plain and name.removesuffix("-instruct") not in names]
    folded = []
    for stem, members in itertools.groupby(marked, lambda name: re.sub(r"(?<=-).*", "", name)):
        ends = [name.removeprefix(stem) for name in members]
        folded.append(stem + ("{" + ",".join(ends) + "}" if len(ends) > 1 else ends[0]))
    if any("*" in name for name in marked):
        folded.append(STAR_NOTE)
    return folded
