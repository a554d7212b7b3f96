"""Determinants, in float64."""

from collections.abc import Mapping

import numpy as np

from .._problems.determinant import Determinant
from .rounding import Array, round_to


def determinant(problem: Determinant, arrays: Mapping[str, Array]) -> None:
    dst = arrays["dst"]
    dst[...] = round_to(np.linalg.det(arrays["src"].astype(np.float64)), dst.dtype)
