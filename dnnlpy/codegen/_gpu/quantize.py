"""Dynamic quantisation: ever fewer work-items find the extremes, and then all make the bytes."""

from dataclasses import replace

from ... import _sizes as sizes
from ..._problems.quantize import QuantizeProblem
from ...ir import _dsl as ir
from .._plan import Place, Plan, Tensors, ceil_div, numbered, stride_values, strides_of
from .._quantize import EXTREMES, PAIR_BYTES, ByteCoding, Extremes, merged
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .index import (
    LIBRARY,
    Divisor,
    each_element,
    element_group,
    index_type,
    launch,
    launch_each,
    unravel,
    work_item,
)

_MAX_GROUPS = 64  # of the first level
_F32 = ir.Scalar.F32


def plan(problem: QuantizeProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    views = merged(tensors)
    shape, size = views["dst"].shape, views["dst"].size
    index, items = index_type(views), element_group(target)
    whole = stride_values(views) | numbered("extent", shape)
    first_groups = sizes.minimum(ceil_div(size, items), _MAX_GROUPS)
    launches, scratch = [], {}
    source, rank, values, count = "src", len(shape), whole, size
    for level, (groups, width) in enumerate(((first_groups, items), (1, items), (1, 1))):
        found = f"level{level}"
        run = launch(_extremes(rank, index, width), {**values, "count": count}, groups)
        launches.append(replace(run, places={"src": Place(source), EXTREMES: Place(found)}))
        scratch[found] = groups * width * PAIR_BYTES
        source, rank, values, count = found, 1, {"src_stride0": 1}, 2 * groups * width
    run = launch_each(_bytes(len(shape), index, items), whole, size)
    launches.append(replace(run, places={EXTREMES: Place(source)}))
    return Plan(f"{target.hardware}:portable:quantize", tuple(launches), scratch)


def _offset(k: ir.Builder, name: str, position: list[ir.Expr]) -> ir.Expr:
    return ir.dot(position, strides_of(k, name, len(position)))


def _position(k: ir.Builder, element: ir.Expr, rank: int) -> list[ir.Expr]:
    return unravel(k, element, [Divisor.argument(k, f"extent{axis}") for axis in range(1, rank)])


@kernel_writer
def _extremes(rank: int, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("find_extremes", index)
    extremes = Extremes(k)
    with each_element(k) as element:
        at = _offset(k, "src", _position(k, element, rank))
        extremes.add(ir.load(k.buffer("src", _F32), at))
    extremes.store(work_item(k, "global_id"))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))


@kernel_writer
def _bytes(rank: int, index: ir.Scalar, items: int) -> ir.Kernel:
    k = ir.Builder("quantize", index)
    low, high = (k.let("extreme", ir.load(k.buffer(EXTREMES, _F32), i)) for i in range(2))
    coding = ByteCoding(k, low, high)
    with each_element(k) as element:
        with k.when(ir.equal(element, 0)):
            coding.store()
        position = _position(k, element, rank)
        x = ir.load(k.buffer("src", _F32), _offset(k, "src", position))
        k.store(k.buffer("dst", ir.Scalar.U8), _offset(k, "dst", position), coding.encoded(x))
    return k.finish(work_group=(items, 1, 1), libraries=(LIBRARY,))
