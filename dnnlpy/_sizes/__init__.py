"""Sizes that are bound at run time, so that one plan serves a whole class of shapes.

While a graph with free sizes is planned, any `int` may be a `Size`. Code that does not know this
stays right, because a `Size` records what was assumed of it. The functions here assume less, and
so keep a class large. They all take plain numbers too.
"""

from .functions import (
    are_same,
    choose,
    decided,
    equal,
    example,
    floor_log2,
    is_free,
    less,
    maximum,
    minimum,
    pinned,
    scope_of,
    substituted,
    surely,
    to_float32,
    typical,
)
from .scope import Scope
from .size import Size, symbolic_text

__all__ = [
    "Scope",
    "Size",
    "are_same",
    "choose",
    "decided",
    "equal",
    "example",
    "floor_log2",
    "is_free",
    "less",
    "maximum",
    "minimum",
    "pinned",
    "scope_of",
    "substituted",
    "surely",
    "symbolic_text",
    "to_float32",
    "typical",
]
