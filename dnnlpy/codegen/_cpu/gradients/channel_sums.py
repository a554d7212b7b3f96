"""Gradients in which channels do not mix: of depthwise weights, and of a bias.

A job owns a chunk of the channels and goes through a slice of the pixels. It takes all the taps of
one box before the next, while the box is in its cache. A bias is summed as a kernel of one tap
with no source. Lanes run along the channels where those lie together, and otherwise along the rows.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ...._problems.problem import WeightGradient
from ...._problems.tensor import Tensor
from ...._problems.window import Axis
from ....ir import _dsl as ir
from ..._epilogue import Access
from ..._long_sums import carry_stored
from ..._plan import Plan, Tensors, ceil_div, numbered, stride_values
from ..._recipe import kernel_writer
from ..._target import Target
from ..._types import SCALARS
from ..shared import jobs
from ..shared.source import Source, lanes_below
from ..shared.walk import Lattice, Walk, real_span, walks
from .box_prefetch import BoxPrefetch
from .gradient_slices import SliceBoxes, Slices

_PIXELS = 64  # in a box, so that its channels stay in the first-level cache
_ROW_PIXELS = 1024  # in a box of one channel
_CHUNK = 128  # the most channels in a job
_SLICE_TERMS = 2**18  # a slice with fewer products does not repay adding it to the others


class _ChannelSumsVariant(NamedTuple):
    type: ir.Type
    vectors: int  # summed side by side, to hide an addition's latency
    along_rows: bool
    ragged: bool  # the last vector may be partly empty
    src: Source | None
    grad: Source
    dst: Access  # (slices, channels, *kernel)

    @property
    def channels(self) -> int:
        """The number of channels that are summed at a time."""
        return 1 if self.along_rows else self.vectors * self.type.lanes


def bias_gradient(problem: WeightGradient, tensors: Tensors, target: Target) -> Plan:
    spatial = tensors[problem.bias_from].shape[2:]
    axes = [Axis(extent, extent, 1, 1, 1, 0, 0) for extent in spatial]
    result = tensors["grad_bias"].insert_axes(*range(1, 1 + len(axes)))
    grad = Source.of(problem.bias_from, tensors, 1)
    return _plan(problem, tensors, target, axes, (None, grad), "grad_bias", result)


def depthwise_gradient(problem: WeightGradient, tensors: Tensors, target: Target) -> Plan:
    shape, strides, dtype = tensors["dst"]
    result = Tensor((shape[0], *shape[3:]), (strides[0], *strides[3:]), dtype)
    factors = Source.of("src", tensors, 1), Source.of("grad", tensors, 1)
    return _plan(problem, tensors, target, problem.axes, factors, "dst", result)


def _plan(
    problem: WeightGradient, tensors: Tensors, target: Target, axes: Sequence[Axis],
    factors: tuple[Source | None, Source], name: str, result: Tensor,
) -> Plan:  # fmt: skip
    src, grad = factors
    channels, *kernel = result.shape
    lanes = target.vector_bytes // problem.sum_type.itemsize
    along_rows = channels == 1 or not (src or grad).is_dense
    lattice = Lattice.of(problem.batch, axes, False)
    box = lattice.box(_ROW_PIXELS if along_rows else _PIXELS)
    most = 1 if along_rows else min(channels, _CHUNK)
    slices = Slices.of(
        boxes=math.prod(lattice.counts(box)),
        fewest=ceil_div(_SLICE_TERMS, most * math.prod(box) * math.prod(kernel)),
        jobs=ceil_div(channels, most),
        result=result,
        summed=problem.sum_type,
    )
    variant = _ChannelSumsVariant(
        type=ir.Type(SCALARS[problem.sum_type], lanes),
        vectors=next((n for n in (4, 3, 2) if not along_rows and channels % (n * lanes) == 0), 1),
        along_rows=along_rows,
        ragged=along_rows or channels % lanes != 0,
        src=src,
        grad=grad,
        dst=Access.general(name, slices.dst),
    )
    chunk = jobs.even_part(channels, most, variant.channels)
    chunks = ceil_div(channels, chunk)
    size = chunk // variant.channels * variant.vectors * lanes * math.prod(kernel)
    values = stride_values({**tensors, name: slices.dst}) | lattice.values(box) | slices.values
    values |= numbered("count", (slices.count, chunks))
    values |= {"channels": channels, "chunk": chunk, "sums_size": size}
    run = jobs.launch(_kernel(variant), values, slices.count * chunks, target)
    scratch = dict.fromkeys(("partial", "totals"), run.groups[0] * size * problem.sum_type.itemsize)
    made = Plan(f"{target.path}:depthwise_weight_gradient", (run,), scratch)
    return slices.added(made, target, name)


@kernel_writer
def _kernel(variant: _ChannelSumsVariant) -> ir.Kernel:
    k = ir.Builder("depthwise_weight_gradient" if variant.src else "bias_gradient")
    worker = jobs.worker(k)
    with jobs.each_job(k, worker) as job:
        _ChannelSumsJob(k, variant, worker, job).run()
    return jobs.finish(k, variant.type.lanes)


class _ChannelSumsJob:
    """Each box is summed from 0 and then carried into totals, which keeps long sums accurate."""

    def __init__(
        self, k: ir.Builder, variant: _ChannelSumsVariant, worker: ir.Expr, job: ir.Expr
    ) -> None:
        self.k = k
        self.variant = variant
        self.lanes = variant.type.lanes
        self.kernel = [
            k.argument(f"axis_kernel{i}") for i in range(1, len(variant.dst.strides) - 1)
        ]
        self.slice, part = jobs.unflatten(k, job, k.arguments("count", 2))
        self.first = k.let("first", part * k.argument("chunk"))
        self.end = k.let(
            "end", ir.minimum(self.first + k.argument("chunk"), k.argument("channels"))
        )
        self.start = k.let("start", worker * k.argument("sums_size"))
        self.partial = k.buffer("partial", variant.type.scalar)
        self.totals = k.buffer("totals", variant.type.scalar)

    def run(self) -> None:
        k = self.k
        with k.loop("i", k.argument("sums_size"), step=self.lanes) as i:
            for buffer in (self.partial, self.totals):
                k.store(buffer, self.start + i, ir.Const(0, self.variant.type))
        boxes = SliceBoxes.of(k, self.slice)
        with k.loop("box", boxes.count) as number:
            box = walks(k, boxes.first + number, len(self.kernel))
            prefetches = self.prefetches(boxes.first + ir.minimum(number + 1, boxes.count - 1))
            at = k.mutable("at", self.start)
            with k.loops("tap", self.kernel) as tap:
                met = [box[0], *map(self.met_by, box[1:], tap)]
                with self.each_channel(at) as channel:
                    for prefetch in prefetches:
                        prefetch.step()
                    self.add(met, channel, at)
        at = k.mutable("at", self.start)
        with k.loops("tap", self.kernel) as tap, self.each_channel(at) as channel:
            self.store(tap, channel, at)

    def prefetches(self, number: ir.Expr) -> list[BoxPrefetch]:
        """The prefetchers for that box. They advance by a step at each call of `add`."""
        if self.variant.src is None:
            return []
        box = walks(self.k, number, len(self.kernel))
        results = [Walk.over(walk.dst, walk.length, walk.dst + walk.length) for walk in box]
        channels = self.end - self.first
        steps = math.prod(self.kernel) * ir.ceil_div(channels, self.variant.channels)
        return [
            BoxPrefetch(self.k, source, self.first, channels, its_box, steps)
            for source, its_box in ((self.variant.src, box), (self.variant.grad, results))
        ]

    @contextmanager
    def each_channel(self, at: ir.Var) -> Iterator[ir.Expr]:
        """Loops over groups of channels. Yields each one's first, and moves `at` past its sums."""
        with self.k.loop("c", self.end, start=self.first, step=self.variant.channels) as channel:
            yield channel
            self.k.assign(at, at + self.variant.vectors * self.lanes)

    def met_by(self, walk: Walk, tap: ir.Expr) -> Walk:
        """The results for which this tap meets a real element, and those elements."""
        k = self.k
        src = walk.src + tap * walk.tap_step
        begin, end = real_span(k, src, walk.src_step, walk.length, walk.src_extent)
        return walk._replace(
            dst=k.let("dst", walk.dst + begin),
            src=k.let("src", src + begin * walk.src_step),
            length=k.let("length", end - begin),
        )

    def add(self, box: list[Walk], channel: ir.Expr, at: ir.Expr) -> None:
        k = self.k
        variant = self.variant
        sums = [k.mutable("sum", ir.Const(0, variant.type)) for _ in range(variant.vectors)]
        steps = [1] * len(self.kernel) + [self.lanes if variant.along_rows else 1]
        with ExitStack() as nest:
            if not variant.along_rows:
                nest.enter_context(k.group(ir.MASK_GROUP))
            pairs = zip(box, steps, strict=True)
            j = [nest.enter_context(k.loop("j", walk.length, step=step)) for walk, step in pairs]
            first, end = (j[-1], box[-1].length) if variant.along_rows else (channel, self.end)
            mask = lanes_below(first, self.lanes, end, variant.ragged)
            results = list(map(Walk.result, box, j))
            elements = [walk.src + i * walk.src_step for walk, i in zip(box, j, strict=True)]
            for v, total in enumerate(sums):
                c = channel + v * self.lanes
                gradient = self.read(variant.grad, results, c, mask, 1)
                if variant.src:
                    x = self.read(variant.src, elements, c, mask, box[-1].src_step)
                    k.assign(total, ir.fma(x, gradient, total))
                else:
                    k.assign(total, total + gradient)
        for v, total in enumerate(sums):
            place = k.let("place", at + v * self.lanes)
            k.store(self.partial, place, ir.load(self.partial, place, self.lanes) + total)
            carry_stored(k, self.totals, self.partial, place, self.lanes, begun=ir.TRUE)

    def read(
        self, source: Source, pixel: list[ir.Expr], channel: ir.Expr, mask: ir.Expr, step: ir.Value
    ) -> ir.Expr:
        """Along a row, it takes every `step`-th element."""
        k = self.k
        strides = source.strides(k)
        at = k.let("at", ir.dot([pixel[0], channel, *pixel[1:]], strides))
        if not self.variant.along_rows:
            return source.read(k, at, self.variant.type, lanes_mask=mask)
        stored = source.load(k, at, self.lanes, strides[-1] * step, mask)
        return k.let("x", ir.cast(stored, self.variant.type.scalar))

    def store(self, tap: list[ir.Expr], channel: ir.Expr, at: ir.Expr) -> None:
        k = self.k
        dst, strides = self.variant.dst.bind(k)
        for lane in range(0, self.variant.vectors * self.lanes, self.lanes):
            total = ir.load(self.totals, at + lane, self.lanes)
            total = k.let("total", total + ir.load(self.partial, at + lane, self.lanes))
            mask = ir.TRUE
            if self.variant.along_rows:
                first, *rest = (ir.shuffle(total, i) for i in range(self.lanes))
                total = sum(rest, first)
            else:
                mask = lanes_below(channel + lane, self.lanes, self.end, self.variant.ragged)
            to = ir.dot([self.slice, channel + lane, *tap], strides)
            k.store(dst, to, ir.cast(total, dst.scalar), strides[1], mask)
