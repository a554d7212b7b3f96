"""Pooling and its gradients. Each result gathers what it needs, with lanes along the channels."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ..._problems.problem import Pool
from ...ir import _dsl as ir
from .._epilogue import Access, Fusion, parameter_values
from .._plan import Plan, Tensors, ceil_div, stride_values
from .._recipe import kernel_writer
from .._schedule import Schedule
from .._target import Target
from .._types import SCALARS
from . import jobs
from .source import Source, lanes_below
from .walk import Lattice, walks

_MAX_UNROLLED_TAPS = 9


class _Variant(NamedTuple):
    kind: str
    backward: bool
    count_padding: bool
    rank: int
    dilated: bool
    unrolled: tuple[int, ...] | None  # a small kernel, whose whole windows need no loop
    type: ir.Type
    vectors: int
    src: Source
    indices: Access | None
    fusion: Fusion
    ragged: bool


class _Axis(NamedTuple):
    """A pooling's axis as its forward pass has it."""

    extent: ir.Expr
    windows: ir.Expr
    kernel: ir.Expr
    stride: ir.Expr
    dilation: ir.Expr
    before: ir.Expr
    after: ir.Expr

    @property
    def real_end(self) -> ir.Expr:
        return self.extent + ir.minimum(self.after, 0)

    def origin(self, window: ir.Expr) -> ir.Expr:
        return window * self.stride - self.before

    def taps_below(self, window: ir.Expr, end: ir.Value) -> ir.Expr:
        taps = ir.ceil_div(end - self.origin(window), self.dilation)
        return ir.minimum(ir.maximum(taps, 0), self.kernel)

    def divisor(self, window: ir.Expr, count_padding: bool) -> ir.Expr:
        if count_padding:
            return self.taps_below(window, self.extent + self.after)
        return ir.maximum(self.taps_below(window, self.real_end) - self.taps_below(window, 0), 0)


def plan(problem: Pool, tensors: Tensors, target: Target, schedule: Schedule) -> Plan:
    lanes, channels = target.vector_bytes // problem.sum_type.itemsize, problem.channels
    src, lattice = Source.of("src", tensors, 1), Lattice.of(problem.batch, problem.axes, False)
    indices = Access.of("indices", tensors["indices"], 1) if "indices" in tensors else None
    fitting = (v for v in (4, 2) if src.is_dense and not indices and channels % (v * lanes) == 0)
    vectors = next(fitting, 1)
    taps = math.prod(min(axis.kernel, max(axis.src, axis.dst)) for axis in problem.axes)
    budget = max(jobs.JOB_CYCLES // 2 // taps, 1) * lanes
    chunk = jobs.even_part(channels, budget if src.is_dense else lanes, vectors * lanes)
    box = lattice.box(budget // chunk)
    values = stride_values(tensors) | lattice.values(box)
    values |= {"channels": channels, "chunk": chunk, "chunks": ceil_div(channels, chunk)}
    kernel = tuple(axis.kernel for axis in problem.axes)
    dilated = any(axis.dilation > 1 for axis in problem.axes)
    small = math.prod(kernel) <= _MAX_UNROLLED_TAPS and src.is_dense and channels % lanes == 0
    variant = _Variant(
        problem.kind,
        problem.backward,
        problem.count_padding,
        len(problem.axes),
        dilated,
        kernel if small and not (dilated or problem.backward or indices) else None,
        ir.Type(SCALARS[problem.sum_type], lanes),
        vectors,
        src,
        indices,
        Fusion.of(problem.epilogue, tensors, 1),
        ragged=channels % lanes != 0,
    )
    count = math.prod(lattice.counts(box)) * values["chunks"]
    run = jobs.launch(_kernel(variant), values | parameter_values(problem.epilogue), count, target)
    return Plan(f"{target.path}:{problem.kind}_pool", (run,))


@kernel_writer
def _kernel(variant: _Variant) -> ir.Kernel:
    k, lanes = (
        ir.Builder(f"{variant.kind}_pool" + "_backward" * variant.backward),
        variant.type.lanes,
    )
    ends = ("dst", "src") if variant.backward else ("src", "dst")
    fields = (*ends, "kernel", "stride", "dilation", "before", "after")
    axes = [_Axis(*(k.argument(f"axis_{f}{i + 1}") for f in fields)) for i in range(variant.rank)]
    if not variant.dilated:
        axes = [axis._replace(dilation=ir.index(1)) for axis in axes]
    channels, chunk = k.argument("channels"), k.argument("chunk")
    with jobs.each_job(k, jobs.worker(k)) as job, ExitStack() as nest:
        box_index, part = jobs.unflatten(k, job, (0, k.argument("chunks", low=1)))
        position, ranges = [], []
        for i, walk in enumerate(walks(k, box_index, variant.rank)):
            position.append(
                nest.enter_context(k.loop("at", walk.dst + walk.length, start=walk.dst))
            )
            if i:
                found = (_windows_over if variant.backward else _real_taps)(
                    axes[i - 1], position[-1]
                )
                ranges.append((k.let("low", found[0]), k.let("high", found[1])))
        end = ir.minimum((part + 1) * chunk, channels)
        with k.loop("c", end, start=part * chunk, step=variant.vectors * lanes) as c:
            _Writer(k, variant, axes, position, ranges, c).write()
    return jobs.finish(k, lanes, reserved_regs=6)


def _real_taps(axis: _Axis, window: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    return axis.taps_below(window, 0), axis.taps_below(window, axis.real_end)


def _windows_over(axis: _Axis, x: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """The windows whose span holds element `x`."""
    reach = (axis.kernel - 1) * axis.dilation
    low = ir.maximum(ir.ceil_div(x + axis.before - reach, axis.stride), 0)
    high = ir.minimum(ir.ceil_div(x + axis.before + 1, axis.stride), axis.windows)
    return low, ir.select(x < axis.real_end, high, 0)


class _Writer(NamedTuple):
    """One position of the result, and the vectors of channels from `c` on."""

    k: ir.Builder
    variant: _Variant
    axes: list[_Axis]
    position: list[ir.Expr]
    ranges: list[tuple[ir.Expr, ir.Expr]]
    c: ir.Expr

    def write(self) -> None:
        k, fusion, lanes = self.k, self.variant.fusion, self.variant.type.lanes
        if self.variant.backward:
            results = self.gradients()
        else:
            results = self.maxima() if self.variant.kind == "max" else self.averages()
        for v, value in enumerate(results):
            place = self.place(self.position[1:], v * lanes)
            fusion.store(k, value, fusion.offsets(k, place), self.mask)

    @property
    def mask(self) -> ir.Expr:
        lanes, channels = self.variant.type.lanes, self.k.argument("channels")
        return lanes_below(self.c, lanes, channels, self.variant.ragged)

    def place(self, spatial: list[ir.Expr], lane: int = 0) -> list[ir.Expr]:
        return [self.position[0], self.c + lane, *spatial]

    def running(self, name: str, start: float) -> list[ir.Var]:
        first = ir.Const(start, self.variant.type)
        return [self.k.mutable(name, first) for _ in range(self.variant.vectors)]

    def read(self, spatial: list[ir.Expr]) -> Iterator[ir.Expr]:
        k, src, wanted = self.k, self.variant.src, self.variant.type
        for v in range(self.variant.vectors):
            at = ir.dot(self.place(spatial, v * wanted.lanes), src.strides(k))
            yield k.let("x", src.read(k, at, wanted, lanes_mask=self.mask))

    @contextmanager
    def each(self) -> Iterator[list[ir.Expr]]:
        """Forwards, the real elements of the window; backwards, the windows over the element."""
        with ExitStack() as nest:
            steps = [
                nest.enter_context(self.k.loop("i", high, start=low)) for low, high in self.ranges
            ]
            triples = zip(self.axes, self.position[1:], steps, strict=True)
            elements = [axis.origin(window) + tap * axis.dilation for axis, window, tap in triples]
            yield steps if self.variant.backward else elements

    @property
    def is_whole(self) -> ir.Expr:
        """Whether the window is small, and has no padding in it."""
        if self.variant.unrolled is None:
            return ir.FALSE
        pairs = zip(self.ranges, self.variant.unrolled, strict=True)
        return ir.all_of(ir.equal(high - low, taps) for (low, high), taps in pairs)

    def whole_window(self) -> Iterator[list[ir.Expr]]:
        origin = [axis.origin(at) for axis, at in zip(self.axes, self.position[1:], strict=True)]
        for tap in itertools.product(*map(range, self.variant.unrolled or (0,))):
            yield [x + t for x, t in zip(origin, tap, strict=True)]

    def flat(self, spatial: list[ir.Expr]) -> ir.Expr:
        index = ir.index(0)
        for axis, x in zip(self.axes, spatial, strict=True):
            index = index * axis.extent + x
        return index

    def divisor(self, windows: list[ir.Expr], scalar: ir.Scalar) -> ir.Expr:
        pairs = zip(self.axes, windows, strict=True)
        count = math.prod(
            axis.divisor(window, self.variant.count_padding) for axis, window in pairs
        )
        return self.k.let("divisor", ir.cast(ir.maximum(count, 1), scalar))

    def maxima(self) -> list[ir.Expr]:
        k, (scalar, lanes) = self.k, self.variant.type
        best = self.running(
            "best", -math.inf if scalar.is_float else self.variant.src.access.scalar.limits[0]
        )
        if self.variant.indices is None:
            done = k.mutable("done", self.is_whole)
            with k.when(done):
                # A sum is NaN if a term is, and costs less than testing each.
                checks = self.running("check", -0.0 if scalar.is_float else 0)
                for i, spatial in enumerate(self.whole_window()):
                    for top, check, x in zip(best, checks, self.read(spatial), strict=True):
                        k.assign(top, ir.select(x > top, x, top) if i else x)
                        if scalar.is_float:
                            k.assign(check, check + x)
                total = k.let("total", functools.reduce(operator.add, checks))
                k.assign(done, ~ir.call("any", ir.unequal(total, total), returns=ir.TRUE.type))
            with k.when(~done), self.each() as spatial:
                for top, x in zip(best, self.read(spatial), strict=True):
                    k.assign(top, _with_nan(ir.select(x > top, x, top), x))
            return list(best)
        where = k.mutable("where", ir.Const(-1, ir.Type(ir.Scalar.S64, lanes)))
        with self.each() as spatial:
            (top,), (x,) = best, self.read(spatial)
            first_nan = ir.unequal(x, x) & ir.equal(top, top)
            wins = k.let("wins", (x > top) | first_nan | (where < 0))
            k.assign(where, ir.select(wins, self.flat(spatial), where))
            k.assign(top, ir.select(wins, x, top))
        indices, strides = self.variant.indices.bind(k)
        k.store(
            indices, ir.dot(self.place(self.position[1:]), strides), where, strides[1], self.mask
        )
        return list(best)

    def averages(self) -> list[ir.Expr]:
        sums, summed = self.running("sum", 0), self.variant.type.scalar

        def add(spatial: list[ir.Expr]) -> None:
            for total, x in zip(sums, self.read(spatial), strict=True):
                self.k.assign(total, total + x)

        with self.k.when(self.is_whole):
            for spatial in self.whole_window():
                add(spatial)
        with self.k.otherwise(), self.each() as spatial:
            add(spatial)
        exact = ir.Scalar.F64 if summed.size == 8 else ir.Scalar.F32
        divisor = self.divisor(self.position[1:], exact)
        return [ir.cast(total, exact) / divisor for total in sums]

    def gradients(self) -> list[ir.Expr]:
        k, sums, (scalar, lanes) = self.k, self.running("sum", 0), self.variant.type
        with self.each() as windows:
            triples = zip(self.axes, windows, self.position[1:], strict=True)
            on_tap = (ir.equal((x - a.origin(window)) % a.dilation, 0) for a, window, x in triples)
            with k.when(ir.all_of(on_tap)):
                for total, x in zip(sums, self.read(windows), strict=True):
                    if self.variant.indices is None:
                        k.assign(total, total + x / self.divisor(windows, scalar))
                        continue
                    indices, strides = self.variant.indices.bind(k)
                    at = ir.dot(self.place(windows), strides)
                    winner = ir.load(indices, at, lanes, strides[1], self.mask)
                    mine = ir.equal(winner, self.flat(self.position[1:]))
                    k.assign(total, total + ir.select(mine, x, 0))
        return list(sums)


def _with_nan(top: ir.Expr, x: ir.Expr) -> ir.Expr:
    """NaN where `x` is. All bits set are a NaN, so this costs a comparison and an `or`."""
    if not top.type.scalar.is_float:
        return top
    bits = ir.Type(ir.Scalar.S64 if top.type.scalar.size == 8 else ir.Scalar.S32, top.type.lanes)
    return ir.bitcast(ir.select(ir.unequal(x, x), -1, ir.bitcast(top, bits)), top.type)
