"""Checks of the arguments that SciPy's filters share."""

import math
import reprlib
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._problems import arguments
from .._problems.filter import FilterAxis

_MODES = {name: name for name in ("reflect", "constant", "nearest", "mirror", "wrap")}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}


class FilterArgumentError(ValueError, RuntimeError):
    """A wrong argument for which SciPy raises a `RuntimeError`. Programs may catch either."""


def one_axis(axis: Any, rank: int) -> int:
    return normalize_axis_index(arguments.integer("axis", axis), rank)


def chosen_axes(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    chosen = [one_axis(axis, rank) for axis in (axes if np.iterable(axes) else [axes])]
    if len(set(chosen)) != len(chosen):
        raise ValueError(f"axes must be unique, not {axes}")
    return chosen


def for_each_axis(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, str) or not np.iterable(value):
        return [value] * count
    values = list(value)
    if len(values) != count:
        raise FilterArgumentError(f"{name} has {len(values)} values, but there are {count} axes")
    return values


def one_mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        listed = ", ".join(map(repr, _MODES))
        raise FilterArgumentError(f"mode must be one of {listed}, not {reprlib.repr(mode)}")
    return _MODES[mode]


def modes_for(mode: Any, count: int) -> list[str]:
    return [one_mode(each) for each in for_each_axis("mode", mode, count)]


def fill_value(cval: Any) -> float:
    if cval != cval:
        return math.nan
    number = arguments.real("cval", bool(cval) if isinstance(cval, np.bool_) else cval)
    return number + 0.0  # a cache cannot tell -0.0 from 0.0, so both are 0.0


def window(axis: int, size: int, mode: str, origin: Any = 0, flipped: bool = False) -> FilterAxis:
    """A positive `origin` moves the window towards lower indices, unless it is `flipped`."""
    arguments.integer("the length of the window", size, 1, arguments.MAX_TAPS)
    before = size // 2 + arguments.integer("origin", origin)
    if not 0 <= before < size:
        raise ValueError(
            f"invalid origin {origin}: for a window of {size} it must be from {-(size // 2)} to "
            f"{(size - 1) // 2}"
        )
    return FilterAxis(axis, size, size - 1 - before if flipped else before, mode)
