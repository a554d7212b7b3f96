"""Gradients in which channels do not mix: of a bias, and of depthwise weights.

Lanes run along the channels where those lie together, and otherwise along the rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._problems.problem import WeightGradient
from ...ir import _dsl as ir
from .._epilogue import Access
from .._long_sums import BLOCK, LongSums
from .._plan import Launch, Tensors, ceil_div, numbered, stride_values
from .._recipe import kernel_writer
from .._target import Target
from .._types import SCALARS
from . import jobs
from .source import Source, lanes_below, lanes_within
from .walk import Lattice, real_span, walks

_VECTORS = 4  # summed side by side, if the channels allow, to hide an addition's latency
_TERMS_PER_CARRY = 32

_Terms = Callable[[list[ir.Expr]], list[ir.Expr]]


class _ChannelLanes(NamedTuple):
    """How a job's vectors lie in the tensors that it sums."""

    type: ir.Type
    vectors: int
    along_rows: bool
    ragged: bool
    long: bool  # an axis is too long to be summed one by one

    @classmethod
    def of(
        cls, problem: WeightGradient, source: Source, channels: int, target: Target
    ) -> "_ChannelLanes":
        lanes = target.vector_bytes // problem.sum_type.itemsize
        summed = ir.Type(SCALARS[problem.sum_type], lanes)
        long = max(problem.batch, *(max(axis.src, axis.dst) for axis in problem.axes)) > BLOCK
        if not source.is_dense:
            return cls(summed, 1, along_rows=True, ragged=True, long=long)
        vectors = _VECTORS if channels % (_VECTORS * lanes) == 0 else 1
        return cls(summed, vectors, along_rows=False, ragged=channels % lanes != 0, long=long)

    @property
    def job_channels(self) -> int:
        return 1 if self.along_rows else self.vectors * self.type.lanes

    def channels(self, k: ir.Builder, block: ir.Expr) -> list[ir.Expr]:
        """The first channel of each vector."""
        first = block * self.job_channels
        return [k.let("c", first + v * self.type.lanes) for v in range(self.vectors)]

    def mask(self, k: ir.Builder, c: ir.Expr, x: ir.Expr, row: ir.Expr) -> ir.Expr:
        first, end = (x, row) if self.along_rows else (c, k.argument("channels"))
        return lanes_below(first, self.type.lanes, end, self.ragged)

    def read(
        self, k: ir.Builder, source: Source, place: list[ir.Expr], mask: ir.Expr, step: ir.Value = 1
    ) -> ir.Expr:
        """Along a row, it takes every `step`-th element."""
        strides = source.strides(k)
        at = k.let("at", ir.dot(place, strides))
        if not self.along_rows:
            return source.read(k, at, self.type, lanes_mask=mask)
        stored = source.load(k, at, self.type.lanes, strides[-1] * step, mask)
        return k.let("x", ir.cast(stored, self.type.scalar))

    def sum_over(
        self,
        k: ir.Builder,
        extents: Sequence[ir.Expr],
        terms: _Terms,
        outer: tuple[ir.Expr, ...] = (),
    ) -> list[ir.Expr]:
        """Sums each axis by itself, and a long one in blocks, which keeps the sums accurate."""
        if len(outer) == len(extents):
            return terms(list(outer))
        step = self.type.lanes if self.along_rows and len(outer) + 1 == len(extents) else 1
        sums = [k.mutable("sum", ir.Const(0, self.type)) for _ in range(self.vectors)]
        long_sums = LongSums(k, sums, self.long)
        with k.loop("i", extents[len(outer)], step=step) as i:
            parts = self.sum_over(k, extents, terms, (*outer, i))
            for total, part in zip(sums, parts, strict=True):
                k.assign(total, total + part)
            long_sums.carry(ir.equal((i + step) % (_TERMS_PER_CARRY * step), 0))
        long_sums.finish()
        return list(sums)

    def store(self, k: ir.Builder, dst: Access, place: Sequence[ir.Value], total: ir.Expr) -> None:
        """The result's first axis is the channels."""
        buffer, strides = dst.bind(k)
        mask = ir.TRUE
        if self.along_rows:
            first, *rest = (ir.shuffle(total, lane) for lane in range(self.type.lanes))
            total = sum(rest, first)
        else:
            mask = lanes_below(place[0], self.type.lanes, k.argument("channels"), self.ragged)
        k.store(buffer, ir.dot(place, strides), ir.cast(total, buffer.scalar), strides[0], mask)


def bias_gradient(problem: WeightGradient, tensors: Tensors, target: Target) -> Launch:
    batch, channels, *spatial = tensors[problem.bias_from].shape
    source = Source.of(problem.bias_from, tensors, 1)
    lanes = _ChannelLanes.of(problem, source, channels, target)
    values = stride_values(tensors) | numbered("extent", (batch, *spatial)) | {"channels": channels}
    kernel = _bias_kernel(lanes, source, Access.of("grad_bias", tensors["grad_bias"], 0))
    return jobs.launch(kernel, values, ceil_div(channels, lanes.job_channels), target)


def depthwise_gradient(problem: WeightGradient, tensors: Tensors, target: Target) -> Launch:
    src = Source.of("src", tensors, 1)
    grad = Source.of("grad", tensors, 1)
    lanes = _ChannelLanes.of(problem, src, problem.groups, target)
    lattice = Lattice.of(problem.batch, problem.axes, False)
    values = stride_values(tensors) | lattice.values([max(axis.dst, 1) for axis in lattice.axes])
    values |= numbered("boxes", (1 for _ in lattice.axes)) | {"channels": problem.groups}
    count = ceil_div(problem.groups, lanes.job_channels) * math.prod(tensors["dst"].shape[3:])
    kernel = _depthwise_kernel(lanes, src, grad, Access.of("dst", tensors["dst"], 0))
    return jobs.launch(kernel, values, count, target)


@kernel_writer
def _bias_kernel(lanes: _ChannelLanes, source: Source, dst: Access) -> ir.Kernel:
    k = ir.Builder("bias_gradient")
    extents = k.arguments("extent", len(source.access.strides) - 1)
    with jobs.each_job(k, jobs.worker(k)) as job:
        channels = lanes.channels(k, job)

        def terms(at: list[ir.Expr]) -> list[ir.Expr]:
            mask = lanes.mask(k, channels[0], at[-1], extents[-1])
            return [lanes.read(k, source, [at[0], c, *at[1:]], mask) for c in channels]

        for c, total in zip(channels, lanes.sum_over(k, extents, terms), strict=True):
            lanes.store(k, dst, [c], total)
    return jobs.finish(k, lanes.type.lanes)


@kernel_writer
def _depthwise_kernel(lanes: _ChannelLanes, src: Source, grad: Source, dst: Access) -> ir.Kernel:
    k = ir.Builder("depthwise_weight_gradient")
    box = walks(k, ir.index(0), len(dst.strides) - 3)
    with jobs.each_job(k, jobs.worker(k)) as job:
        block, *tap = jobs.unflatten(k, job, (0, *(walk.taps for walk in box[1:])))
        channels = lanes.channels(k, block)
        row = box[-1]
        begin, end = real_span(
            k, row.src + tap[-1] * row.tap_step, row.src_step, row.length, row.src_extent
        )

        def terms(at: list[ir.Expr]) -> list[ir.Expr]:
            triples = zip(box[1:], at[1:], tap, strict=True)
            under = [walk.src + j * walk.src_step + t * walk.tap_step for walk, j, t in triples]
            *inside, on_row = (walk.holds(x) for walk, x in zip(box[1:], under, strict=True))
            if lanes.along_rows:
                on_row = lanes_within(at[-1], lanes.type.lanes, begin, end)
            mask = lanes.mask(k, channels[0], at[-1], row.length)
            real = ir.all_of(inside) & on_row & mask
            return [
                lanes.read(k, src, [at[0], c, *under], real, row.src_step)
                * lanes.read(k, grad, [at[0], c, *at[1:]], mask)
                for c in channels
            ]

        sums = lanes.sum_over(k, [walk.length for walk in box], terms)
        for c, total in zip(channels, sums, strict=True):
            lanes.store(k, dst, [c, 0, 0, *tap], total)
    return jobs.finish(k, lanes.type.lanes)
