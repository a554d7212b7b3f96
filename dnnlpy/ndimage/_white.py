"""Rounds a blur's weights to float32 so that no result of a float image passes its white.

The kernels clamp the blur of an integer image to its type's range, but a float has no such range.
They add a float's taps in order, and each of those roundings is monotonic. So if a pass keeps a
white window at or below white, it does that for every darker window too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._problems.filter import FilterAxis
from .._problems.types import F32, F64

_WHITES = np.array([1.0, 255.0, 65535.0])
_FACTORS = 1 - np.arange(32) * 2.0**-24  # to try in turn; one of the first few usually serves
_MAX_TAPS = 4096  # the trial is a loop over them


def within_white(weights: NDArray[Any], axes: Sequence[FilterAxis]) -> NDArray[Any]:
    """`weights` holds those of one axis after those of another."""
    starts = np.cumsum([axis.size for axis in axes[:-1]], dtype=int)
    return np.concatenate([_lowered(each) for each in np.split(weights, starts)])


def _lowered(weights: NDArray[Any]) -> NDArray[Any]:
    if len(weights) > _MAX_TAPS:
        return weights.astype(F32)
    candidates = np.outer(weights, _FACTORS).astype(F32)
    totals = np.zeros((len(_FACTORS), len(_WHITES)), F32)
    for tap in candidates.astype(F64):
        totals = (totals + tap[:, None] * _WHITES).astype(F32)  # as a fused multiply-add rounds
    return np.array(candidates[:, np.argmax((totals <= _WHITES).all(axis=1))])
