"""Image filters on GPUs. A work-item makes one result, and a separable filter is a pass an axis."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from ..._problems.errors import NoFloat64Error
from ..._problems.filter import FilterAxis, FilterProblem
from ..._problems.tensor import Spec, Tensor, dense
from ..._problems.types import F64
from ...ir import _dsl as ir
from .._filter import OUTSIDE, FilterMath, SlidingWindow, math_values, weight_runs
from .._maps import merged_axes, viewed
from .._plan import Launch, Place, Plan, Tensors, numbered, stride_values, strides_of
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .index import LIBRARY, Divisor, each_element, element_group, index_type, launch_each, unravel

_LEAST_RANK = 4
_SLAB_BYTES = 32 * 2**20


def plan(problem: FilterProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    if problem.work_type == F64 and not target.fp64:
        raise NoFloat64Error(
            "integers of 32 bits or more are filtered in float64, which this device lacks; use "
            "float32, or device='cpu'"
        )
    path = f"{target.hardware}:portable:filter"
    if problem.kind == "dense" or len(problem.axes) < 2:
        return Plan(path, (_pass(problem, problem.axes, tensors, 0, target),))
    # The passes go slab by slab along the first pass's axis, where the later ones have no halo.
    first = problem.axes[0]
    extent = tensors["dst"].shape[first.axis]
    slice_bytes = tensors["src"].size // tensors["src"].shape[first.axis]
    slice_bytes *= problem.work_type.itemsize
    thickness = min(max(_SLAB_BYTES // slice_bytes, 1), extent)
    launches: list[Launch] = []
    for start in range(0, extent, thickness):
        launches += _slab(problem, tensors, range(start, min(start + thickness, extent)), target)
    scratch = {f"slab{i}": thickness * slice_bytes for i in range(len(problem.axes) - 1)}
    return Plan(path, tuple(launches), scratch)


def _slab(
    problem: FilterProblem, tensors: Tensors, part: range, target: Target
) -> Iterator[Launch]:
    src = tensors["src"]
    dst = tensors["dst"]
    cut_axis = problem.axes[0].axis
    source = Place("src")
    for i, each in enumerate(problem.axes):
        shape = list(src.shape)
        shape[each.axis] = dst.shape[each.axis]
        shape[cut_axis] = len(part)
        if each is problem.axes[-1]:
            result = dst._replace(shape=tuple(shape))
            place = Place("dst", part.start * dst.strides[cut_axis] * dst.dtype.itemsize)
        else:
            result = dense(Spec(shape, problem.work_type))
            place = Place(f"slab{i}")
        views = {**tensors, "src": src, "dst": result}
        made = _pass(problem, (each,), views, part.start if i == 0 else 0, target)
        yield replace(made, places={"src": source, "dst": place})
        src = result
        source = place


def _pass(
    problem: FilterProblem,
    along: tuple[FilterAxis, ...],
    tensors: Tensors,
    start: int,
    target: Target,
) -> Launch:
    """Filters along these of the problem's axes. The results begin at `start` of each."""
    arrays: dict[str, Tensor] = {name: tensors[name] for name in ("dst", "src")}
    axes = merged_axes(arrays, [each.axis for each in along])
    rank = max(len(axes), _LEAST_RANK)
    views = viewed(arrays, axes, rank)
    places = {axis.origin: place for place, axis in enumerate(axes, rank - len(axes))}
    values = math_values(problem) | stride_values(views) | numbered("extent", views["dst"].shape)
    values["window_size"] = math.prod(each.size for each in along)
    runs = weight_runs(problem, tensors)
    for i, each in enumerate(along):
        moved = each._replace(before=each.before - start)
        values |= SlidingWindow.values(f"window{i}", moved, tensors["src"].shape[each.axis])
        values[f"first{i}"], values[f"step{i}"] = runs.get(each, (0, 0))
    filtered = tuple(places[each.axis] for each in along)
    periods = (2 * tensors["src"].shape[each.axis] + each.size for each in along)
    index = index_type(tensors, (), *periods)
    recipe = _filter(FilterMath.of(problem, tensors), rank, filtered, index, element_group(target))
    return launch_each(recipe, values, views["dst"].size)


@kernel_writer
def _filter(
    arithmetic: FilterMath, rank: int, filtered: tuple[int, ...], index: ir.Scalar, items: int
) -> ir.Kernel:
    # The passes of one plan may share a program, so each has a name of its own.
    parts = (arithmetic.src.value, arithmetic.dst.value, index.value, rank, *filtered)
    k = ir.Builder("_".join(map(str, ("filter", *parts))), index)
    src = k.buffer("src", arithmetic.src)
    with each_element(k) as element:
        position = unravel(k, element, Divisor.arguments(k, "extent", rank)[1:])
        total = k.mutable("total", arithmetic.neutral(1))
        with ExitStack() as nest:
            source = list(position)
            weight_at: ir.Expr = ir.Const(0, k.index_type)
            for i, axis in enumerate(filtered):
                window = SlidingWindow(k, f"window{i}")
                tap = nest.enter_context(k.loop("tap", window.size))
                source[axis] = window.source_index(position[axis] + tap)
                weight_at += k.argument(f"first{i}") + tap * k.argument(f"step{i}")
            inside = ir.all_of(ir.unequal(source[axis], OUTSIDE) for axis in filtered)
            stored = ir.cast(
                ir.load(src, ir.dot(source, strides_of(k, "src", rank))), total.type.scalar
            )
            value = k.let("value", ir.select(inside, stored, arithmetic.fill(k)))
            weight = arithmetic.weights and k.let("weight", arithmetic.weight(k, weight_at))
            if weight is not None and arithmetic.kind == "dense":
                nest.enter_context(k.when(ir.unequal(weight, 0)))
            k.assign(total, arithmetic.combined(total, value, weight))
        at = ir.dot(position, strides_of(k, "dst", rank))
        k.store(k.buffer("dst", arithmetic.dst), at, arithmetic.result(k, total))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
