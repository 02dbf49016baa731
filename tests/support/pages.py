"""The pages under docs/, and the plugins that they show."""

import functools
import re
import tempfile
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_FOLDER = tempfile.TemporaryDirectory(prefix="alignlib-test-plugins-")


def shown_files(page, language):
    """The text of each code block that starts with a comment which names its file, by that name."""
    return dict(re.findall(rf"```{language}\n# (\S+\.\w+)\n(.*?)```", page.read_text(), re.S))


@functools.cache
def plugin_files():
    """The path of each plugin of plugins.md, by file name.

    They are written once in a process, since a second copy could not register its names again.
    """
    paths = {}
    for name, text in shown_files(DOCS / "plugins.md", "python").items():
        paths[name] = Path(_FOLDER.name) / name
        paths[name].write_text(text)
    return paths
