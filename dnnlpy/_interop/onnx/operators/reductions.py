"""Reductions and cumulative sums."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...._graph import norms, ops
from ...._graph.graph import Value, apply, scalar
from ...._problems.reduce import Scan
from ...._problems.types import BOOL, FLOATS, S64, U64
from ..table import Translator, operator
from .common import flipped, scaled_for_squares, widened

Axes = tuple[int, ...]
Reducer = Callable[[Value, Axes, bool], Value]  # of the data, its axes and keepdims


def _reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Enters an operator with the attributes that all reductions share."""

    def enter(reducer: Reducer) -> Reducer:
        @operator(name)
        def translate(
            x: Value,
            axes: list[int] | None = None,
            *,
            keepdims: Literal[0, 1] = 1,
            noop_with_empty_axes: Literal[0, 1] = 0,
        ) -> Value:
            chosen = axes or range(0 if noop_with_empty_axes else x.rank)
            distinct = {normalize_axis_index(axis, x.rank) for axis in chosen}
            return ops.cast(reducer(x, tuple(sorted(distinct)), bool(keepdims)), x.dtype)

        return reducer

    return enter


def _reduce(x: Value, kind: str, axes: Axes, keepdims: bool) -> Value:
    x = ops.for_sums(x) if kind in ("sum", "prod") else x
    return ops.reduce(x, kind, axes, keepdims) if axes else x


def _extreme(x: Value, kind: str, axes: Axes, keepdims: bool) -> Value:
    """The maximum of no elements is the type's lowest value, and their minimum its highest."""
    result = _reduce(x, kind, axes, keepdims)
    if x.size:
        return result
    if x.dtype in FLOATS:
        limits: tuple[float, float] = (-math.inf, math.inf)
    else:
        limits = (0, 1) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return ops.expand(scalar(limits[kind == "min"], x.dtype), result.shape)


@_reduction("ReduceSum")
def _sum(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _reduce(x, "sum", axes, keepdims)


@_reduction("ReduceProd")
def _product(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _reduce(x, "prod", axes, keepdims)


@_reduction("ReduceMax")
def _maximum(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _extreme(x, "max", axes, keepdims)


@_reduction("ReduceMin")
def _minimum(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _extreme(x, "min", axes, keepdims)


@_reduction("ReduceMean")
def _mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    if x.dtype in FLOATS:
        return _reduce(x, "mean", axes, keepdims)
    total = ops.cast(_sum(x, axes, keepdims), U64 if x.dtype.kind == "u" else S64)
    return ops.step("div", total, math.prod(x.shape[axis] for axis in axes))


@_reduction("ReduceL1")
def _l1(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _sum(ops.step("abs", x), axes, keepdims)


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Value, axes: Axes, keepdims: bool) -> Value:
    return _sum(ops.step("square", widened(x) if x.dtype in FLOATS else x), axes, keepdims)


@_reduction("ReduceL2")
def _l2(x: Value, axes: Axes, keepdims: bool) -> Value:
    scaled, factor = scaled_for_squares(x, axes)
    norm = norms.vector_norm(scaled, 2, axes, keepdims)
    return ops.step("div", norm, ops.reshape(factor, norm.shape)) if factor else norm


@_reduction("ReduceLogSum")
def _log_sum(x: Value, axes: Axes, keepdims: bool) -> Value:
    scaled, factor = scaled_for_squares(x, axes)  # the sum cannot overflow then either
    result = ops.step("log", _sum(scaled, axes, keepdims))
    if factor is None:
        return result
    return ops.step("sub", result, ops.step("log", ops.reshape(factor, result.shape)))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Value, axes: Axes, keepdims: bool) -> Value:
    return norms.logsumexp(widened(x), axes, keepdims) if x.size else _log_sum(x, axes, keepdims)


def _place_of(kind: str) -> Translator:
    def translate(
        x: Value,
        *,
        axis: int = 0,
        keepdims: Literal[0, 1] = 1,
        select_last_index: Literal[0, 1] = 0,
    ) -> Value:
        if not select_last_index:
            return ops.reduce(x, kind, [axis], bool(keepdims))
        from_end = ops.reduce(flipped(x, axis), kind, [axis], bool(keepdims))
        return ops.step("sub", scalar(x.shape[axis] - 1, S64), from_end)

    return translate


operator("ArgMax")(_place_of("argmax"))
operator("ArgMin")(_place_of("argmin"))


def _cumulative(kind: str, start: int) -> Translator:
    def translate(
        x: Value, axis: int, *, exclusive: Literal[0, 1] = 0, reverse: Literal[0, 1] = 0
    ) -> Value:
        axis = normalize_axis_index(int(axis), x.rank)
        x = flipped(x, axis) if reverse else x
        if exclusive and x.size:
            widths = [(1, -1) if each == axis else (0, 0) for each in range(x.rank)]
            x = ops.pad(x, widths, scalar(start, x.dtype))
        totals = ops.cast(apply(Scan(axis, kind), src=ops.for_sums(x)), x.dtype)
        return flipped(totals, axis) if reverse else totals

    return translate


operator("CumSum")(_cumulative("sum", 0))
operator("CumProd")(_cumulative("prod", 1))


@operator("LogCumSumExp")
def log_cumulative_sum(x: Value, *, axis: int = 0) -> Value:
    return apply(Scan(normalize_axis_index(axis, x.rank), "logsumexp"), src=x)
