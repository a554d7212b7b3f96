"""The average of whole, large planes. The blocks of each long sum are the lanes.

The blocks, and the order within and between them, are those of `kernel.py`.
"""

import math

from .... import _sizes as sizes
from ...._problems.problem import Pool
from ...._problems.tensor import Spec, dense
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion, parameter_values
from ..._long_sums import BlockedSums
from ..._plan import Launch, Tensors, stride_values
from ..._recipe import kernel_writer
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs, rows
from ..shared.source import lanes_below
from ..shared.transpose import transposed
from .windows import AVERAGE_BLOCK

_LEAST_TERMS = 2048  # in a smaller plane, too many are left over from the whole vectors of blocks


def averages_planes(problem: Pool, tensors: Tensors) -> bool:
    """Whether it is such an average. In any layout, a plane is then summed as one run."""
    src = tensors["src"]
    return (
        problem.kind == "avg"
        and not problem.backward
        and SCALARS[problem.sum_type].is_float
        and sizes.are_same(tuple(a.kernel for a in problem.axes), src.shape[2:])
        and all(a.kernel == a.span and a.before == a.after == 0 for a in problem.axes)
        and tensors["dst"].size == problem.batch * problem.channels
        and math.prod(src.shape[2:]) >= _LEAST_TERMS
    )


def applies(problem: Pool, tensors: Tensors) -> bool:
    src = tensors["src"]
    plane = dense(Spec(src.shape[2:], src.dtype))
    return averages_planes(problem, tensors) and src.strides[2:] == plane.strides


def launch(problem: Pool, tensors: Tensors, target: Target) -> Launch:
    terms = math.prod(axis.kernel for axis in problem.axes)
    vector = ir.Type(SCALARS[problem.sum_type], target.vector_bytes // problem.sum_type.itemsize)
    recipe = _kernel(
        Access.general("src", tensors["src"]), vector, Fusion.of(problem.epilogue, tensors, 1)
    )
    planes = (problem.batch, problem.channels)
    box = jobs.box_of(planes, 2 * jobs.JOB_CYCLES // terms)
    values = stride_values(tensors) | parameter_values(problem.epilogue) | {"terms": terms}
    return rows.launch(recipe, values, planes, box, target, {})


@kernel_writer
def _kernel(source: Access, vector: ir.Type, fusion: Fusion) -> ir.Kernel:
    k = ir.Builder("plane_average")
    src, strides = source.bind(k)
    scalar, lanes = vector
    terms = k.argument("terms", low=1)
    whole = k.let("whole", terms - terms % (lanes * AVERAGE_BLOCK))
    with rows.each_box(k, 2) as box, rows.each_position(k, box) as plane:
        start = k.let("start", ir.dot(plane, strides[:2]))
        total = k.mutable("sum", ir.Const(0, ir.Type(scalar)))
        blocks = BlockedSums(k, [total], AVERAGE_BLOCK, long=True)
        with k.loop("first", whole, step=lanes * AVERAGE_BLOCK) as first:
            sums: ir.Expr = ir.Const(0, vector)
            for term in range(0, AVERAGE_BLOCK, lanes):
                starts = (start + first + lane * AVERAGE_BLOCK + term for lane in range(lanes))
                runs = [ir.cast(ir.load(src, at, lanes), scalar) for at in starts]
                for value in transposed(k, runs):
                    sums = k.let("sums", sums + value)
            for lane in range(lanes):
                blocks.reach(first + lane * AVERAGE_BLOCK)
                k.assign(total, ir.shuffle(sums, lane))
        with k.loop("term", terms, whole) as rest:
            blocks.reach(rest)
            k.assign(total, total + ir.cast(ir.load(src, start + rest), scalar))
        blocks.finish()
        average = ir.broadcast(total / ir.cast(terms, scalar), lanes)
        offsets = fusion.offsets(k, [*plane, *(0 for _ in strides[2:])])
        fusion.store(k, average, offsets, lanes_below(0, lanes, ir.index(1)))
    return jobs.finish(k, lanes, reserved_regs=6)
