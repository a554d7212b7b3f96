"""The translators, by kind. Importing a module enters its operators in the table."""

from ..table import OPERATORS
from . import (
    arithmetic,
    constants,
    functions,
    indexing,
    layers,
    norms,
    packed,
    products,
    quantised,
    recurrent,
    reductions,
    resize,
    sampling,
    scatters,
    shapes,
    signals,
    windows,
)

__all__ = [
    "OPERATORS",
    "arithmetic",
    "constants",
    "functions",
    "indexing",
    "layers",
    "norms",
    "packed",
    "products",
    "quantised",
    "recurrent",
    "reductions",
    "resize",
    "sampling",
    "scatters",
    "shapes",
    "signals",
    "windows",
]
