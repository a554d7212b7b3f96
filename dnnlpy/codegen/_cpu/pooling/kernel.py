"""The kernel of pooling and its gradients.

Each result gathers what it needs, so no two jobs write to one place. Lanes run along the channels.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ...._problems.pool import MAX_LAST_NAN
from ....ir import _dsl as ir
from ..._epilogue import Access, Fusion
from ..._long_sums import BlockedSums
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared.source import Source, lanes_below
from ..shared.walk import walks
from .windows import AVERAGE_BLOCK, PoolAxis, Reducer


class PoolVariant(NamedTuple):
    kind: str
    backward: bool
    count_padding: bool
    rank: int
    dilated: bool
    type: ir.Type  # of a vector of sums or maxima
    vectors: int
    src: Source
    indices: Access | None
    index_type: ir.Scalar  # the type in which it follows where a maximum lies
    fusion: Fusion
    ragged: bool  # the channels do not fill the last vector
    long: bool  # it sums in blocks
    whole_planes: bool  # it sums each plane as one run, in the order of `pool_planes.py`


@kernel_writer
def kernel(variant: PoolVariant) -> ir.Kernel:
    k = ir.Builder(f"{variant.kind}_pool" + "_backward" * variant.backward)
    lanes = variant.type.lanes
    axes = [PoolAxis.of(k, i + 1, variant.dilated, variant.backward) for i in range(variant.rank)]
    chunk = k.argument("chunk")
    with jobs.each_job(k, jobs.worker(k)) as job, ExitStack() as nest:
        box_index, part = jobs.unflatten(k, job, (0, k.argument("chunks", low=1)))
        position = []
        ranges = []
        for walk, axis in zip(walks(k, box_index, variant.rank), [None, *axes], strict=True):
            at = nest.enter_context(k.loop("at", walk.dst + walk.length, start=walk.dst))
            position.append(at)
            if axis is not None:
                low, high = (
                    axis.windows_over(at)
                    if variant.backward
                    else axis.real_taps(at, variant.src.is_extended)
                )
                ranges.append((k.let("low", low), k.let("high", high)))
        end = ir.minimum((part + 1) * chunk, k.argument("channels"))
        with k.loop("c", end, start=part * chunk, step=variant.vectors * lanes) as c:
            _PoolResult(k, variant, axes, position, ranges, c).write()
    return jobs.finish(k, lanes, reserved_regs=6)


class _PoolResult(NamedTuple):
    """One position of the result, in the vectors of channels from `c` on."""

    k: ir.Builder
    variant: PoolVariant
    axes: list[PoolAxis]
    position: list[ir.Expr]  # in the batch, and along each axis
    ranges: list[tuple[ir.Expr, ir.Expr]]  # along each axis, what `each` loops over
    c: ir.Expr

    def write(self) -> None:
        variant = self.variant
        if variant.backward:
            results = self.gradients()
        elif variant.kind == "avg":
            results = self.averages()
        else:
            results = self.indexed_maximum(variant.indices) if variant.indices else self.reduced()
        for v, value in enumerate(results):
            place = self.place(self.position[1:], v * variant.type.lanes)
            variant.fusion.store(self.k, value, variant.fusion.offsets(self.k, place), self.mask)

    @property
    def mask(self) -> ir.Expr:
        channels = self.k.argument("channels")
        return lanes_below(self.c, self.variant.type.lanes, channels, self.variant.ragged)

    def place(self, spatial: list[ir.Expr], lane: int = 0) -> list[ir.Expr]:
        return [self.position[0], self.c + lane, *spatial]

    def running(self, name: str, start: float) -> list[ir.Var]:
        first = ir.Const(start, self.variant.type)
        return [self.k.mutable(name, first) for _ in range(self.variant.vectors)]

    def read(self, spatial: list[ir.Expr]) -> Iterator[ir.Expr]:
        src = self.variant.src
        for v in range(self.variant.vectors):
            at = ir.dot(self.place(spatial, v * self.variant.type.lanes), src.strides(self.k))
            yield self.k.let("x", src.read(self.k, at, self.variant.type, lanes_mask=self.mask))

    @contextmanager
    def each(self) -> Iterator[list[ir.Expr]]:
        """Loops over the window's real elements, or backwards over the element's windows."""
        with ExitStack() as nest:
            steps = [
                nest.enter_context(self.k.loop("i", high, start=low)) for low, high in self.ranges
            ]
            triples = zip(self.axes, self.position[1:], steps, strict=True)
            elements = [axis.origin(window) + tap * axis.dilation for axis, window, tap in triples]
            yield steps if self.variant.backward else self.located(elements)

    @contextmanager
    def each_term(self, sums: list[ir.Var]) -> Iterator[list[ir.Expr]]:
        """As `each`, around code that adds to `sums`."""
        k = self.k
        blocks = BlockedSums(k, sums, AVERAGE_BLOCK, self.variant.long)
        term = k.mutable("term", 0)
        with self.each() as spatial:
            blocks.reach(term)
            k.assign(term, term + 1)
            yield spatial
        blocks.finish()

    @property
    def reducer(self) -> Reducer:
        variant = self.variant
        return Reducer.of(variant.kind, variant.type, variant.src.access.scalar, variant.long)

    def reduced(self) -> list[ir.Expr]:
        """The window's maxima or sums, by loops over its real elements."""

        def read(taps: list[ir.Expr]) -> Iterator[ir.Expr]:
            triples = zip(self.axes, self.position[1:], [*taps[1:], taps[0]], strict=True)
            return self.read(self.located([a.origin(at) + t * a.dilation for a, at, t in triples]))

        ranges = [self.ranges[-1], *self.ranges[:-1]]
        return self.reducer.reduce(self.k, self.variant.vectors, ranges, read)

    def located(self, places: list[ir.Expr]) -> list[ir.Expr]:
        return self.variant.src.locate(self.k, places, [axis.extent for axis in self.axes])[0]

    def flat(self, spatial: list[ir.Expr]) -> ir.Expr:
        return jobs.flatten(spatial, [axis.extent for axis in self.axes])

    def divisor(self, windows: list[ir.Expr], scalar: ir.Scalar) -> ir.Expr:
        pairs = zip(self.axes, windows, strict=True)
        count = math.prod(axis.divisor(at, self.variant.count_padding) for axis, at in pairs)
        return self.k.let("divisor", ir.cast(ir.maximum(count, 1), scalar))

    def indexed_maximum(self, indices: Access) -> list[ir.Expr]:
        """Also stores where the maximum lies."""
        k = self.k
        lanes = self.variant.type.lanes
        best = self.reducer.start(k, self.variant.vectors)
        # The first real element wins if none is above the lowest value.
        is_empty = ~ir.all_of(low < high for low, high in self.ranges)
        parts = zip(self.axes, self.position[1:], self.ranges, strict=True)
        corner = [axis.origin(at) + low * axis.dilation for axis, at, (low, _) in parts]
        first = k.let("first", ir.select(is_empty, -1, self.flat(corner)))
        places = [k.mutable("where", self.as_index(first)) for _ in best]
        with self.each() as spatial:
            here = k.let("here", self.as_index(self.flat(spatial)))
            for top, where, x in zip(best, places, self.read(spatial), strict=True):
                if self.variant.kind == MAX_LAST_NAN:
                    wins = k.let("wins", (x > top) | ir.unequal(x, x))
                else:
                    wins = k.let("wins", ~(x <= top) & ir.equal(top, top))  # the first NaN wins
                k.assign(where, ir.select(wins, here, where))
                k.assign(top, ir.select(wins, x, top))
        buffer, strides = indices.bind(k)
        for v, where in enumerate(places):
            at = ir.dot(self.place(self.position[1:], v * lanes), strides)
            k.store(buffer, at, ir.cast(where, buffer.scalar), strides[1], self.mask)
        return list(best)

    def as_index(self, flat: ir.Expr) -> ir.Expr:
        return ir.broadcast(ir.cast(flat, self.variant.index_type), self.variant.type.lanes)

    def averages(self) -> list[ir.Expr]:
        sums = self.plane_sums() if self.variant.whole_planes else self.reduced()
        divisor = self.divisor(self.position[1:], self.reducer.quotient)
        return [self.k.let("average", ir.cast(s, self.reducer.quotient) / divisor) for s in sums]

    def plane_sums(self) -> list[ir.Expr]:
        sums = self.running("sum", 0)
        with self.each_term(sums) as spatial:
            for total, x in zip(sums, self.read(spatial), strict=True):
                self.k.assign(total, total + x)
        return list(sums)

    def gradients(self) -> list[ir.Expr]:
        sums = self.running("sum", 0)
        with self.each_term(sums) as windows:
            triples = zip(self.axes, windows, self.position[1:], strict=True)
            on_tap = (ir.equal((x - a.origin(window)) % a.dilation, 0) for a, window, x in triples)
            with self.k.when(ir.all_of(on_tap)):
                for v, (total, gradient) in enumerate(zip(sums, self.read(windows), strict=True)):
                    self.k.assign(total, total + self.share(gradient, windows, v))
        return list(sums)

    def share(self, gradient: ir.Expr, windows: list[ir.Expr], v: int) -> ir.Expr:
        """This element's part of one window's gradient, in vector `v`."""
        if self.variant.indices is None:
            return gradient / self.divisor(windows, gradient.type.scalar)
        buffer, strides = self.variant.indices.bind(self.k)
        at = ir.dot(self.place(windows, v * gradient.type.lanes), strides)
        winner = ir.load(buffer, at, gradient.type.lanes, strides[1], self.mask)
        return ir.select(ir.equal(winner, self.flat(self.position[1:])), gradient, 0)
