"""Resize, and Upsample, which came before it."""

import math
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .... import _sizes
from ...._graph import ops
from ...._graph.graph import Value, scalar
from ...._graph.resampling import AxisRule, repeating_rule, resample_by
from ...._primitives.arrays import require_room
from ...._problems.resize import AxisTables, filter_taps, onnx_tables
from ...._problems.tensor import Spec
from ...._problems.types import F32, F64, FLOATS
from ..table import operator
from .common import require_length, widened

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", ""]
AspectPolicy = Literal["stretch", "not_larger", "not_smaller"]
# The new extent of an axis, and its scale unless the node gives that extent as a size.
Resized = tuple[int, float | None]

# The coordinates and roundings with which upsampling by a whole number repeats each element.
_REPEATING = (
    ("asymmetric", "floor"),
    ("asymmetric", ""),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
)
_ANTIALIAS_ARRAYS = 48  # of the source's length, while the tables of a shrinking axis are made


@operator("Resize", since=10)
def resize(
    x: Value,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: Literal[0, 1] = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Literal[0, 1] = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    version: int,
) -> Value:
    if version < 11:  # the second input was the scales, and coordinates were as in Upsample
        roi, scales, coordinate_transformation_mode, nearest_mode = None, roi, "asymmetric", ""
    chosen = normalize_axis_tuple(axes or range(x.rank), x.rank)
    extents = [x.shape[axis] for axis in chosen]
    if scales and not sizes:
        resized = _by_scales(extents, scales)
    elif sizes and not scales:
        resized = _by_sizes(extents, sizes, keep_aspect_ratio_policy)
    else:
        raise ValueError("it must have either scales or sizes")
    by_axis = dict(zip(chosen, resized, strict=True))
    shape = [by_axis[axis][0] if axis in by_axis else x.shape[axis] for axis in range(x.rank)]
    require_room(Spec(shape, x.dtype))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi if crops and roi else [0.0] * len(chosen) + [1.0] * len(chosen)
    require_length("roi", roi, 2 * len(chosen))

    if mode == "nearest" and not crops and tuple(shape) == x.shape:
        return x  # as in ONNX Runtime, whatever the scales are

    rules = {}
    for i, (axis, (extent, scale)) in enumerate(by_axis.items()):
        region = (roi[i], roi[i + len(chosen)])
        if scale in (None, 1) and _sizes.are_same(extent, x.shape[axis]) and region == (0, 1):
            continue
        repeats = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING
        if repeats and (rule := repeating_rule(x.shape[axis], extent, scale)):
            rules[axis] = rule
            continue
        options = coordinate_transformation_mode, nearest_mode, cubic_coeff_a, exclude_outside
        if antialias:
            require_room(Spec((_ANTIALIAS_ARRAYS, x.shape[axis]), F64))
        arguments = x.shape[axis], extent, mode, scale, region, *options, antialias
        taps = filter_taps(x.shape[axis], extent, mode, scale, bool(antialias))
        rules[axis] = AxisRule(extent, _tables, arguments, taps)
    if antialias and mode != "nearest" and not crops and len(rules) > 1 and x.rank - 1 not in rules:
        return _axis_by_axis(x, rules)
    fill = ops.cast(scalar(extrapolation_value, F32), x.dtype) if crops else None
    return resample_by(x, rules, fill)


def _axis_by_axis(x: Value, rules: dict[int, AxisRule]) -> Value:
    """With channels last, one pass would sum every pair of taps, and a wide filter has many."""
    result = ops.cast(x, F32) if x.dtype.itemsize < 4 else widened(x)
    for axis in sorted(rules):
        result = resample_by(result, {axis: rules[axis]})
    return (
        ops.cast(result, x.dtype) if x.dtype in FLOATS else ops.step("round", result, dtype=x.dtype)
    )


def _tables(
    src: int, dst: int, mode: str, scale: float | None, roi: tuple[float, float], coordinates: str,
    rounding: str, cubic_a: float, exclude_outside: int, antialias: int,
) -> AxisTables:  # fmt: skip
    # With no nearest_mode, ONNX Runtime rounds up along an axis that shrinks.
    rounding = rounding or ("ceil" if (scale < 1 if scale else dst < src) else "floor")
    return onnx_tables(
        src, dst, mode, scale=scale, coordinates=coordinates, rounding=rounding, cubic_a=cubic_a,
        exclude_outside=bool(exclude_outside), roi=roi, antialias=bool(antialias),
    )  # fmt: skip


@operator("Upsample")
def upsample(
    x: Value, scales: list[float], *, mode: Literal["nearest", "linear"] = "nearest"
) -> Value:
    if min(scales, default=1) < 1:
        raise ValueError(f"scales is {scales}; each must be at least 1")
    return resize(x, scales, mode=mode, version=10)


def _by_scales(extents: list[int], scales: list[float]) -> list[Resized]:
    """Extents are multiplied in float32, so that 0.7 takes 10 elements to 7, as it was meant to."""
    require_length("scales", scales, len(extents))
    if not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scales is {scales}; each must be finite and above 0")
    resized: list[Resized] = []
    for extent, scale in zip(extents, scales, strict=True):
        exact = extent * (int(scale) if _is_whole(scale) else scale)
        length = _sizes.to_float32(exact) if not _is_whole(scale) and exact < 2**24 else exact
        resized.append((math.floor(length), scale))
    return resized


def _is_whole(scale: float) -> bool:
    return not _sizes.is_free(scale) and scale.is_integer()


def _by_sizes(extents: list[int], sizes: list[int], policy: AspectPolicy) -> list[Resized]:
    require_length("sizes", sizes, len(extents))
    if any(size < 0 for size in sizes) or (policy != "stretch" and 0 in extents):
        raise ValueError(f"axes of {extents} elements cannot be resized to {sizes}")
    if policy == "stretch":
        return [(size, None) for size in sizes]
    # ONNX Runtime computes these in float32, which decides the extents that lie near a half.
    pairs = zip(sizes, extents, strict=True)
    ratios = [np.float32(size) / np.float32(extent) for size, extent in pairs]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(float(scale * extent) + 0.5), float(scale)) for extent in extents]
