"""Operators that rearrange elements by a rule that depends only on shapes."""

import itertools
import math
from typing import Literal

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ...._graph import ops
from ...._graph.graph import Value, scalar
from ...._problems.types import F32
from ..table import operator
from .common import as_scalar, concatenated, require_length
from .float8 import converted


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Reshape")
def reshape(x: Value, shape: list[int], *, allowzero: Literal[0, 1] = 0) -> Value:
    if not allowzero:
        if 0 in shape[x.rank :]:
            raise ValueError(f"a 0 in {shape} copies an axis that the shape {x.shape} lacks")
        shape = [extent or x.shape[axis] for axis, extent in enumerate(shape)]
    return ops.reshape(x, shape)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    if abs(axis) > x.rank:
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}")
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes: list[int] | None = None) -> Value:
    ones = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    dropped = {normalize_axis_index(axis, x.rank) for axis in axes} if axes else ones
    if not dropped <= ones:
        raise ValueError(f"the axes {axes} of shape {x.shape} must each have one element")
    return ops.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: list[int]) -> Value:
    shape = list(x.shape)
    for axis in ops.sorted_axes(axes, x.rank + len(axes)):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@operator("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return ops.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@operator("Expand")
def expand(x: Value, shape: list[int]) -> Value:
    return ops.expand(x, ops.broadcast_shape(x.shape, tuple(shape)))


@operator("Tile")
def tile(x: Value, repeats: list[int]) -> Value:
    require_length("repeats", repeats, x.rank)
    pairs = list(zip(repeats, x.shape, strict=True))
    # Each axis gets one before it for the repeats. Axes that stay at one element are left out.
    sizes = [each for times, extent in pairs for each in ((1, times), (extent, extent))]
    sizes = [each for each in sizes if each != (1, 1)]
    spread = ops.expand(ops.reshape(x, [old for old, _ in sizes]), [new for _, new in sizes])
    return ops.reshape(spread, [times * extent for times, extent in pairs])


@operator("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return concatenated(parts, axis)


@operator("Split")
def split_up(
    x: Value,
    split: list[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Value]:
    extent = x.shape[normalize_axis_index(axis, x.rank)]
    if split and num_outputs is not None:
        raise ValueError("it has both split and num_outputs")
    if not split:
        if num_outputs not in (None, outputs):
            raise ValueError(f"num_outputs is {num_outputs}, and it has {outputs} outputs")
        longest = -(-extent // outputs)
        last = longest if num_outputs is None else extent - longest * (outputs - 1)
        split = [longest] * (outputs - 1) + [last]
    require_length("split", split, outputs)
    if any(extent < 0 for extent in split) or sum(split) != extent:
        raise ValueError(f"an axis of {extent} elements cannot be split into {split}")
    edges = itertools.accumulate(split, initial=0)
    return [ops.cut(x, axis, slice(*ends)) for ends in itertools.pairwise(edges)]


@operator("Slice")
def cut(
    x: Value,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Value:
    axes = axes or list(range(len(starts)))
    steps = steps or [1] * len(starts)
    for name, values in (("ends", ends), ("axes", axes), ("steps", steps)):
        require_length(name, values, len(starts))
    for i, axis in enumerate(normalize_axis_tuple(axes, x.rank)):
        # Going backwards from before the first element, ONNX takes that one, and Python none.
        start = max(starts[i], -x.shape[axis]) if steps[i] < 0 else starts[i]
        x = ops.cut(x, axis, slice(start, ends[i], steps[i]))
    return x


@operator("Pad")
def pad(
    x: Value,
    pads: list[int],
    constant_value: Value | None = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,
) -> Value:
    padded = normalize_axis_tuple(range(x.rank) if axes is None else axes, x.rank)
    require_length("pads", pads, 2 * len(padded))
    widths = [(0, 0)] * x.rank
    for i, axis in enumerate(padded):
        widths[axis] = (pads[i], pads[i + len(padded)])
    if mode != "constant":
        return ops.pad(x, widths, mode)
    if constant_value is None or not constant_value.size:
        constant_value = converted(scalar(value, F32), x.dtype)
    return ops.pad(x, widths, as_scalar(constant_value, "constant_value"))


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    if x.rank != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise ValueError(f"shape {x.shape} has no channels for blocks of size {blocksize}")
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        blocks = ops.reshape(x, (batch, blocksize, blocksize, channels, height, width))
        moved = ops.transpose(blocks, (0, 3, 4, 1, 5, 2))
    else:
        blocks = ops.reshape(x, (batch, channels, blocksize, blocksize, height, width))
        moved = ops.transpose(blocks, (0, 1, 4, 2, 5, 3))
    return ops.reshape(moved, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    if x.rank != 4 or blocksize < 1 or any(extent % blocksize for extent in x.shape[2:]):
        raise ValueError(f"shape {x.shape} is not of images in blocks of size {blocksize}")
    batch, channels = x.shape[:2]
    height, width = (extent // blocksize for extent in x.shape[2:])
    blocks = ops.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    moved = ops.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(moved, (batch, channels * blocksize**2, height, width))
