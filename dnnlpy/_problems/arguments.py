"""Checks of single arguments, and the limits that they are held to."""

import math
import numbers
import operator
import reprlib
from typing import Any

import numpy as np

from .. import _sizes as sizes

MAX_TAPS = 2**28
MAX_DILATION = 2**31
MAX_PADDING = 2**40  # and the most for an axis, or for the span of a dilated kernel
MAX_GROUPS = 2**31
MAX_BATCH_AXES = 32
MAX_POST_OPS = 32
MAX_ZERO_POINT = 2**14  # so that a byte less its zero point fits 16 bits

Ints = int | tuple[int, ...]


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}")
    if number < low:
        raise ValueError(f"{name} must be at least {low}, not {number}")
    if number > high:
        raise ValueError(f"{name} is {number}, over the limit of {high}")
    return number


def integers(name: str, value: Any, low: float, high: float = math.inf) -> Ints:
    if is_sequence(value):
        return tuple(integer(name, item, low, high) for item in value)
    return integer(name, value, low, high)


def shape(name: str, value: Any) -> tuple[int, ...]:
    """Its extents may be free."""
    extents = value if is_sequence(value) else (value,)
    return tuple(n if sizes.is_free(n) and n >= 0 else integer(name, n, 0) for n in extents)


def real(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, float | int | numbers.Real):  # the last is slow to test
        raise TypeError(f"{name} must be a real number, not {reprlib.repr(value)}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} is {reprlib.repr(value)}, which no float holds") from None
    if math.isnan(number):
        raise ValueError(f"{name} must be a number, not nan")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, not {reprlib.repr(value)}")
    return value
