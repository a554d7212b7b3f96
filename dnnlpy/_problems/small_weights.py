"""Tells from a layer's constant bytes whether AVX2's product of bytes can take them."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import conv
from .gemm import Matmul
from .problem import SMALL_WEIGHT, Operation
from .types import S8

_LANES, _DEPTH = 8, 4  # one instruction takes so many columns, and so many weights of each
_SAMPLED_COLUMNS = 64
_MOST_LISTED = 0.3  # if more of the instructions must be repeated, 16-bit pairs are as fast
_FEW_TERMS = 48  # in a first layer with no more, widening the image takes longer than the products


def fitted_to(operation: Operation, weights: NDArray[Any]) -> Operation:
    """The operation, with what it may assume of these weights."""
    if weights.dtype != S8 or not weights.size:
        return operation
    if isinstance(operation, Matmul):
        is_small = max(-int(weights.min()), int(weights.max())) <= SMALL_WEIGHT
        return replace(operation, small_weights=is_small)
    if isinstance(operation, conv.Forward) and weights.ndim > 2:
        is_image = operation.groups == 1 and weights.shape[1] <= _DEPTH
        is_short = is_image and weights[0].size <= _FEW_TERMS
        is_faster = is_short or _share_listed(weights) <= _MOST_LISTED
        return replace(operation, prefers_bytes=is_faster)
    return operation


def _share_listed(weights: NDArray[Any]) -> float:
    """Estimates the share of a convolution's instructions that have a pair that could saturate."""
    columns = weights[:: -(-len(weights) // _SAMPLED_COLUMNS)]
    rows = np.moveaxis(columns, 1, -1).reshape(len(columns), -1).astype(np.int16)
    rows = np.pad(rows, [(0, -len(rows) % _LANES), (0, -rows.shape[1] % _DEPTH)])
    is_large = np.abs(rows[:, ::2] + rows[:, 1::2]) > 2 * SMALL_WEIGHT
    return float(is_large.reshape(len(rows) // _LANES, _LANES, -1, 2).any((1, 3)).mean())
