"""Renders the Jinja templates, with charts as inline SVG. The pages need no network and run no script."""

import functools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from alignlib.reporting.terminal import printable
from alignlib.store.results import Curve

MOST_POINTS = 200  # in a line; a longer curve is averaged down to this
FEW_POINTS = 12  # a curve with at most this many points is drawn with dots
MARK = b"--faint: #8884; --dim: #7b828c;"  # in the head of page.html since the first release, so it must stay there


def render(template: str, **values: Any) -> str:
    """Fills in a file of `templates/`. In an HTML template, values are escaped."""
    return _environment().get_template(template).render(**values)


def is_anothers_page(file: Path) -> bool:
    """Whether a file is there that is neither empty nor a page of ours."""
    if not file.is_file():
        return os.path.lexists(file)
    with file.open("rb") as page:
        return bool(head := page.read(2**13)) and MARK not in head


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("alignlib.reporting"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"figure": figure, "chart": chart, "printable": printable}
    return environment


def figure(value: Any) -> str:
    """Formats a table cell: a float to four significant digits, or whole if it is large, and None as nothing."""
    if isinstance(value, float):
        return f"{value:z.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "" if value is None else str(value)


def chart(curves: Mapping[int, Curve]) -> str:
    """Draws curves as an SVG line chart. Each curve's key is the number of its colour in `page.html`.

    The chart holds no text but numbers, so a page may include it without escaping.
    """
    import pygal

    options = {"show_legend": False, "min_scale": 3, "max_scale": 5, "margin": 14, "truncate_label": -1}
    drawn = pygal.XY(width=360, height=200, js=[], css=[], disable_xml_declaration=True, dots_size=3, **options)
    drawn.uuid = ""  # a random id would make the page differ each time
    drawn.config.value_formatter = lambda value: figure(float(value))
    drawn.config.x_value_formatter = lambda step: f"{step:g}" if step == int(step) else ""
    for colour in range(max(curves) + 1):  # pygal numbers its lines in order, so a gap needs an empty one
        curve = curves.get(colour, [])
        size = math.ceil(len(curve) / MOST_POINTS) or 1
        spans = (zip(*curve[at : at + size], strict=True) for at in range(0, len(curve), size))
        drawn.add("", [tuple(map(fmean, span)) for span in spans], show_dots=len(curve) <= FEW_POINTS)
    # pygal puts its own settings into <defs>, as a script.
    return re.sub("<defs>.*?</defs>", "", drawn.render(is_unicode=True), flags=re.S)
