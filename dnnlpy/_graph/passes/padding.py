"""Folds padding with zeros, or with a zero point, into the convolution that reads it."""

from dataclasses import replace

import numpy as np

from ..._problems import conv
from ..._problems.resample import Resample
from ..evaluate import data_of
from ..graph import Graph, Value, apply
from ..match import is_bare, number
from ..rewrite import IsPrivate, rewrite


def fold_padding(graph: Graph) -> Graph:
    """Not into a pooling, whose own padding is no zero: a maximum ignores it, as a mean may."""
    return rewrite(graph, _folded)


def _folded(value: Value, _: IsPrivate) -> Value | None:
    layer = value.operation
    if not isinstance(layer, conv.Forward) or layer.transposed:
        return None
    assert value.node is not None
    zero_point = value.node.inputs.get("src_zero_point")
    zero = number(zero_point) if zero_point else 0
    widths = None if zero is None else _padding(value["src"], zero)
    if widths is None or any(widths[0] + widths[1]):
        return None
    axes = layer.window.axes(value["src"].shape[2:], value["weights"].shape[2:])
    if any(min(axis.before, axis.after) < 0 for axis in axes):
        return None
    pairs = zip(axes, widths[2:], strict=True)
    padding = tuple((axis.before + before, axis.after + after) for axis, (before, after) in pairs)
    padded = replace(layer, window=layer.window._replace(padding=padding))
    return apply(padded, **{**value.node.inputs, "src": value["src"]["src"]})


def _padding(value: Value, zero: float) -> list[tuple[int, int]] | None:
    """How many zeros a value adds before and after each axis of its source, if that is all."""
    if value.node is None or not is_bare(value, Resample):
        return None
    inputs, widths = value.node.inputs, [(0, 0)] * value.rank
    if "fill" not in inputs or number(inputs["fill"]) != zero:
        return None
    for axis in value.operation.axes:
        if f"weights{axis}" in inputs or not inputs[f"indices{axis}"].is_constant:
            return None
        picks, extent = data_of(inputs[f"indices{axis}"]).ravel(), value["src"].shape[axis]
        real = np.flatnonzero(picks >= 0)
        if not 0 < extent == len(real) == real[-1] - real[0] + 1:
            return None
        if not np.array_equal(picks[real], np.arange(extent)):
            return None
        widths[axis] = int(real[0]), len(picks) - int(real[-1]) - 1
    return widths
