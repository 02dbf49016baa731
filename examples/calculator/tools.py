"""A calculator for the model. It reads the expression with a pattern, and never hands it to Python."""

import operator
import re

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> int:
    """Does arithmetic.

    Args:
        expression: Such as 2 + 3.
    """
    found = re.fullmatch(r"\s*(\d{1,30})\s*([-+*])\s*(\d{1,30})\s*", expression)
    if not found:
        raise ValueError("give two whole numbers with +, - or * between them")
    return OPERATORS[found[2]](int(found[1]), int(found[3]))
