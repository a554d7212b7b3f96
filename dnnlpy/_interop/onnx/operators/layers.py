"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from ...._graph import ops
from ...._graph.graph import Value, apply, node_of
from ...._problems import conv, pool
from ...._problems.errors import UnsupportedError
from ...._problems.window import Window
from ..nodes import OnnxNode
from ..table import operator
from .common import places, require_length

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Ints = list[int] | None


def _check_axes(node: OnnxNode) -> None:
    weights = (each.constant for each in node.inputs if each and each.constant)
    kernel = node.attributes.get("kernel_shape", ())
    _require_few_axes(max([len(kernel), *(each.rank - 2 for each in weights)]))


def _require_few_axes(count: int) -> None:
    if count > 3:
        raise UnsupportedError(f"convolution or pooling over {count} spatial axes")


SPATIAL: dict[str, Any] = {"check": _check_axes, "limits": "1 to 3 spatial axes"}


def per_axis(name: str, values: Ints, count: int, default: int, least: int) -> list[int]:
    values = values or [default] * count
    require_length(name, values, count)
    if any(value < least for value in values):
        raise ValueError(f"{name} is {values}; each must be at least {least}")
    return values


def _spatial_rank(x: Value, kernel: Sequence[int]) -> int:
    if x.rank < 3 or len(kernel) != x.rank - 2:
        raise ValueError(f"a kernel of shape {tuple(kernel)} does not fit data of shape {x.shape}")
    _require_few_axes(len(kernel))
    return len(kernel)


def given_padding(pads: Ints, rank: int, auto_pad: AutoPad) -> list[tuple[int, int]]:
    """Some converters write pads beside auto_pad, which then decides, as in ONNX Runtime."""
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0, 0)
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    """The padding before and after. Only SAME_UPPER puts an odd element at the end."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def window_of(
    x: Value,
    kernel: Sequence[int],
    auto_pad: AutoPad,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
    ceil_mode: int = 0,
) -> Window:
    rank = _spatial_rank(x, kernel)
    strides = per_axis("strides", strides, rank, 1, 1)
    dilations = per_axis("dilations", dilations, rank, 1, 1)
    padding = given_padding(pads, rank, auto_pad)
    if auto_pad.startswith("SAME"):
        axes = Window.parse(strides, "same", dilations).axes(x.shape[2:], tuple(kernel))
        padding = [_halves(axis.before + axis.after, auto_pad) for axis in axes]
    # With automatic padding, ONNX's formulas give the same size for either rounding.
    return Window.parse(strides, padding, dilations, bool(ceil_mode) and auto_pad == "NOTSET")


def _fitted(
    kernel: tuple[int, ...], x: Value, padding: list[tuple[int, int]], strides: Ints
) -> tuple[int, ...]:
    """As in ONNX Runtime, a pooling window may exceed its padded axis by less than a stride."""
    extents = (extent + sum(pair) for extent, pair in zip(x.shape[2:], padding, strict=True))
    return tuple(
        int(extent) if 0 < extent < taps < extent + stride else taps
        for taps, extent, stride in zip(kernel, extents, strides or [1] * len(kernel), strict=True)
    )


def padded_to_reach(window: Window, x: Value, kernel: tuple[int, ...]) -> Window:
    """The same windows, with padding that ends where the last of them does."""
    axes = window.axes(x.shape[2:], kernel)
    ends = [(axis.dst - 1) * axis.stride + axis.span - axis.before - axis.src for axis in axes]
    padding = tuple((axis.before, end) for axis, end in zip(axes, ends, strict=True))
    return window._replace(padding=padding, ceil_mode=False)


def kernel_of(w: Value, kernel_shape: Ints, group: int) -> tuple[int, ...]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, and the weights have shape {w.shape}")
    if group < 1:
        raise ValueError(f"group is {group}; it must be at least 1")
    return w.shape[2:]


def convolve(
    x: Value,
    w: Value,
    others: dict[str, Value | None],
    auto_pad: AutoPad,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Value:
    """`others` are the operation's optional inputs."""
    window = window_of(x, kernel_of(w, kernel_shape, group), auto_pad, pads, strides, dilations)
    operation = conv.Forward(window, group, False, ops.DEFAULT, (), "auto")
    given = {name: value for name, value in others.items() if value}
    return apply(operation, src=x, weights=w, **given)


@operator("Conv", **SPATIAL)
def convolution(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    return convolve(x, w, {"bias": b}, auto_pad, dilations, group, kernel_shape, pads, strides)


@operator("ConvTranspose", **SPATIAL)
def transposed_convolution(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel = kernel_of(w, kernel_shape, group)
    rank = _spatial_rank(x, kernel)
    strides = per_axis("strides", strides, rank, 1, 1)
    dilations = per_axis("dilations", dilations, rank, 1, 1)
    extras = per_axis("output_padding", output_padding, rank, 0, 0)
    padding = given_padding(None if output_shape else pads, rank, auto_pad)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [extent * step for extent, step in zip(x.shape[2:], strides, strict=True)]
    if output_shape:
        wanted = per_axis("output_shape", output_shape, rank, 1, 1)
        unpadded = Window.parse(strides, 0, dilations).axes(x.shape[2:], kernel, transposed=True)
        totals = [axis.dst + extras[i] - wanted[i] for i, axis in enumerate(unpadded)]
        # A result that is longer than the taps reach gains its elements at the end.
        padding = [_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
    padding = [(before, after - extras[i]) for i, (before, after) in enumerate(padding)]
    window = Window.parse(strides, padding, dilations)
    operation = conv.Forward(window, group, True, ops.DEFAULT, (), "auto")
    return apply(operation, src=x, weights=w, **({"bias": b} if b else {}))


@operator("AveragePool", **SPATIAL)
def average_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    count_include_pad: Literal[0, 1] = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel = tuple(per_axis("kernel_shape", kernel_shape, len(kernel_shape), 1, 1))
    window = window_of(x, kernel, auto_pad, pads, strides, dilations, ceil_mode)
    if auto_pad in ("NOTSET", "VALID") and max(dilations or [1]) == 1:
        kernel = _fitted(kernel, x, given_padding(pads, len(kernel), auto_pad), strides)
    if count_include_pad and window.ceil_mode and max(dilations or [1]) > 1:
        # ONNX's tests count the taps that a dilated window has beyond the padding. PyTorch's
        # files, which have no dilations, need them left out.
        window = padded_to_reach(window, x, kernel)
    operation = pool.Forward("avg", kernel, window, bool(count_include_pad), ops.DEFAULT, (), False)
    return apply(operation, src=x)


@operator("MaxPool", **SPATIAL)
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Literal[0, 1] = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints = None,
    outputs: int,
) -> list[Value]:
    kernel = tuple(per_axis("kernel_shape", kernel_shape, len(kernel_shape), 1, 1))
    window = window_of(x, kernel, auto_pad, pads, strides, dilations, ceil_mode)
    if auto_pad in ("NOTSET", "VALID") and max(dilations or [1]) == 1:
        kernel = _fitted(kernel, x, given_padding(pads, len(kernel), auto_pad), strides)
    operation = pool.Forward("max", kernel, window, False, ops.DEFAULT, (), outputs > 1)
    node = node_of(operation, {"src": x})
    if outputs == 1:
        return [node.result()]
    indices = node.result("indices")
    if storage_order:
        indices = _column_major(indices, x.shape[2:])
    # ONNX's indices count through the whole array, and the operation's through one channel.
    planes = ops.step("add", ops.step("mul", places(x.shape, 0), x.shape[1]), places(x.shape, 1))
    starts = ops.step("mul", planes, math.prod(x.shape[2:]))
    return [node.result(), ops.step("add", indices, starts)]


def _column_major(indices: Value, extents: tuple[int, ...]) -> Value:
    """Flat indices in which the first axis runs fastest, from those in which the last does."""
    result = ops.step("mod", indices, extents[-1])
    for axis in reversed(range(len(extents) - 1)):
        indices = ops.step("div", indices, extents[axis + 1])
        place = ops.step("mod", indices, extents[axis])
        result = ops.step("add", ops.step("mul", result, extents[axis]), place)
    return result


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.reduce(x, "mean", range(2, x.rank), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, x.rank), keepdims=True)
