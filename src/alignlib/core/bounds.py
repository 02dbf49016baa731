"""Number types for the fields of settings and components. pydantic checks their bounds when the config is built.

Annotate a dataclass field with one, as in `beta: Positive = 0.1`, and a wrong value is refused with its key.
"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

# pydantic accepts a number as text, which quotes and environment variables need. It would also take true for 1, so
# a boolean is turned into text that it refuses.
_NotBool = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)

Count = Annotated[int, Field(ge=1), _NotBool]
Several = Annotated[int, Field(ge=2), _NotBool]
Period = Count | Literal["epoch"]  # a number of steps, or once in each epoch
Natural = Annotated[int, Field(ge=0), _NotBool]
Real = Annotated[float, _NotBool]
Positive = Annotated[float, Field(gt=0), _NotBool]
NonNegative = Annotated[float, Field(ge=0), _NotBool]
Fraction = Annotated[float, Field(ge=0, le=1), _NotBool]
PositiveFraction = Annotated[float, Field(gt=0, le=1), _NotBool]
BelowHalf = Annotated[float, Field(ge=0, lt=0.5), _NotBool]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NotBool]

# A list of texts, which may be given as a single one, or as null for none.
Texts = Annotated[
    list[str], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value] if value else [])
]

GIB = 2**30  # bytes
