"""Folds nearest upsampling by two into the convolution of three taps that reads it.

Of three neighbours in the upsampled array, two are the same element. So each phase of the result
is a convolution of the small array with two taps, and in 2D takes 4 products in place of 9.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import _sizes as sizes
from ..._problems import conv
from ..._problems.resample import Resample
from ..._problems.types import BF16, F16, F32
from .. import ops
from ..evaluate import data_of
from ..graph import Graph, Value, apply
from ..match import holds_for, is_bare
from ..rewrite import IsPrivate, rewrite
from ..tables import repeated_places

# The phases together have more weights than the layer, so each weight must meet enough pixels.
_FEWEST_PIXELS = 1024


def fold_upsampling(graph: Graph) -> Graph:
    """Adding weights together rounds them, so layers that must be exact are left alone."""
    return rewrite(graph, _folded)


def _folded(value: Value, is_private: IsPrivate) -> Value | None:
    layer = value.operation
    if not isinstance(layer, conv.Forward) or layer.transposed:
        return None
    if layer.algorithm in ("direct", "winograd") or value["src"].dtype not in (F32, F16, BF16):
        return None
    assert value.node is not None
    large, weights = value["src"], value["weights"]
    if not value.node.inputs.keys() <= {"src", "weights", "bias"} or value.rank > 4:
        return None
    if not (weights.is_constant and weights.dtype == F32 and is_private(large)):
        return None
    if not is_bare(large, Resample):
        return None
    axes = layer.window.axes(large.shape[2:], weights.shape[2:])
    if any(axis[2:] != (3, 1, 1, 1, 1) for axis in axes):  # kernel, stride, dilation and padding
        return None
    if layer.window.padding_mode != "zeros":
        return None
    small = large["src"]
    if sizes.typical(small.shape[0] * math.prod(small.shape[2:])) < _FEWEST_PIXELS:
        return None
    if not (_doubles(large) and np.isfinite(data_of(weights)).all()):
        return None
    interleaved = _phases(value, weights, ())
    channels_last = ops.reshape(interleaved, (value.shape[0], *value.shape[2:], value.shape[1]))
    return ops.transpose(channels_last, [0, -1, *range(1, value.rank - 1)])


def _doubles(value: Value) -> bool:
    """Whether it repeats each element twice along every spatial axis, and does nothing else."""
    assert value.node is not None
    tables = {
        f"indices{axis}": extent for axis, extent in enumerate(value["src"].shape) if axis > 1
    }
    if value.node.inputs.keys() != {"src", *tables}:
        return False
    return all(_is_doubling(value[name], extent) for name, extent in tables.items())


def _is_doubling(picks: Value, extent: int) -> bool:
    if picks.table and picks.table.function is repeated_places:
        return sizes.are_same(picks.table.arguments, (2 * extent, 2))
    is_twice_as_long = sizes.typical(picks.size) == 2 * sizes.typical(extent)
    return is_twice_as_long and holds_for(picks, _repeats_each_twice, extent)


def _repeats_each_twice(picks: NDArray[Any], extent: int) -> bool:
    return np.array_equal(picks.ravel(), np.arange(2 * extent) // 2)


def _phases(value: Value, weights: Value, paddings: tuple[tuple[int, int], ...]) -> Value:
    """Part of the result, channels last, with an axis for the phase after each spatial axis.

    `paddings` has chosen the phase of the first spatial axes: (1, 0) is even and (0, 1) is odd.
    Both phases of each remaining axis are computed.
    """
    assert value.node is not None
    axis, small = 2 + len(paddings), value["src"]["src"]
    if axis == value.rank:
        layer = replace(value.operation, window=value.operation.window._replace(padding=paddings))
        phase = apply(layer, **{**value.node.inputs, "src": small, "weights": weights})
        spread = [n for extent in small.shape[2:] for n in (extent, 1)]
        channels_last = ops.transpose(phase, [0, *range(2, value.rank), 1])
        return ops.reshape(channels_last, (small.shape[0], *spread, value.shape[1]))
    left, middle, right = (ops.cut(weights, axis, slice(i, i + 1)) for i in range(3))
    even = ops.concat([left, ops.step("add", middle, right)], axis)
    odd = ops.concat([ops.step("add", left, middle), right], axis)
    parts = [_phases(value, even, (*paddings, (1, 0))), _phases(value, odd, (*paddings, (0, 1)))]
    return ops.concat(parts, 2 * axis - 2)
