"""The taps of a sample, from its coordinates: for one point, or for a vector of points.

Every index is bounded as an integer, so no coordinate can lead outside the source.
"""

import functools
import itertools
import math
from typing import NamedTuple

from .._problems.sample import CUBIC_A, Sample
from ..ir import _dsl as ir

MAX_UNROLLED_TAPS = 16
TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}
_INTEGERS = {ir.Scalar.S32: "int", ir.Scalar.S64: "long"}


class Tap(NamedTuple):
    offset: ir.Expr
    weight: ir.Expr
    is_real: ir.Expr  # whether it reads an element, and not a zero


def axis_taps(
    k: ir.Builder, problem: Sample, x: ir.Expr, extent: ir.Expr, stride: ir.Expr, real: ir.Scalar
) -> list[Tap]:
    """Offsets have the type of `extent`, and weights are `real`. Reflection takes no vectors."""
    length = k.let("length", ir.cast(extent, x.type.scalar))
    if problem.units == "centres":
        x = (x + 1) * 0.5 * (length - 1)
    elif problem.units == "edges":
        x = ((x + 1) * length - 1) * 0.5
    x = k.let("x", x)
    is_near = (x >= -1) & (x <= length) if problem.padding == "margin" else ir.TRUE
    period = k.let("period", ir.maximum(2 * (extent - int(problem.units == "centres")), 1))
    if problem.padding == "reflection":
        x = _within_period(k, x, ir.cast(period, x.type.scalar))
    else:
        reach = 3 if problem.padding == "zeros" or problem.mode == "cubic" else 0
        x = clamped(k, x, -reach, length + (reach - 1))
    whole = k.let("whole", ir.call("rint" if problem.mode == "nearest" else "floor", x))
    base = k.let("base", _as_integer(whole, extent.type.scalar))
    fraction = k.let("fraction", ir.cast(x - whole, real))
    taps = []
    for shift, weight in _weights(problem.mode, fraction).items():
        place = k.let("place", base + shift)
        if problem.padding == "reflection":
            place = k.let("place", (place + 4 * period) % period)
            mirror = period - int(problem.units != "centres") - place
            place = ir.select(place < extent, place, mirror)
        index = k.let("index", bounded(place, extent - 1))
        is_real = ir.equal(index, place) if problem.padding == "zeros" else is_near
        offset = k.let("offset", index * stride)
        taps.append(Tap(offset, k.let("weight", weight), k.let("is_real", is_real)))
    return taps


def combined_taps(k: ir.Builder, axes: list[list[Tap]]) -> list[Tap]:
    """One for each choice of a tap on every axis."""
    taps = []
    for chosen in itertools.product(*axes):
        offsets, weights, are_real = zip(*chosen, strict=True)
        offset = k.let("offset", functools.reduce(ir.Expr.__add__, offsets))
        weight = k.let("weight", functools.reduce(ir.Expr.__mul__, weights))
        taps.append(Tap(offset, weight, k.let("is_real", ir.all_of(are_real))))
    return taps


def clamped(k: ir.Builder, x: ir.Expr, low: int, high: ir.Expr) -> ir.Expr:
    """NaN gives `low`."""
    x = k.let("x", x)
    above = k.let("above", ir.select(x > low, x, low))
    return k.let("clamped", ir.select(above < high, above, high))


def bounded(index: ir.Expr, last: ir.Expr) -> ir.Expr:
    return ir.minimum(ir.maximum(index, 0), last)


def _as_integer(whole: ir.Expr, scalar: ir.Scalar) -> ir.Expr:
    """It is known to fit. `ir.cast` would round and saturate, which is slow."""
    lanes = whole.type.lanes
    name = f"convert_{_INTEGERS[scalar]}{lanes if lanes > 1 else ''}"
    return ir.call(name, whole, returns=ir.Type(scalar, lanes))


def _weights(mode: str, t: ir.Expr) -> dict[int, ir.Expr]:
    """By each tap's distance from the pixel at or before the sample."""
    if mode != "cubic":
        return {0: ir.Const(1, t.type)} if mode == "nearest" else {0: 1 - t, 1: t}
    u = 1 - t
    near, far = (((CUBIC_A + 2) * d - (CUBIC_A + 3)) * d * d + 1 for d in (t, u))
    return {-1: CUBIC_A * t * u * u, 0: near, 1: far, 2: CUBIC_A * u * t * t}


def _within_period(k: ir.Builder, x: ir.Expr, period: ir.Expr) -> ir.Expr:
    reduced = k.mutable("reduced", x)
    with k.when(~(ir.call("fabs", x) < period)):
        k.assign(reduced, ir.select(ir.call("fabs", x) < math.inf, ir.call("fmod", x, period), 0))
    return k.let("x", reduced)
