"""A Griffe extension for the API reference: the comment at the end of a field's line is its documentation."""

from typing import Any

import griffe


class FieldComments(griffe.Extension):
    """The config reference and the editors' schema read the same comments, so a field is described once."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if attr.docstring or not attr.parent.is_class:
            return
        comment = attr.lines[-1].partition("  # ")[2]
        if comment and not comment.startswith(("noqa", "type:")):
            attr.docstring = griffe.Docstring(f"{comment[0].upper()}{comment[1:].removesuffix('.')}.", parent=attr)
