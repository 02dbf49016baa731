"""`alignlib --help`, on one screen."""

import itertools
import re
import textwrap

from alignlib.cli.keys import choices
from alignlib.config.compose.request import Request

WIDTH = 100
OPENING = """\
usage: alignlib [FILE.yaml] [KEY=VALUE ...]      train, as in: alignlib algorithm=ppo parallel=zero3
       -m                                        sweep over lists, as in: optimizer.lr=1e-6,1e-5
       --cfg job | --config-dir DIR              print every key | find your own presets in DIR
       alignlib COMMAND [--help]
before:  init  check  plan  doctor  inspect  precompute  completion
after:   resume  compare  eval  generate  export
"""


def usage(request: Request) -> str:
    lines = [
        textwrap.fill(
            " ".join(_folded(choices(group, request)) if group in ("model", "experiment") else choices(group, request)),
            WIDTH,
            initial_indent=f"{group}=".ljust(12),
            subsequent_indent=" " * 12,
            break_on_hyphens=False,
            break_long_words=False,
        )
        for group in ("algorithm", "loss", "buffer", "reward", "optimizer", "parallel", "data", "model", "experiment")
    ]
    return "\n".join([OPENING, *lines])


def _folded(names: list[str]) -> list[str]:
    """opt-125m and opt-350m become opt-{125m,350m}, and a name with its -instruct twin gets a star."""
    own = [name + "*" * (f"{name}-instruct" in names) for name in names if name.removesuffix("-instruct") == name]
    own += [name for name in names if name.endswith("-instruct") and name.removesuffix("-instruct") not in names]
    folded = []
    for stem, members in itertools.groupby(own, lambda name: re.sub(r"(?<=-).*", "", name)):
        ends = [name.removeprefix(stem) for name in members]
        folded.append(stem + (f"{{{','.join(ends)}}}" if len(ends) > 1 else ends[0]))
    return folded + ["(*\N{NO-BREAK SPACE}also\N{NO-BREAK SPACE}-instruct)"] * any("*" in name for name in own)
