"""The tables of `Resample`, for PyTorch's `interpolate`, ONNX's Resize, pooling and padding.

Each function is for one axis, which has `src` elements before and `dst` after.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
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


def torch_tables(
    src: int, dst: int, mode: str, align_corners: bool = False, scale: float | None = None
) -> AxisTables:
    """As `interpolate`, whose `scale_factor` is `scale` unless it is recomputed from the sizes."""
    arguments.choice("mode", mode, ("nearest", "nearest-exact", "linear", "cubic", "area"))
    _require_extents(src, dst)
    if mode == "area":
        return area_tables(src, dst)
    if mode.startswith("nearest"):
        # PyTorch multiplies in float32, which decides the element on a boundary.
        step = np.float32(1 / scale) if scale else np.float32(src) / np.float32(max(dst, 1))
        places = np.arange(dst, dtype=F32) + np.float32(0.5 if mode == "nearest-exact" else 0)
        return _nearest(np.floor(places * step), src)
    if align_corners:
        return onnx_tables(src, dst, mode, coordinates="align_corners")
    return onnx_tables(src, dst, mode, scale=None if mode == "linear" and src == dst else scale)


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
) -> AxisTables:
    """As Resize without antialiasing. `scale` is None where the operator is given sizes.

    "tf_crop_and_resize" gives the index -1 outside the source, so it needs the input "fill".
    """
    arguments.choice("mode", mode, ("nearest", "linear", "cubic"))
    arguments.choice("coordinate_transformation_mode", coordinates, COORDINATES)
    arguments.choice("nearest_mode", rounding, tuple(_ROUNDINGS))
    _require_extents(src, dst)
    if not dst:
        return AxisTables(np.empty((0, 1), S32))
    places = _source_coordinates(src, dst, scale, coordinates, roi)
    if mode == "nearest" or np.array_equal(places, np.arange(src)):
        tables = _nearest(_ROUNDINGS[rounding](places), src)
    else:
        tables = _interpolated(places, src, mode, cubic_a, exclude_outside)
    if coordinates == "tf_crop_and_resize":
        outside = (places < 0) | (places > src - 1)
        tables.indices[outside] = -1
        if tables.weights is not None:
            tables.weights[outside] = 0
    return tables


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


def _nearest(places: Table, src: int) -> AxisTables:
    return AxisTables(np.clip(places.astype(F64), 0, src - 1).astype(S32)[:, None])


def _interpolated(
    places: Table, src: int, mode: str, a: float, exclude_outside: bool
) -> AxisTables:
    """Taps beyond the ends take the nearest element, or with `exclude_outside` are left out."""
    taps = np.floor(places)[:, None] + ((0, 1) if mode == "linear" else (-1, 0, 1, 2))
    distance = np.abs(taps - places[:, None])
    if mode == "linear":
        weights = 1 - distance
    else:  # Keys's cubic convolution, in factors so that it is exactly 0 at distances 1 and 2
        inner = (distance - 1) * (((a + 2) * distance - 1) * distance - 1)
        outer = a * (distance - 1) * (distance - 2) ** 2
        weights = np.where(distance <= 1, inner, outer)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < src)
        total = weights.sum(axis=1, keepdims=True)
        weights /= np.where(total, total, 1)
    return AxisTables(np.clip(taps, 0, src - 1).astype(S32), weights)
