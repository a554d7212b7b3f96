"""Host steps whose results' sizes depend on the data. Each is one serial walk over its input."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...._primitives.arrays import require_room
from ...._problems.tensor import Spec
from ...._problems.types import BOOL, F32, S64
from ..table import Array, operator

_BOXES_AT_ONCE = 128


@operator("NonZero", since=9, is_host_step=True, fixed_axes=(0,))
def nonzero(x: Array) -> Array:
    """As in ONNX Runtime, a scalar counts as a vector of one element."""
    is_set = np.atleast_1d(x if x.dtype == BOOL else x != 0)
    require_room(Spec((2, is_set.ndim, int(np.count_nonzero(is_set))), S64))
    return np.array(np.nonzero(is_set), S64)


@operator("Compress", since=9, is_host_step=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise ValueError(f"the condition has shape {condition.shape}; it must be a vector")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    return x.compress(condition[: x.shape[axis]], axis)


@operator("Unique", since=11, is_host_step=True)
def unique(x: Array, *, axis: int | None = None, sorted: Literal[0, 1] = 1) -> tuple[Array, ...]:
    """Gives the values, their first places, each element's place among them, and their counts."""
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    comparable = x.astype(F32) if x.dtype.kind == "V" else x  # NumPy cannot sort bfloat16's rows
    _, first, inverse, counts = np.unique(
        comparable, True, True, True, axis if x.ndim > 1 else None
    )
    inverse = inverse.reshape(-1)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), *(each.astype(S64) for each in (first, inverse, counts))


@operator("NonMaxSuppression", since=10, is_host_step=True, fixed_axes=(1,))
def suppress_overlaps(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Array:
    """Gives (image, class, box) for each box that is kept. Of equal scores, the first box wins."""
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (*scores.shape[::2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    most, limit = max_output_boxes_per_class or 0, iou_threshold or 0.0
    if not 0 <= limit <= 1:
        raise ValueError(f"iou_threshold is {limit}; it must be from 0 to 1")
    is_candidate = scores == scores if score_threshold is None else scores > score_threshold
    found = [np.empty((0, 3), S64)]
    for image, kind in np.argwhere(is_candidate.any(axis=2) & (most > 0)).tolist():
        places = np.flatnonzero(is_candidate[image, kind])
        places = places[np.argsort(-scores[image, kind, places], kind="stable")]
        kept = places[_kept(boxes[image], places, center_point_box, limit, most)]
        found.append(np.stack(np.broadcast_arrays(image, kind, kept), axis=1))
    return np.concatenate(found)


def _kept(boxes: Array, places: Array, has_centres: int, limit: float, most: int) -> list[int]:
    """Which of `places`, best first, overlap no better box that is kept by more than `limit`."""
    kept: list[int] = []
    kept_corners = np.empty((4, 0), boxes.dtype)
    for start in range(0, len(places), _BOXES_AT_ONCE):
        corners = _corners(boxes[places[start : start + _BOXES_AT_ONCE]].T, has_centres)
        left = np.flatnonzero(~_overlaps(kept_corners, corners, limit).any(axis=0))
        corners = corners[:, left]
        hides = np.packbits(_overlaps(corners, corners, limit), axis=1, bitorder="little")
        chosen, hidden = [], 0  # `hidden` has a bit for each box
        for i in range(len(left)):
            if not hidden >> i & 1:
                chosen.append(i)
                hidden |= int.from_bytes(hides[i].tobytes(), "little")
        kept += (start + left[chosen]).tolist()
        if len(kept) >= most:
            break
        kept_corners = np.concatenate([kept_corners, corners[:, chosen]], axis=1)
    return kept[:most]


def _corners(boxes: Array, has_centres: int) -> Array:
    """From four rows of coordinates to the two rows of the low corners, and those of the high."""
    a, b = boxes[:2], boxes[2:]
    ends = (a - b / 2, a + b / 2) if has_centres else (np.minimum(a, b), np.maximum(a, b))
    return np.concatenate(ends)


def _overlaps(a: Array, b: Array, limit: float) -> Array:
    """For each pair, whether the intersection over the union is above `limit`."""
    a, b = a[:, :, None], b[:, None, :]
    with np.errstate(all="ignore"):
        sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
        shared = sides[0] * sides[1]
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
        is_above: Array = (shared > 0) & (shared / union > limit)
    return is_above
