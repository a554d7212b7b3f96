"""Keeps a convolution exact where its weights only count.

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
    """Whether all of them are -1, 0 or 1."""
    # Trained weights fail on their first few, and the rest are then never read.
    parts = (weights.flat[:64], weights)
    return all(np.all((part == 0) | (part == 1) | (part == -1)) for part in parts)


def exact_if_counting(operation: Operation, weights: NDArray[Any]) -> Operation:
    """With the direct sum, if the operation leaves the choice open and its weights only count."""
    if not isinstance(operation, conv.Forward) or operation.algorithm in ("direct", "winograd"):
        return operation
    return replace(operation, algorithm="direct") if only_counts(weights) else operation
