"""A chain of convolutions, one whole layer at a time."""

from collections.abc import Mapping

import numpy as np

from .._problems.chain import ConvChainProblem
from .conv import convolve
from .rounding import Array


def convolve_in_turn(problem: ConvChainProblem, arrays: Mapping[str, Array]) -> None:
    src = arrays["src"]
    for i, layer in enumerate(problem.layers):
        own = problem.arrays_of(i, arrays) | {"src": src}
        if "dst" not in own:
            result = problem.result_of(i)
            own["dst"] = np.empty(result.shape, result.dtype)
        convolve(layer, own)
        src = own["dst"]
