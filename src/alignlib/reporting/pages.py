"""Pages that need no network and run no script: Jinja templates, with charts as SVG."""

import functools
import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from alignlib.reporting.terminal import printable
from alignlib.store.results import Curve

MOST_POINTS = 200  # in a line; beyond them neighbours are averaged
FEW_POINTS = 12  # so few get dots


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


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
    if isinstance(value, float):
        return f"{value:z.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "" if value is None else str(value)


def chart(curves: Mapping[int, Curve]) -> str:
    """By the number of each one's colour. It holds nothing but numbers, so a page may include it as it is."""
    import pygal

    options = {"show_legend": False, "min_scale": 3, "max_scale": 5, "margin": 14, "truncate_label": -1}
    drawn = pygal.XY(width=360, height=200, js=[], css=[], disable_xml_declaration=True, dots_size=3, **options)
    drawn.uuid, drawn.config.value_formatter = "", lambda value: figure(float(value))
    drawn.config.x_value_formatter = lambda step: f"{step:g}" if step == int(step) else ""
    for colour in range(max(curves) + 1):
        curve = curves.get(colour, [])
        size = math.ceil(len(curve) / MOST_POINTS) or 1
        spans = (zip(*curve[at : at + size], strict=True) for at in range(0, len(curve), size))
        drawn.add("", [tuple(map(fmean, span)) for span in spans], show_dots=len(curve) <= FEW_POINTS)
    return re.sub("<defs>.*?</defs>", "", drawn.render(is_unicode=True), flags=re.S)  # its settings, as a script
