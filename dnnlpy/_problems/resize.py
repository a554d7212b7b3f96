"""The tables of `Resample`, for PyTorch's `interpolate`, ONNX's Resize, pooling and padding.

Each function is for one axis, which has `src` elements before and `dst` after.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _sizes as sizes
from . import arguments
from .types import F32, F64, S32, S64, DType

Table = NDArray[Any]

MAX_EXTENT = 2**31 - 2**8  # indices are int32, and a vector may reach past the last
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_TIE_WIDTH = np.float32(1e-6)  # ONNX Runtime takes a fraction this near to 0.5 for a tie
_SMALL_IMAGE = 128  # the height plus the width, up to which PyTorch takes its kernel for pixels
_NUMPY_PADDINGS: dict[str, Any] = {
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


class AxisTables(NamedTuple):
    """The indices and weights of one axis, each of shape (dst, taps)."""

    indices: Table
    weights: Table | None = None

    def inputs(self, axis: int, data: DType) -> dict[str, Table]:
        """`Resample`'s inputs for this axis, of a source whose type is `data`."""
        named = {f"indices{axis}": np.ascontiguousarray(self.indices, S32)}
        if self.weights is not None:
            dtype = F64 if data in (F64, S32, S64) else F32
            named[f"weights{axis}"] = np.ascontiguousarray(self.weights, dtype)
        return named

    def is_identity(self, src: int) -> bool:
        """Whether the axis stays as it is, so that `Resample` need not be told of it."""
        return self.weights is None and np.array_equal(self.indices[:, 0], np.arange(src))


class AxisRule(NamedTuple):
    """`function(*arguments)` gives the tables of an axis that gets `extent` results."""

    extent: int
    function: Callable[..., AxisTables]
    arguments: tuple[Any, ...]
    most_taps: int | None = None  # where their number follows free sizes, rows get this many


def torch_coordinate_type(dst: tuple[int, ...], dtype: DType, channels_last: bool) -> DType | None:
    """The `generic` option of `torch_tables`, for a result of shape `dst` (N, C, *spatial).

    On the CPU, PyTorch has a kernel that copies whole pixels, and a generic one. They round
    coordinates differently, so their nearest elements may differ.
    """
    is_small_image = len(dst) == 4 and dst[2] + dst[3] <= _SMALL_IMAGE
    if is_small_image or (channels_last and len(dst) > 3 and dst[1] > 3):
        return None
    return F64 if dtype == F64 else F32


def torch_tables(
    src: int,
    dst: int,
    mode: str,
    align_corners: bool = False,
    scale: float | None = None,
    generic: DType | None = None,
) -> AxisTables:
    """As `interpolate`, whose `scale_factor` is `scale` unless it is recomputed from the sizes.

    `generic` matters only to the nearest modes. It is the type of the coordinates in PyTorch's
    generic kernel, or None for its kernel for whole pixels and for its gradients.
    """
    arguments.choice("mode", mode, ("nearest", "nearest-exact", "linear", "cubic", "area"))
    _require_extents(src, dst)
    if mode == "area":
        return area_tables(src, dst)
    if mode.startswith("nearest"):
        return _nearest(_torch_nearest(src, dst, mode == "nearest-exact", scale, generic), src)
    if align_corners:
        return onnx_tables(src, dst, mode, coordinates="align_corners")
    return onnx_tables(src, dst, mode, scale=None if mode == "linear" and src == dst else scale)


def interpolate_tables(
    src: int, dst: int, mode: str, align_corners: bool, scale: float | None,
    result: tuple[tuple[int, ...], DType, bool] | None,
) -> AxisTables:  # fmt: skip
    """`result` has the arguments of `torch_coordinate_type`, and is None for a gradient."""
    generic = torch_coordinate_type(*result) if result else None
    return torch_tables(src, dst, mode, align_corners, scale, generic)


def antialiased_tables(src: int, dst: int, mode: str, scale: float | None) -> AxisTables:
    """With antialiasing, PyTorch filters as Pillow does."""
    scale = None if src == dst else scale
    return onnx_tables(
        src, dst, mode, scale=scale, cubic_a=-0.5, exclude_outside=True, antialias=True
    )


def onnx_tables(
    src: int,
    dst: int,
    mode: str,
    *,
    scale: float | None = None,
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    roi: tuple[float, float] = (0.0, 1.0),
    antialias: bool = False,
) -> AxisTables:
    """As Resize. `scale` is None where the operator is given sizes.

    "tf_crop_and_resize" gives the index -1 outside the source, so it needs the input "fill".
    """
    arguments.choice("mode", mode, ("nearest", "linear", "cubic"))
    arguments.choice("coordinate_transformation_mode", coordinates, COORDINATES)
    arguments.choice("nearest_mode", rounding, _ROUNDINGS)
    _require_extents(src, dst)
    if not dst:
        return AxisTables(np.empty((0, 1), S32))
    # ONNX Runtime's rounding errors decide which element is nearest, and which lies outside.
    rounded = functools.partial(_float32_coordinates, src, dst, scale, coordinates, roi)
    if mode == "nearest":
        tables = _nearest(_whole(rounded(), rounding), src)
    else:
        places = _source_coordinates(src, dst, scale, coordinates, roi)
        if src == dst and np.array_equal(places, np.arange(src)):
            tables = _nearest(places, src)
        else:
            stretch = max(1 / scale if scale else src / dst, 1) if antialias else 1
            tables = _interpolated(places, src, mode, cubic_a, exclude_outside, stretch)
    if coordinates == "tf_crop_and_resize":
        outside = (rounded() < 0) | (rounded() > src - 1)
        tables.indices[outside] = -1
        if tables.weights is not None:
            tables.weights[outside] = 0
    return tables


def filter_taps(src: int, dst: int, mode: str, scale: float | None, antialias: bool) -> int | None:
    """The `most_taps` of a linear or cubic resize, where it is known without making the tables."""
    if mode not in ("linear", "cubic") or not sizes.is_free(src, dst) or src == dst:
        return None
    taps = 2 if mode == "linear" else 4
    if not antialias:
        return taps
    return None if scale else sizes.maximum(taps, (taps * src - 1) // sizes.maximum(dst, 1) + 1)


def area_rule(src: int, dst: int) -> AxisRule:
    most_taps = (src - 1) // sizes.maximum(dst, 1) + 2 if sizes.is_free(src, dst) else None
    return AxisRule(dst, area_tables, (src, dst), most_taps)


def area_tables(src: int, dst: int) -> AxisTables:
    """As adaptive average pooling. Rows that are shorter than the longest end in weights of 0."""
    _require_extents(src, dst)
    results = np.arange(dst)[:, None]
    first = results * src // max(dst, 1)
    end = -(-(results + 1) * src // max(dst, 1))
    taps = int((end - first).max(initial=1))
    if taps == 1:
        return AxisTables(first)
    indices = first + np.arange(taps)
    return AxisTables(np.minimum(indices, end - 1), (indices < end) / (end - first))


def padding_tables(src: int, before: int, after: int, mode: str) -> AxisTables:
    """Padding of any width. A negative width cuts elements off before the other end is padded.

    `mode` is "constant", which needs the input "fill", or one of `_NUMPY_PADDINGS`.
    """
    arguments.choice("mode", mode, ("constant", *_NUMPY_PADDINGS))
    dst = arguments.integer("the padded size", src + before + after, 0, MAX_EXTENT)
    arguments.integer("the size of an axis", src, 0, MAX_EXTENT)
    if mode == "constant":
        places = np.arange(dst)[:, None] - before
        return AxisTables(np.where((places >= 0) & (places < src), places, -1))
    kept = np.arange(max(-before, 0), src - max(-after, 0), dtype=S32)
    if dst and not kept.size:
        raise ValueError(f"an axis of {src} elements has none left to pad in mode {mode!r}")
    widths = (max(before, 0), max(after, 0))
    return AxisTables((np.pad(kept, widths, _NUMPY_PADDINGS[mode]) if dst else kept)[:, None])


def _require_extents(src: int, dst: int) -> None:
    arguments.integer("size", dst, 0, MAX_EXTENT)
    arguments.integer("the size of a resized axis", src, min(dst, 1), MAX_EXTENT)


def _source_coordinates(
    src: int, dst: int, scale: float | None, coordinates: str, roi: tuple[float, float]
) -> Table:
    """Where each result lies in the source. Sizes divide last, so that whole numbers are exact."""
    results = np.arange(dst, dtype=F64)
    # Two modes stretch the axis from end to end, whatever scale gave its extent. And a scale such
    # as 0.7, which float32 cannot hold, stands for the ratio of the extents that it gives.
    is_stretched = coordinates in ("align_corners", "tf_crop_and_resize")
    if scale and (is_stretched or np.float32(src * scale) == dst):
        scale = None
    length = dst if scale is None else src * scale  # ONNX does not round it

    def scaled(x: Table) -> Table:
        return x * src / dst if scale is None else x / scale

    match coordinates:
        case "asymmetric":
            return scaled(results)
        case "tf_half_pixel_for_nn":
            return scaled(results + 0.5)
        case "align_corners" if length > 1:
            return np.asarray(results * (src - 1) / (length - 1))
        case "align_corners" | "pytorch_half_pixel" if dst == 1:
            return results
        case "tf_crop_and_resize":
            start, end = roi
            along = results / (length - 1) if length > 1 else results + 0.5
            return np.asarray((start + along * (end - start)) * (src - 1))
        case "half_pixel_symmetric":
            return scaled(results + 0.5) - 0.5 + src / 2 * (1 - dst / length)
    return scaled(results + 0.5) - 0.5


def _float32_coordinates(
    src: int, dst: int, scale: float | None, coordinates: str, roi: tuple[float, float]
) -> Table:
    """As `_source_coordinates`, but with each step rounded as in ONNX Runtime."""
    results: Table = np.arange(dst, dtype=F32)
    old, new = np.float32(src), np.float32(dst)
    ratio = new / old if scale is None else np.float32(scale)
    match coordinates:
        case "asymmetric":
            return results / ratio
        case "tf_half_pixel_for_nn":
            return (results + 0.5) / ratio
        case "align_corners" | "pytorch_half_pixel" if dst == 1:
            return results
        case "align_corners":
            return results * (old - 1) / (new - 1)
        case "tf_crop_and_resize":
            start, end = map(np.float32, roi)
            if dst == 1:
                return results + (start + end) / 2 * (old - 1)
            return start * (old - 1) + results * (end - start) * (old - 1) / (new - 1)
        case "half_pixel_symmetric":
            offset = old / 2 * (1 - new / (ratio * old))
            return np.asarray(offset + (results.astype(F64) + 0.5) / ratio - 0.5, F32)
    return (results + 0.5) / ratio - 0.5


def _whole(places: Table, rounding: str) -> Table:
    """Rounds as Resize's `nearest_mode` says."""
    below: Table = np.floor(places)
    past_middle = places - below - 0.5
    goes_up = {
        "floor": False,
        "ceil": places > below,
        "round_prefer_floor": past_middle > _TIE_WIDTH,
        "round_prefer_ceil": past_middle >= -_TIE_WIDTH,
    }
    return np.asarray(below + goes_up[rounding])


def _torch_nearest(
    src: int, dst: int, is_exact: bool, scale: float | None, generic: DType | None
) -> Table:
    """Each result's coordinate in the source, rounded at the same steps as in PyTorch."""
    if generic is None and not is_exact and dst in (src, 2 * src):
        return np.arange(dst) // (1 if dst == src else 2)  # whatever the scale is
    real = (generic or F32).type
    step = real(1 / scale) if scale else real(src) / real(max(dst, 1))
    places = (np.arange(dst) + (0.5 if is_exact else 0)).astype(real).astype(F64) * step
    if generic is not None and is_exact:  # it takes a half off in a fused multiply-add
        places = (places - 0.5).astype(real).astype(F64) + 0.5
    return np.asarray(np.floor(places.astype(F32)))


def _nearest(places: Table, src: int) -> AxisTables:
    return AxisTables(np.clip(places.astype(F64), 0, src - 1).astype(S32)[:, None])


def _interpolated(
    places: Table, src: int, mode: str, a: float, exclude_outside: bool, stretch: float
) -> AxisTables:
    """Taps beyond the ends take the nearest element, or with `exclude_outside` are left out.

    The filter is `stretch` times as wide as usual, which antialiases an axis that shrinks.
    """
    if mode == "linear" and stretch == 1 and not exclude_outside:
        return _between_neighbours(places, src)
    radius = 1 if mode == "linear" else 2
    first = (
        np.floor(places - radius * stretch) + 1 if stretch > 1 else np.floor(places) - radius + 1
    )
    taps = first[:, None] + np.arange(_rounded_up(math.ceil(2 * radius * stretch)))
    distance = np.minimum(np.abs(taps - places[:, None]) / stretch, radius)
    if mode == "linear":
        weights = 1 - distance
    else:  # Keys's cubic convolution, in factors so that it is exactly 0 at distances 1 and 2
        inner = (distance - 1) * (((a + 2) * distance - 1) * distance - 1)
        outer = a * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, inner, outer)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < src)
    if exclude_outside or stretch > 1:
        total = weights.sum(axis=1, keepdims=True)
        weights /= np.where(total, total, 1)
    return AxisTables(np.clip(taps, 0, src - 1).astype(S32), weights)


def _between_neighbours(places: Table, src: int) -> AxisTables:
    """The commonest filter, in few steps, since a call with new sizes waits for its tables."""
    below = np.floor(places)
    taps, weights = np.empty((2, len(places), 2))
    taps[:, 0], taps[:, 1] = below, below + 1
    weights[:, 1] = places - below
    weights[:, 0] = 1 - weights[:, 1]
    return AxisTables(np.minimum(np.maximum(taps, 0), src - 1).astype(S32), weights)


def _rounded_up(taps: int) -> int:
    """To 2, 4, 6, 8, 12, 16, 24 and so on, since each count of taps is a plan of its own."""
    unit = max(2 ** (taps.bit_length() - 2), 2)
    return int(-(-taps // unit) * unit)
