"""The operators that sizes are built from. `cython/size_tape.hpp` has them in the same order."""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

LARGEST = 2**52  # the extension computes in float64, which is exact for whole numbers up to here


def _to_float32(x: float, _: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", x))[0] if abs(x) < 2**127 else x
    return rounded


# Each takes two arguments. Those that need only one ignore the second.
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_div": operator.floordiv,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "equal": lambda a, b: int(a == b),
    "floor": lambda x, _: math.floor(x),
    "float32": _to_float32,
    "sqrt": lambda x, _: math.sqrt(max(x, 0)),
}
GIVE_WHOLE_NUMBERS = frozenset(["less", "equal", "floor"])
GIVE_REALS = frozenset(["div", "float32", "sqrt"])
