"""Dynamic quantisation in two launches: each job's extremes, and then the bytes.

Both have the same jobs, so a core reads again what is still in its own cache.
"""

import math
from collections.abc import Iterator

from ...._problems.quantize import QuantizeProblem
from ....ir import _dsl as ir
from ..._epilogue import Access
from ..._plan import Plan, Tensors, ceil_div, stride_values
from ..._quantize import EXTREMES, PAIR_BYTES, ByteCoding, Extremes, merged
from ..._recipe import kernel_writer
from ..._schedule import Schedule
from ..._target import Target
from ..shared import jobs, rows

_LANES = 16  # two registers on AVX2, whose bytes then fill one store
_JOB_ELEMENTS = 4096


def plan(problem: QuantizeProblem, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    views = merged(tensors)
    shape = views["dst"].shape
    src, dst = (Access.of(name, views[name], len(shape) - 1) for name in ("src", "dst"))
    box = rows.box_for(shape, _LANES, _JOB_ELEMENTS)
    launches = tuple(
        rows.launch(recipe, stride_values(views), shape, box, target, {})
        for recipe in (_extremes(src), _bytes(src, dst))
    )
    scratch = {EXTREMES: PAIR_BYTES * math.prod(map(ceil_div, shape, box))}
    return Plan(f"{target.path}:quantize", launches, scratch)


def _vectors(
    k: ir.Builder, src: Access, job: ir.Expr
) -> Iterator[tuple[ir.Expr, list[ir.Expr], ir.Expr]]:
    """Yields in the loops over a job's box: a vector of the source, its position and its mask."""
    buffer, strides = src.bind(k)
    *outer, (start, end) = rows.box_of_job(k, len(strides), job)
    with rows.each_position(k, outer) as row:
        for x, mask in rows.each_vector(k, k.let("length", end - start), _LANES):
            position = [*row, start + x]
            vector = ir.load(buffer, ir.dot(position, strides), _LANES, strides[-1], mask)
            yield vector, position, mask


@kernel_writer
def _extremes(src: Access) -> ir.Kernel:
    k = ir.Builder("find_extremes")
    with jobs.each_job(k, jobs.worker(k)) as job:
        extremes = Extremes(k, _LANES)
        for vector, _, _ in _vectors(k, src, job):
            extremes.add(vector)
        extremes.store(job)
    return jobs.finish(k, _LANES)


@kernel_writer
def _bytes(src: Access, dst: Access) -> ir.Kernel:
    k = ir.Builder("quantize")
    buffer, strides = dst.bind(k)
    extremes = Extremes(k, _LANES)
    for x, mask in rows.each_vector(k, 2 * k.argument("jobs", low=1), _LANES):
        extremes.add(ir.load(k.buffer(EXTREMES, ir.Scalar.F32), x, _LANES, 1, mask))
    coding = ByteCoding(k, *extremes.found())
    with jobs.each_job(k, jobs.worker(k)) as job:
        with k.when(ir.equal(job, 0)):
            coding.store()
        for vector, position, mask in _vectors(k, src, job):
            k.store(buffer, ir.dot(position, strides), coding.encoded(vector), strides[-1], mask)
    return jobs.finish(k, _LANES)
