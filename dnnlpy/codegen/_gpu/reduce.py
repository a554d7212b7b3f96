"""Long sums with no atomics: slices are summed side by side, then added in order."""

import math

from ... import _sizes as sizes
from ..._problems.problem import WeightGradient
from ..._problems.tensor import Tensor
from ...ir import _dsl as ir
from .._long_sums import LongSums, sum_of_slices
from .._plan import Launch, Tensors, ceil_div, numbered, stride_values, strides_of
from .._recipe import kernel_writer
from .._target import Target
from .._types import SCALARS
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel
from .taps import Slide, axis_values

PARTIAL = "partial"
_MOST_SLICES = 1024


def add_slices(name: str, view: Tensor, slices: int, sums: ir.Scalar, target: Target) -> Launch:
    """Fills the array `name` with the sum of dense slices, each of the shape of `view`."""
    index = index_type({name: view}, (), slices * view.size)
    kernel = _adder(name, len(view.shape), sums, SCALARS[view.dtype], index, element_group(target))
    values = {"slices": slices} | numbered("extent", view.shape) | numbered("step", view.strides)
    return launch_each(kernel, values, view.size)


def channel_sums(
    problem: WeightGradient, tensors: Tensors, target: Target, result: str
) -> tuple[list[Launch], dict[str, int]]:
    """Launches and scratch for "grad_bias", or for the "dst" of a depthwise convolution."""
    view = tensors.get(result)
    rank = len(problem.axes)
    sums = SCALARS[problem.sum_type]
    if view is None or not view.size:
        return [], {}
    names: tuple[str, ...] = (problem.bias_from,)
    if result == "dst":
        names = ("grad", "src")
        view = view.permute(*range(3, 3 + rank), 0)
    batch, channels, *pixels = tensors[names[0]].shape
    length = batch * math.prod(pixels)
    slices = min(math.isqrt(sizes.typical(length)) + 1, _MOST_SLICES)
    values = {"channels": channels, "size": view.size, "length": length}
    values |= {"slice": ceil_div(length, slices)} | numbered("pixels", pixels)
    values |= axis_values(problem.axes) | stride_values(tensors)
    index = index_type(tensors, problem.axes, slices * view.size)
    factors = tuple((name, SCALARS[tensors[name].dtype]) for name in names)
    kernel = _summer(factors, rank, sums, index, element_group(target))
    launches = [
        launch_each(kernel, values, slices * view.size),
        add_slices(result, view, slices, sums, target),
    ]
    return launches, {PARTIAL: slices * view.size * sums.size}


@kernel_writer
def _adder(
    name: str, rank: int, sums: ir.Scalar, result: ir.Scalar, index: ir.Scalar, items: int
) -> ir.Kernel:
    k = ir.Builder(f"add_{name}", index)
    with each_element(k) as at:

        def read(part: ir.Expr) -> ir.Expr:
            return ir.load(k.buffer(PARTIAL, sums), part * k.argument("count") + at)

        total = sum_of_slices(k, ir.Type(sums), k.argument("slices"), read, run=1)
        position = unravel(k, at, Divisor.arguments(k, "extent", rank)[1:])
        offset = ir.dot(position, k.arguments("step", rank))
        k.store(k.buffer(name, result), offset, ir.cast(total, result))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


@kernel_writer
def _summer(
    factors: tuple[tuple[str, ir.Scalar], ...],
    rank: int,
    sums: ir.Scalar,
    index: ir.Scalar,
    items: int,
) -> ir.Kernel:
    """Sums the first array by channel. With a second, it sums their products for each tap."""
    k = ir.Builder("_".join(["sum", *(name for name, _ in factors)]), index)
    slides = Slide.each(k, rank)

    def read(factor: int, position: list[ir.Expr]) -> ir.Expr:
        name, scalar = factors[factor]
        offset = ir.dot(position, strides_of(k, name, rank + 2))
        return ir.cast(ir.load(k.buffer(name, scalar), offset), sums)

    with each_element(k) as at:
        part, within = unravel(k, at, [Divisor.argument(k, "size")])
        start = k.let("start", part * k.argument("slice"))
        stop = ir.minimum(start + k.argument("slice"), k.argument("length"))
        kernel = [slide.divisor("kernel") for slide in slides[1:]]
        extents = [*kernel, Divisor.argument(k, "channels")] if len(factors) > 1 else []
        *taps, channel = unravel(k, within, extents)
        total = k.mutable("total", ir.Const(0, ir.Type(sums)))
        long_sum = LongSums(k, [total])
        with k.loop("flat", stop, start) as flat:
            image, *pixel = unravel(k, flat, [slide.divisor("pixels") for slide in slides])
            value = k.let("value", read(0, [image, channel, *pixel]))
            if taps:
                met = zip(slides, pixel, taps, strict=True)
                places = [k.let("place", s.all_taps(at).place(tap)) for s, at, tap in met]
                with k.when(ir.all_of(map(Slide.holds, slides, places))):
                    k.assign(total, ir.fma(value, read(1, [image, channel, *places]), total))
            else:
                k.assign(total, total + value)
            long_sum.carry()
        long_sum.finish()
        k.store(k.buffer(PARTIAL, sums), at, total)
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
