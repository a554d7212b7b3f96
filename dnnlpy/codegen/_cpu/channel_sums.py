"""Gradients in which channels do not mix: of a bias, and of depthwise weights."""

import functools
import math
from collections.abc import Callable, Sequence

from ..._problems.problem import WeightGradient
from ...ir import _dsl as ir
from .._epilogue import Access
from .._plan import Launch, Tensors, ceil_div, numbered, stride_values
from .._target import Target
from .._types import SCALARS
from . import jobs
from .source import Source, lanes_below
from .walk import Lattice, walks

_VECTORS = 4  # at once, where there are so many: independent sums hide an addition's latency


def bias_gradient(problem: WeightGradient, tensors: Tensors, target: Target) -> Launch:
    batch, channels, *spatial = tensors[problem.bias_from].shape
    summed, vectors = _vectors(problem, channels, target)
    source, dst = (
        Source.of(problem.bias_from, tensors, 1),
        Access.of("grad_bias", tensors["grad_bias"], 0),
    )
    values = stride_values(tensors) | numbered("extent", (batch, *spatial)) | {"channels": channels}
    kernel = _bias_kernel(summed, vectors, source, dst, channels % summed.lanes != 0)
    return jobs.launch(kernel, values, ceil_div(channels, vectors * summed.lanes), target)


def depthwise_gradient(problem: WeightGradient, tensors: Tensors, target: Target) -> Launch:
    summed, vectors = _vectors(problem, problem.groups, target)
    lattice = Lattice.of(problem.batch, problem.axes, False)
    values = stride_values(tensors) | lattice.values([max(axis.dst, 1) for axis in lattice.axes])
    values |= numbered("boxes", (1 for _ in lattice.axes)) | {"channels": problem.groups}
    sources = Source.of("src", tensors, 1), Source.of("grad", tensors, 1)
    dst, ragged = Access.of("dst", tensors["dst"], 0), problem.groups % summed.lanes != 0
    count = ceil_div(problem.groups, vectors * summed.lanes) * math.prod(tensors["dst"].shape[3:])
    return jobs.launch(
        _depthwise_kernel(summed, vectors, *sources, dst, ragged), values, count, target
    )


def _vectors(problem: WeightGradient, channels: int, target: Target) -> tuple[ir.Type, int]:
    lanes = target.vector_bytes // problem.sum_type.itemsize
    vectors = _VECTORS if channels % (_VECTORS * lanes) == 0 else 1
    return ir.Type(SCALARS[problem.sum_type], lanes), vectors


def _sum_over(
    k: ir.Builder,
    extents: Sequence[ir.Expr],
    zeros: list[ir.Expr],
    terms: Callable[[list[ir.Expr]], list[ir.Expr]],
    outer: tuple[ir.Expr, ...] = (),
) -> list[ir.Expr]:
    """Sums each axis by itself, which keeps long sums accurate."""
    if len(outer) == len(extents):
        return terms(list(outer))
    sums = [k.mutable("sum", zero) for zero in zeros]
    with k.loop("i", extents[len(outer)]) as i:
        for total, part in zip(sums, _sum_over(k, extents, zeros, terms, (*outer, i)), strict=True):
            k.assign(total, total + part)
    return list(sums)


@functools.lru_cache(maxsize=64)
def _bias_kernel(
    summed: ir.Type, vectors: int, source: Source, dst: Access, ragged: bool
) -> ir.Kernel:
    k = ir.Builder("bias_gradient")
    strides, (buffer, (step,)) = source.strides(k), dst.bind(k)
    with jobs.each_job(k, jobs.worker(k)) as job:
        channels = [k.let("c", (job * vectors + v) * summed.lanes) for v in range(vectors)]
        mask = lanes_below(channels[0], summed.lanes, k.argument("channels"), ragged)

        def terms(at: list[ir.Expr]) -> list[ir.Expr]:
            offsets = (ir.dot([at[0], c, *at[1:]], strides) for c in channels)
            return [source.read(k, offset, summed, lanes_mask=mask) for offset in offsets]

        sums = _sum_over(
            k, k.arguments("extent", len(strides) - 1), [ir.Const(0, summed)] * vectors, terms
        )
        for c, total in zip(channels, sums, strict=True):
            k.store(buffer, c * step, ir.cast(total, buffer.scalar), step, mask)
    return jobs.finish(k, summed.lanes)


@functools.lru_cache(maxsize=64)
def _depthwise_kernel(
    summed: ir.Type, vectors: int, src: Source, grad: Source, dst: Access, ragged: bool
) -> ir.Kernel:
    k = ir.Builder("depthwise_weight_gradient")
    (buffer, strides), rank = dst.bind(k), len(dst.strides) - 3
    box = walks(k, ir.index(0), rank)
    with jobs.each_job(k, jobs.worker(k)) as job:
        block, *tap = jobs.unflatten(k, job, (0, *(walk.taps for walk in box[1:])))
        channels = [k.let("c", (block * vectors + v) * summed.lanes) for v in range(vectors)]
        mask = lanes_below(channels[0], summed.lanes, k.argument("channels"), ragged)

        def terms(at: list[ir.Expr]) -> list[ir.Expr]:
            triples = zip(box[1:], at[1:], tap, strict=True)
            under = [walk.src + j * walk.src_step + t * walk.tap_step for walk, j, t in triples]
            inside = ir.all_of(walk.holds(x) for walk, x in zip(box[1:], under, strict=True))
            return [
                src.read(k, ir.dot([at[0], c, *under], src.strides(k)), summed, c, mask, inside)
                * grad.read(k, ir.dot([at[0], c, *at[1:]], grad.strides(k)), summed, c, mask)
                for c in channels
            ]

        sums = _sum_over(k, [walk.length for walk in box], [ir.Const(0, summed)] * vectors, terms)
        for c, total in zip(channels, sums, strict=True):
            at = ir.dot([c, 0, 0, *tap], strides)
            k.store(buffer, at, ir.cast(total, buffer.scalar), strides[0], mask)
    return jobs.finish(k, summed.lanes)
