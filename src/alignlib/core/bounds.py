"""Number types for settings. Their bounds are checked with the config."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

# A number may come as text, from quotes or an environment variable. But true is no way to write 1.
_NotBool = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)

Count = Annotated[int, Field(ge=1), _NotBool]
Several = Annotated[int, Field(ge=2), _NotBool]
Period = Count | Literal["epoch"]  # in steps
Natural = Annotated[int, Field(ge=0), _NotBool]
Real = Annotated[float, _NotBool]
Positive = Annotated[float, Field(gt=0), _NotBool]
NonNegative = Annotated[float, Field(ge=0), _NotBool]
Fraction = Annotated[float, Field(ge=0, le=1), _NotBool]
PositiveFraction = Annotated[float, Field(gt=0, le=1), _NotBool]
BelowHalf = Annotated[float, Field(ge=0, lt=0.5), _NotBool]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NotBool]

GIB = 2**30
