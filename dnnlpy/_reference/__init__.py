"""The reference: every problem in NumPy, summed in float64 and rounded once."""

from collections.abc import Mapping
from typing import assert_never

import numpy as np

from .._problems.problem import Conv, Gemm, Pool, Problem, WeightGradient
from . import conv, gemm, pool
from .rounding import Array

__all__ = ["run"]


def run(problem: Problem, arrays: Mapping[str, Array]) -> None:
    """Solves a problem, writing its results into the arrays that its docstring names."""
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        match problem:
            case Conv():
                conv.convolve(problem, arrays)
            case WeightGradient():
                conv.weight_gradient(problem, arrays)
            case Gemm():
                gemm.multiply(problem, arrays)
            case Pool():
                pool.pool(problem, arrays)
            case _:
                assert_never(problem)
