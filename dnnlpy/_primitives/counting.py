"""Keeps a convolution exact if its weights are all -1, 0 or 1, as those that count pixels are.

Winograd's transforms round even small integers, so a kernel of ones on a mask would give noise
where it should give 0.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems import conv
from .._problems.problem import Operation


def only_counts(weights: NDArray[Any]) -> bool:
    """Whether all the weights are -1, 0 or 1."""
    # Trained weights fail on their first few, and the rest are then never read.
    parts = (weights.flat[:64], weights)
    return all(np.all((part == 0) | (part == 1) | (part == -1)) for part in parts)


def exact_if_counting(operation: Operation, weights: NDArray[Any]) -> Operation:
    """The operation with `algorithm="direct"`, if it left that open and `only_counts` holds."""
    if not isinstance(operation, conv.Forward) or operation.algorithm in ("direct", "winograd"):
        return operation
    return replace(operation, algorithm="direct") if only_counts(weights) else operation
