"""Plans pooling and its gradients. A job is a box of results and a chunk of channels."""

import math

from .... import _sizes as sizes
from ...._problems.problem import Pool
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion, parameter_values
from ..._plan import Launch, Plan, Tensors, ceil_div, is_ragged, stride_values
from ..._schedule import Schedule
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs
from ..shared.source import Source
from ..shared.walk import Lattice
from . import pool_planes, separable, sliding
from .kernel import PoolVariant, kernel

_LONGEST_PLAIN_SUM = 256
_TAP_CYCLES = 4  # for a vector, which mostly comes from beyond the first-level cache


def plan(problem: Pool, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    path = f"{target.path}:{problem.kind}_pool"
    if pool_planes.applies(problem, tensors):
        return Plan(path, (pool_planes.launch(problem, tensors, target),))
    if sliding.applies(problem, tensors, target):
        return Plan(path, (sliding.launch(problem, tensors, target),))
    long = _is_long(problem, tensors)
    if not pool_planes.averages_planes(problem, tensors) and separable.gains(
        problem, tensors, target
    ):
        return separable.plan(problem, tensors, target, path, long)
    return Plan(path, (_launch(problem, tensors, target),))


def _launch(problem: Pool, tensors: Tensors, target: Target) -> Launch:
    variant = _variant(problem, tensors, target)
    lanes = variant.type.lanes
    lattice = Lattice.of(problem.batch, problem.axes, transposed=False)
    taps = math.prod(min(a.kernel, max(a.src, a.dst)) for a in sizes.typical(problem.axes))
    results_per_job = max(jobs.JOB_CYCLES // _TAP_CYCLES // taps, 1) * lanes
    widest_chunk = results_per_job if variant.src.is_dense else lanes
    chunk = jobs.even_part(problem.channels, widest_chunk, variant.vectors * lanes)
    chunks = ceil_div(problem.channels, chunk)
    box = lattice.box(results_per_job // chunk)
    values = stride_values(tensors) | lattice.values(box) | parameter_values(problem.epilogue)
    values |= {"channels": problem.channels, "chunk": chunk, "chunks": chunks}
    return jobs.launch(kernel(variant), values, math.prod(lattice.counts(box)) * chunks, target)


def _variant(problem: Pool, tensors: Tensors, target: Target) -> PoolVariant:
    lanes = target.vector_bytes // problem.sum_type.itemsize
    src = Source.of("src", tensors, 1)._replace(padding_mode=problem.padding_mode)
    indices = Access.of("indices", tensors["indices"], 1) if "indices" in tensors else None
    dilated = any(axis.dilation > 1 for axis in problem.axes)
    ragged = is_ragged(problem.channels, lanes)
    plane = math.prod(axis.src for axis in problem.axes)
    simple = src.is_dense and not ragged
    return PoolVariant(
        kind=problem.kind,
        backward=problem.backward,
        count_padding=problem.count_padding,
        rank=len(problem.axes),
        dilated=dilated,
        type=ir.Type(SCALARS[problem.sum_type], lanes),
        vectors=next(
            (v for v in (4, 2) if simple and not is_ragged(problem.channels, v * lanes)), 1
        ),
        src=src,
        indices=indices,
        index_type=ir.Scalar.S64 if indices and plane >= 2**31 else ir.Scalar.S32,
        fusion=Fusion.of(problem.epilogue, tensors, 1),
        ragged=ragged,
        long=_is_long(problem, tensors),
        whole_planes=pool_planes.averages_planes(problem, tensors),
    )


def _is_long(problem: Pool, tensors: Tensors) -> bool:
    """Whether a result sums so many floats that it takes them in blocks."""
    if problem.backward:  # the windows over one element
        terms = math.prod(min(ceil_div(a.span, a.stride), a.kernel) for a in problem.axes)
    elif pool_planes.averages_planes(problem, tensors):
        return True
    else:  # each axis has sums of its own
        terms = sum(axis.kernel for axis in problem.axes) if problem.kind == "avg" else 0
    return SCALARS[problem.sum_type].is_float and terms > _LONGEST_PLAIN_SUM
