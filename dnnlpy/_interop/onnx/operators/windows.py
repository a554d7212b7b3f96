"""Sums of powers over windows, and the operators that undo a window's work."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ...._graph import indexing, ops
from ...._graph.graph import Value, apply, scalar
from ...._graph.resampling import AxisRule, resample_by
from ...._primitives.arrays import require_room
from ...._problems import pool
from ...._problems.resize import MAX_EXTENT, AxisTables
from ...._problems.tensor import Spec
from ...._problems.types import BOOL, F16, F64, S64
from ...._problems.window import Axis, Window
from ..table import operator
from .common import require_length, widened
from .layers import (
    SPATIAL,
    AutoPad,
    Ints,
    average_pool,
    given_padding,
    padded_to_reach,
    per_axis,
    window_of,
)


@operator("LpPool", **SPATIAL)
def lp_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel = tuple(per_axis("kernel_shape", kernel_shape, len(kernel_shape), 1, 1))
    window = window_of(x, kernel, auto_pad, pads, strides, dilations, ceil_mode)
    window = padded_to_reach(window, x, kernel) if window.ceil_mode else window
    averaging = pool.Forward("avg", kernel, window, True, ops.DEFAULT, (), False)
    return _norms(x, p, lambda each: ops.step("mul", apply(averaging, src=each), math.prod(kernel)))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return _norms(x, p, lambda each: ops.reduce(each, "sum", range(2, x.rank), keepdims=True))


def _norms(x: Value, p: int, summed: Callable[[Value], Value]) -> Value:
    """A window whose powers overflow or vanish is summed again, relative to its plane's peak."""
    if p < 1:
        raise ValueError(f"p is {p}; it must be at least 1")
    magnitudes = ops.step("abs", widened(x))
    if p == 1 or not x.size:
        return ops.cast(summed(magnitudes), x.dtype)
    least = 2.0 ** (-990 if magnitudes.dtype == F64 else -100)  # of a sum with all its digits

    def raised(base: Value, exponent: float) -> Value:
        shortcut = {2.0: "square", 0.5: "sqrt"}.get(exponent)
        return ops.step(shortcut, base) if shortcut else ops.step("power", base, exponent)

    def is_accurate(sums: Value) -> Value:
        return ops.where(ops.step("isinf", sums), scalar(0, BOOL), ops.step("ge", sums, least))

    finite = ops.where(
        ops.step("lt", magnitudes, math.inf), magnitudes, scalar(0, magnitudes.dtype)
    )
    peak = ops.step("max", ops.reduce(finite, "max", range(2, x.rank), keepdims=True), least)
    top = least ** (-1 / p)  # the peak becomes this, which leaves the most room below it
    plain = summed(raised(magnitudes, p))
    scaled = summed(raised(ops.step("mul", ops.step("div", magnitudes, peak), top), p))
    mended = ops.step("mul", ops.step("div", raised(scaled, 1 / p), top), peak)
    takes_mended = ops.where(is_accurate(plain), scalar(0, BOOL), is_accurate(scaled))
    return ops.cast(ops.where(takes_mended, mended, raised(plain, 1 / p)), x.dtype)


@operator("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """The mean square of the nearby channels is an average pooling along them."""
    if x.rank < 2 or size < 1:
        raise ValueError(f"size is {size} and the shape {x.shape}; it needs channels to sum over")

    def base_of(scaled: Value, scale: float) -> Value:
        squares = ops.step("square", scaled)
        planes = ops.reshape(squares, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
        pads = [(size - 1) // 2, 0, size // 2, 0]
        means = average_pool(planes, kernel_shape=[size, 1], count_include_pad=1, pads=pads)
        return ops.step("linear", ops.reshape(means, x.shape), alpha=alpha, beta=bias * scale**2)

    wide = widened(x)
    base = base_of(wide, 1)
    if x.dtype == F16:  # float32 holds all its squares
        return ops.step("div", x, ops.step("power", base, beta))
    # Only a window whose squares overflow takes the scaled ones, in which small numbers vanish.
    scale = 2.0 ** (-520 if x.dtype == F64 else -70)
    overflows = ops.step("isinf", base)
    base = ops.where(overflows, base_of(ops.step("mul", wide, scale), scale), base)
    root = ops.step("power", scalar(scale, wide.dtype), beta)
    root = ops.where(overflows, root, scalar(1, wide.dtype))
    quotient = ops.step("div", ops.step("mul", wide, root), ops.step("power", base, beta))
    return ops.step("mul", quotient, root, dtype=x.dtype)


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Ints = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """The indices count through the whole result. Of equal ones, the last counts."""
    rank = len(kernel_shape)
    if x.rank != rank + 2 or indices.shape != x.shape:
        raise ValueError(
            f"indices {indices.shape} and a kernel {kernel_shape} do not fit {x.shape}"
        )
    kernel = tuple(per_axis("kernel_shape", kernel_shape, rank, 1, 1))
    if not output_shape:
        steps = per_axis("strides", strides, rank, 1, 1)
        window = Window.parse(steps, given_padding(pads, rank, "NOTSET"), 1)
        axes = window.axes(x.shape[2:], kernel, transposed=True)
        output_shape = [*x.shape[:2], *(axis.dst for axis in axes)]
    shape = per_axis("output_shape", output_shape, x.rank, 0, 0)
    size = math.prod(shape)
    require_room(Spec(shape, x.dtype))
    places = ops.reshape(indices, (x.size, 1))
    places = ops.where(ops.step("lt", places, 0), scalar(size, S64), places)  # out of range too
    zeros = ops.expand(scalar(0, x.dtype), (size,))
    return ops.reshape(indexing.scatter(zeros, places, ops.reshape(x, (x.size,)), 0), shape)


@operator("Col2Im", since=18)
def columns_to_image(
    x: Value,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """Each pixel sums the taps that land on it. Which those are is decided axis by axis."""
    rank = len(image_shape)
    require_length("block_shape", block_shape, rank)
    if not rank or any(extent < 1 for extent in (*image_shape, *block_shape)):
        raise ValueError(f"blocks of {block_shape} do not fit an image of {image_shape}")
    window = Window.parse(
        per_axis("strides", strides, rank, 1, 1),
        given_padding(pads, rank, "NOTSET"),
        per_axis("dilations", dilations, rank, 1, 1),
    )
    axes = window.axes(tuple(image_shape), tuple(block_shape))
    taps, blocks = math.prod(block_shape), [axis.dst for axis in axes]
    if x.rank != 3 or x.shape[1] % taps or x.shape[2] != math.prod(blocks):
        raise ValueError(f"data of shape {x.shape} does not hold {blocks} blocks of {block_shape}")
    planes = (x.shape[0], x.shape[1] // taps)
    columns = ops.reshape(ops.for_sums(x), (*planes, *block_shape, *blocks))
    paired = ops.transpose(columns, [0, 1, *(2 + a + b for a in range(rank) for b in (0, rank))])
    columns = ops.reshape(paired, (*planes, *(axis.kernel * axis.dst for axis in axes)))
    if any(extent > MAX_EXTENT for extent in columns.shape[2:]):
        raise ValueError(f"an axis has over {MAX_EXTENT} taps in all its blocks")
    rules = {2 + a: AxisRule(axis.src, _landing_taps, (axis,)) for a, axis in enumerate(axes)}
    return ops.cast(resample_by(columns, rules), x.dtype)


def _landing_taps(axis: Axis) -> AxisTables:
    """For each pixel, every `tap * blocks + block` with `tap * dilation + block * stride` on it."""
    common = math.gcd(axis.stride, axis.dilation)
    apart = axis.stride // common  # so far apart are the taps that can share a pixel
    require_room(Spec((8, axis.src, -(-axis.kernel // apart)), F64))
    places = np.arange(axis.src)[:, None] + axis.before
    first = places // common % apart * pow(axis.dilation // common, -1, apart) % apart
    taps = first + np.arange(0, axis.kernel, apart)
    blocks, missed = np.divmod(places - taps * axis.dilation, axis.stride)
    lands = (missed == 0) & (taps < axis.kernel) & (blocks >= 0) & (blocks < axis.dst)
    return AxisTables(np.where(lands, taps * axis.dst + blocks, 0), lands.astype(F64))
