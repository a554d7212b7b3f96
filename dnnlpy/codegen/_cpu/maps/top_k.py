"""The best k elements of each row: by a heap, or in many short rows by insertion."""

from .... import _sizes as sizes
from ...._problems.top_k import TopKProblem
from ....ir import _dsl as ir
from ..._plan import Plan, Tensors
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..._top_k import RowHeap, TopKVariant, values_of
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.source import lanes_below

_JOB_ELEMENTS = 2**12
_SCAN_LANES = 16
# Insertion takes k steps for every element, and a heap far more steps for a few of them.
_MOST_INSERTED = 32
_LONGEST_INSERTED = 256
_FEWEST_ROWS = 3


def plan(problem: TopKProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    outer, length, inner = tensors["src"].shape
    lane_axis = 0 if sizes.are_same(inner, 1) else 2
    shape = (inner, outer) if lane_axis == 0 else (outer, inner)
    variant = TopKVariant.of(problem, tensors, 1)
    is_short = length <= _LONGEST_INSERTED and tensors["dst"].shape[1] <= _MOST_INSERTED
    if is_short and sizes.typical(shape[-1]) >= _FEWEST_ROWS:
        lanes = rows.lanes_for(SCALARS[tensors["src"].dtype], target)
        recipe = _insertion(TopKVariant.of(problem, tensors, lane_axis), lane_axis, lanes)
    else:
        lanes, shape = 1, (outer, inner)
        recipe = _heap(variant)
    box = rows.box_for(shape, lanes, sizes.maximum(_JOB_ELEMENTS // length, 1))
    launch = rows.launch(recipe, values_of(tensors), shape, box, target, {})
    return Plan(f"{target.path}:top_k", (launch,))


@kernel_writer
def _heap(variant: TopKVariant) -> ir.Kernel:
    k = ir.Builder("top_k_heap")
    with rows.each_box(k, 2) as box, rows.each_position(k, box) as (outer, inner):
        RowHeap(k, variant, outer, inner).select(_SCAN_LANES)
    return jobs.finish(k, _SCAN_LANES)


@kernel_writer
def _insertion(variant: TopKVariant, lane_axis: int, lanes: int) -> ir.Kernel:
    """Each lane has a row, and keeps its best keys so far in order, with their indices."""
    k = ir.Builder("top_k_insertion")
    src, src_strides = variant.src.bind(k)
    size, length = k.argument("k", low=1), k.argument("length", low=1)
    word = ir.Scalar.S64 if src.scalar.size == 8 else ir.Scalar.S32
    keys, indices = (k.allocate(name, word, _MOST_INSERTED * lanes) for name in ("keys", "places"))

    def position(other: ir.Expr, row: ir.Expr, index: ir.Expr) -> list[ir.Expr]:
        return [row, index, other] if lane_axis == 0 else [other, index, row]

    with rows.each_box(k, 2) as box, rows.each_position(k, box[:1]) as (other,):
        start, end = box[1]
        with k.loop("row", end, start, lanes) as row:
            mask = lanes_below(row, lanes, end)
            with k.loop("index", length) as index:
                at = ir.dot(position(other, row, index), src_strides)
                loaded = k.let("loaded", ir.load(src, at, lanes, src_strides[lane_axis], mask))
                _insert(k, (keys, indices), variant.key(k, loaded), index, size)
            with k.loop("lane", ir.minimum(lanes, end - row)) as lane, k.loop("rank", size) as rank:
                chosen = ir.load(indices, rank * lanes + lane)
                index = k.let("index", ir.cast(chosen, ir.Scalar.S64))
                value = ir.load(src, ir.dot(position(other, row + lane, index), src_strides))
                for access, result in ((variant.dst, value), (variant.indices, index)):
                    buffer, strides = access.bind(k)
                    k.store(buffer, ir.dot(position(other, row + lane, rank), strides), result)
    return jobs.finish(k, lanes)


def _insert(
    k: ir.Builder, lists: tuple[ir.Buffer, ir.Buffer], key: ir.Expr, index: ir.Expr, size: ir.Expr
) -> None:
    """The lists hold keys and indices, of as many earlier elements as fit into `size` vectors."""
    (keys, indices), lanes = lists, key.type.lanes
    moving_key = k.mutable("moving_key", key)
    moving_index = k.mutable("moving_index", ir.broadcast(ir.cast(index, key.type.scalar), lanes))
    with k.loop("rank", ir.minimum(index, size)) as rank:
        old_key, old_index = (k.let("old", ir.load(each, rank * lanes, lanes)) for each in lists)
        # From the new key's place on, all move down, so equal keys stay in their order. The store
        # of a selected value would become a masked one, which is very slow on AMD's processors.
        change = k.let("change", ir.select(key > old_key, moving_index - old_index, 0))
        k.store(indices, rank * lanes, old_index + change)
        k.store(keys, rank * lanes, ir.maximum(old_key, moving_key))
        k.assign(moving_index, moving_index - change)
        k.assign(moving_key, ir.minimum(old_key, moving_key))
    with k.when(index < size):
        k.store(keys, index * lanes, moving_key)
        k.store(indices, index * lanes, moving_index)
