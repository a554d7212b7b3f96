"""Scatters. Where one index places a whole row, the row is stored in vectors."""

import math

from .... import _sizes as sizes
from ...._problems.scatter import ScatterProblem
from ....ir import _dsl as ir
from ..._maps import RANK
from ..._plan import Launch, Plan, Tensors, ceil_div
from ..._recipe import kernel_writer
from ..._scatter import ScatterPiece, ScatterVariant, copy_of, pieces
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows
from . import elementwise

_LEAST_ROW_BYTES = 128  # threads that cut a row finer would write to each other's cache lines


def plan(problem: ScatterProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    copies = elementwise.plan(*copy_of(tensors), target, schedule).launches
    updates = (_launch(piece, target) for piece in pieces(problem, tensors))
    return Plan(f"{target.path}:scatter", (*copies, *updates))


def _launch(piece: ScatterPiece, target: Target) -> Launch:
    variant, lines, values, places = piece
    dst, length = lines["dst"], values["updates_in_line"]
    lanes = rows.lanes_for(variant.combine.math if variant.combine else variant.dst.scalar, target)
    # The innermost loop is the one with the shorter steps in the updates.
    across, along = sizes.typical((lines["updates"].strides[-1], values["updates_pitch"]))
    is_line_inner = sizes.are_same(dst.shape[-1], 1) or 0 < abs(along) < abs(across)
    size = sizes.maximum(rows.JOB_ELEMENTS // length, 1)
    if not is_line_inner:  # each job reads all the indices again, so rows are cut only for threads
        share = ceil_div(math.prod(dst.shape), target.compute_units)
        width = sizes.maximum(share, _LEAST_ROW_BYTES // dst.dtype.itemsize)
        size = sizes.maximum(size, sizes.minimum(width, dst.shape[-1]))
    box = rows.box_for(dst.shape, 1 if is_line_inner else lanes, size)
    recipe = _kernel(variant, lanes, is_line_inner)
    return rows.launch(recipe, values, dst.shape, box, target, places)


@kernel_writer
def _kernel(variant: ScatterVariant, lanes: int, is_line_inner: bool) -> ir.Kernel:
    k = ir.Builder("scatter")
    with rows.each_box(k, RANK) as box, rows.each_position(k, box[:-1]) as outer:
        start, end = box[-1]
        if is_line_inner:
            with k.loop("x", end, start) as x, k.loop("update", variant.line_length(k)) as update:
                variant.store_one(k, [*outer, x], update)
        else:
            _store_rows(k, variant, outer, box[-1], lanes)
    return jobs.finish(k, lanes)


def _store_rows(
    k: ir.Builder, variant: ScatterVariant, outer: list[ir.Expr], row: rows.Interval, lanes: int
) -> None:
    dst, updates, indices = (
        access.bind(k)[1][-1] for access in (variant.dst, variant.updates, variant.indices)
    )
    with k.loop("update", variant.line_length(k)) as update:
        with k.when(ir.equal(dst, 1) & ir.equal(updates, 1) & ir.equal(indices, 0)):
            target, valid = variant.target(k, [*outer, row.start], update)
            source = variant.source(k, [*outer, row.start], update)
            with k.when(valid):
                for x, mask in rows.each_vector(k, row.end - row.start, lanes):
                    variant.store(k, target + x, source + x, lanes, mask)
        with k.otherwise(), k.loop("x", row.end, row.start) as x:
            variant.store_one(k, [*outer, x], update)
