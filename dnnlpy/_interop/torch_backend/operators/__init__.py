"""The table of the ATen operators that are lowered. Each module enters one kind of them."""

from . import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    indexing,
    layers,
    losses,
    norms,
    recurrent,
    reductions,
    resize,
    shapes,
)
from .common import OPERATORS, Expected

__all__ = ["OPERATORS", "Expected"]
