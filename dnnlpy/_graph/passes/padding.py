"""Folds padding into the layer that reads it, so that no padded copy is made."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..._problems import conv, pool
from ..._problems.resample import Resample
from ..._problems.window import PADDING_MODES, Axis, source_indices
from .. import ops
from ..evaluate import data_of
from ..graph import Graph, Value, apply
from ..match import is_bare, number
from ..rewrite import IsPrivate, rewrite

_Widths = list[tuple[int, int]]  # before and after each spatial axis
# A layer's name for each of NumPy's modes.
_MODES = {"constant": "zeros", "edge": "replicate", "wrap": "circular", "reflect": "reflect"}


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _folded)


def _folded(value: Value, _: IsPrivate) -> Value | None:
    layer = value.operation
    if not isinstance(layer, conv.Forward | pool.Forward) or not is_bare(value["src"], Resample):
        return None
    assert value.node is not None
    padded = value["src"]
    if isinstance(layer, conv.Forward):
        if layer.transposed:
            return None
        axes = layer.window.axes(padded.shape[2:], value["weights"].shape[2:])
    else:
        if layer.return_indices or layer.window.ceil_mode:  # both depend on where the source ends
            return None
        axes = layer.window.axes(padded.shape[2:], layer.kernel)
    for mode in _modes_to_try(value, axes):
        if (widths := _widths(padded, mode)) is not None:
            pairs = zip(axes, widths, strict=True)
            padding = tuple((a.before + before, a.after + after) for a, (before, after) in pairs)
            window = layer.window._replace(padding=padding, padding_mode=mode)
            inputs = {**value.node.inputs, "src": padded["src"]}
            return apply(replace(layer, window=window), **inputs)
    return None


def _modes_to_try(value: Value, axes: tuple[Axis, ...]) -> tuple[str, ...]:
    """The modes in which the layer could take over the padding of its source."""
    padded = value["src"]
    assert value.node is not None
    assert padded.node is not None
    own = [width for axis in axes for width in (axis.before, axis.after)]
    if "fill" not in padded.node.inputs:
        return () if any(own) else PADDING_MODES[1:]
    # A pooling does not pad with zeros: a maximum ignores its padding, and a mean may too.
    if isinstance(value.operation, pool.Forward) or any(width < 0 for width in own):
        return ()
    zero_point = value.node.inputs.get("src_zero_point")
    zero = number(zero_point) if zero_point else 0
    is_zero = zero is not None and number(padded["fill"]) == zero
    return ("zeros",) if is_zero and value.operation.window.mode_for(axes) == "zeros" else ()


def _widths(padded: Value, mode: str) -> _Widths | None:
    """How much padding of that mode a value adds to its source, if that is all it does."""
    assert padded.node is not None
    inputs = padded.node.inputs
    widths = [(0, 0)] * padded.rank
    for axis in padded.operation.axes:
        table = inputs[f"indices{axis}"]
        if axis < 2 or f"weights{axis}" in inputs:
            return None
        if (step := table.table) and step.function is ops.padded_places:
            extent, before, after, own_mode = step.arguments
            if _MODES.get(own_mode) != mode or not extent:
                return None
            widths[axis] = before, after
            continue
        if not table.is_constant:
            return None
        picks = data_of(table).ravel()
        extent = padded["src"].shape[axis]
        before = _padding_before(picks, extent, mode)
        if before is None:
            return None
        widths[axis] = before, len(picks) - before - extent
    return widths[2:]


def _padding_before(picks: NDArray[np.int64], extent: int, mode: str) -> int | None:
    """The padding before the axis, if these indices pad it in that mode. -1 means the fill."""
    if not 0 < extent <= len(picks):
        return None
    starts = (picks[: len(picks) - extent + 1] == 0) & (picks[extent - 1 :] == extent - 1)
    # A table that pads has its source at one of the first two such places.
    for before in np.flatnonzero(starts)[:2].tolist():
        places = np.arange(len(picks)) - before
        if mode == "zeros":
            expected = np.where((places >= 0) & (places < extent), places, -1)
        else:
            expected = source_indices(places, extent, mode)
        if np.array_equal(picks, expected):
            return int(before)
    return None
