"""Dynamic quantisation. Its roundings to float32 are part of its definition."""

from collections.abc import Mapping

import numpy as np

from .._problems.quantize import QuantizeProblem
from .._problems.types import F64, U8
from .rounding import Array, round_to


def quantize(problem: QuantizeProblem, arrays: Mapping[str, Array]) -> None:
    x = arrays["src"]
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.float32(1) if low == high else (high - low) / np.float32(255)
    zero_point = round_to((-low / scale).astype(F64), U8)
    arrays["dst"][...] = round_to(np.rint(x / scale).astype(F64) + zero_point, U8)
    arrays["scale"][...] = scale
    arrays["zero_point"][...] = arrays["wide_zero_point"][...] = zero_point
