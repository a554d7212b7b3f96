"""Operators that read images at computed coordinates: grids, regions and deformed windows."""

import math
from typing import Literal

import numpy as np

from ...._graph import ops, sampling
from ...._graph.graph import Value, apply, from_sizes, scalar
from ...._primitives.arrays import require_room
from ...._problems import conv
from ...._problems.sample import MAX_AXES, MAX_DENSE_SAMPLES, Mode, Sample
from ...._problems.tensor import Spec
from ...._problems.types import F64, FLOATS, S64
from ...._problems.window import Window
from ..table import Array, operator
from .common import require_length, unrounded, widened
from .layers import Ints, kernel_of, window_of

_MODES: dict[str, Mode] = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}


@operator("GridSample", since=16, limits=f"1 to {MAX_AXES} spatial axes")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: Literal[0, 1] = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    image = x if x.dtype in FLOATS else widened(x)
    kind = _MODES[mode.removeprefix("bi")]
    result = sampling.grid_sample(image, grid, kind, padding_mode, bool(align_corners))
    return ops.cast(result, x.dtype)


@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: list[int], *, align_corners: Literal[0, 1] = 0) -> Value:
    """ONNX's own function for it fails on a batch of one."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1) or any(n < 0 for n in size):
        raise ValueError(f"theta of shape {theta.shape} does not fit a size of {size}")
    require_room(Spec((size[0], *size[2:], rank), F64))
    wide = unrounded(theta)
    *slopes, grid = (
        ops.reshape(ops.cut(wide, 2, slice(i, i + 1)), (size[0], *[1] * rank, rank))
        for i in range(rank + 1)
    )
    for axis, (extent, slope) in enumerate(zip(size[2:], reversed(slopes), strict=True)):
        shape = (extent, *[1] * (rank - axis))
        places = from_sizes(shape, wide.dtype, _pixel_centres, extent, align_corners)
        grid = ops.step("add", ops.step("mul", slope, places), grid)
    return ops.cast(grid, theta.dtype)


def _pixel_centres(extent: int, align_corners: int) -> Array:
    """From -1 to 1. An only pixel that is both corners lies at 1, as in ONNX Runtime."""
    reach = 1 if align_corners else 1 - 1 / max(extent, 1)
    return np.linspace(reach, -reach, extent)[::-1]


@operator("RoiAlign", since=10, limits=f"`sampling_ratio` is at most {MAX_DENSE_SAMPLES}")
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    version: int,
) -> Value:
    pooled = [output_height, output_width]
    _require_regions(x, rois, 4, pooled)
    if not 0 <= sampling_ratio <= MAX_DENSE_SAMPLES:
        raise ValueError(f"sampling_ratio is {sampling_ratio}; it must be 0 to {MAX_DENSE_SAMPLES}")
    is_shifted = version >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = ops.step("mul", unrounded(rois), spatial_scale)
    corners = ops.step("sub", corners, 0.5) if is_shifted else corners
    bins: dict[str, Value] = {}
    for axis, parts in enumerate(pooled):
        start, end = _ends(corners, axis)
        length = ops.step("sub", end, start)
        span = ops.step("div", length if is_shifted else ops.step("max", length, 1), parts)
        shifts = ops.step("mul", span, _bin_numbers(pooled, axis, 0, span))
        count = scalar(sampling_ratio, span.dtype) if sampling_ratio else ops.step("ceil", span)
        bins |= _bins(axis, ops.step("add", shifts, start), span, count)
    operation = Sample("linear", "margin", pooling="max" if mode == "max" else "mean")
    return apply(operation, src=x, images=_checked_images(batch_indices, x), **bins)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    require_length("pooled_shape", pooled_shape, 2)
    _require_regions(x, rois, 5, pooled_shape)
    corners = _rounded(ops.step("mul", unrounded(ops.cut(rois, 1, slice(1, 5))), spatial_scale))
    bins: dict[str, Value] = {}
    for axis, parts in enumerate(pooled_shape):
        start, end = _ends(corners, axis)
        length = ops.step("max", ops.step("add", ops.step("sub", end, start), 1), 1)
        span = ops.step("div", length, parts)
        edges = []
        for first, rounding in enumerate(("floor", "ceil")):
            edge = ops.step("mul", span, _bin_numbers(pooled_shape, axis, first, span))
            edge = ops.step("max", ops.step("add", ops.step(rounding, edge), start), 0)
            edges.append(
                ops.step("min", edge, ops.cast(scalar(x.shape[2 + axis], S64), edge.dtype))
            )
        pixels = ops.step("sub", edges[1], edges[0])
        bins |= _bins(axis, ops.step("sub", edges[0], 0.5), pixels, pixels)
    images = ops.cast(ops.reshape(ops.cut(rois, 1, slice(1)), rois.shape[:1]), S64)
    operation = Sample("nearest", "margin", pooling="max")
    return apply(operation, src=x, images=_checked_images(images, x), **bins)


def _require_regions(x: Value, rois: Value, columns: int, pooled: list[int]) -> None:
    if x.rank != 4 or rois.rank != 2 or rois.shape[1] != columns:
        raise ValueError(
            f"X has shape {x.shape} and rois {rois.shape}; they must be 4D, and (rois, {columns})"
        )
    if min(pooled) < 1:
        raise ValueError(f"a region is pooled to {pooled}; each must be at least 1")


def _ends(corners: Value, axis: int) -> list[Value]:
    """Of each region along a spatial axis. A region's corners are x1, y1, x2 and y2."""
    columns = (ops.cut(corners, 1, slice(i, i + 1)) for i in (1 - axis, 3 - axis))
    return [ops.reshape(column, (corners.shape[0], 1, 1, 1)) for column in columns]


def _bin_numbers(pooled: list[int], axis: int, first: int, like: Value) -> Value:
    numbers = ops.arange(pooled[axis], first, dtype=like.dtype)
    return ops.reshape(numbers, (pooled[0], 1) if axis == 0 else (1, pooled[1]))


def _bins(axis: int, starts: Value, spans: Value, counts: Value) -> dict[str, Value]:
    return {f"coordinates{axis}": starts, f"spans{axis}": spans, f"counts{axis}": counts}


def _rounded(x: Value) -> Value:
    """Ties go away from 0."""
    whole = ops.step("trunc", x)
    return ops.step("add", whole, ops.step("trunc", ops.step("mul", ops.step("sub", x, whole), 2)))


def _checked_images(indices: Value, x: Value) -> Value:
    """The same indices, through a gather, which raises if one is out of range."""
    return ops.gather(ops.arange(x.shape[0]), indices, 0, negative=False)


@operator("DeformConv", since=19, limits="1 to 3 spatial axes")
def deformable_convolution(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """Each tap of each window is sampled. A convolution over the list of taps then sums them."""
    kernel = kernel_of(w, kernel_shape, group)
    axes = window_of(x, kernel, "NOTSET", pads, strides, dilations).axes(x.shape[2:], kernel)
    batch, rank, taps = x.shape[0], len(kernel), math.prod(kernel)
    extents = [axis.dst for axis in axes]
    for name, given, per_tap in (("offset", offset, rank), ("mask", mask, 1)):
        wanted = (batch, offset_group * taps * per_tap, *extents)
        if given and given.shape != wanted:
            raise ValueError(f"{name} has shape {given.shape}; it must be {wanted}")
    points = (batch, offset_group, taps, math.prod(extents))
    offsets = ops.reshape(unrounded(offset), (*points[:3], rank, *extents))
    inputs = {"scales": ops.reshape(mask, points)} if mask else {}
    for i, axis in enumerate(axes):
        shape = (taps, 1, *(extent if a == i else 1 for a, extent in enumerate(extents)))
        geometry = axis.dst, axis.stride, axis.dilation, axis.before
        places = from_sizes(shape, offsets.dtype, _tap_places, kernel, i, *geometry)
        moved = ops.step("add", ops.cut(offsets, 3, slice(i, i + 1)), places)
        inputs[f"coordinates{i}"] = ops.reshape(moved, points)
    samples = apply(Sample("linear", "zeros"), src=unrounded(x), **inputs)
    layer = conv.Forward(Window.parse(1, 0, 1), group, False, ops.DEFAULT, (), "direct")
    weights = ops.reshape(unrounded(w), (*w.shape[:2], taps, 1))
    sums = apply(layer, src=samples, weights=weights, **({"bias": unrounded(b)} if b else {}))
    return ops.cast(ops.reshape(sums, (batch, w.shape[0], *extents)), x.dtype)


def _tap_places(
    kernel: tuple[int, ...], axis: int, windows: int, stride: int, dilation: int, before: int
) -> Array:
    """Along one axis, for each tap and each window, before they are moved."""
    taps = np.indices(kernel)[axis].reshape(-1, 1)
    return np.asarray(taps * float(dilation) + np.arange(windows) * float(stride) - before)
