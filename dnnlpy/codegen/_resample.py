"""What the CPU's and the GPU's resampling share: the tables, and the sum over a result's taps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from .. import _sizes as sizes
from .._problems.resample import ResampleProblem
from ..ir import _dsl as ir
from ._epilogue import Access, Fusion, parameter_values
from ._maps import MapAxis, merged_axes, viewed
from ._plan import Tensors, Values, stride_values, strides_of
from ._types import SCALARS

_LEAST_RANK = 5
_MAX_UNROLLED_TAPS = 16


class TapTable(NamedTuple):
    """The indices and weights of one axis."""

    axis: int  # among the kernel's axes
    origin: int  # among the problem's, which names the arrays
    weights: ir.Scalar | None
    unrolled: int | None  # the number of taps, if that is compiled in

    def taps(self, k: ir.Builder) -> ir.Expr:
        return k.argument(f"taps{self.origin}")

    def source_index(self, k: ir.Builder, result: ir.Expr, tap: ir.Value) -> ir.Expr:
        return self._entry(k, "indices", ir.Scalar.S32, result, tap)

    def weight(self, k: ir.Builder, result: ir.Expr, tap: ir.Value, scalar: ir.Scalar) -> ir.Expr:
        assert self.weights is not None
        return ir.cast(self._entry(k, "weights", self.weights, result, tap), scalar)

    def _entry(
        self, k: ir.Builder, kind: str, scalar: ir.Scalar, result: ir.Expr, tap: ir.Value
    ) -> ir.Expr:
        name = f"{kind}{self.origin}"
        return ir.load(k.buffer(name, scalar), ir.dot([result, tap], strides_of(k, name, 2)))


class Sampling(NamedTuple):
    """All that a resampling kernel compiles in."""

    tables: tuple[TapTable, ...]
    src: Access
    fill: ir.Scalar | None
    sum_type: ir.Scalar
    fusion: Fusion

    @property
    def rank(self) -> int:
        return len(self.src.strides)

    def filled(self, k: ir.Builder, inside: ir.Expr, value: ir.Expr) -> ir.Expr:
        if self.fill is None:
            return value
        fill = ir.cast(ir.load(k.buffer("fill", self.fill), 0), self.sum_type)
        return ir.select(inside, value, fill)


def axes_of(problem: ResampleProblem, tensors: Tensors) -> list[MapAxis]:
    return merged_axes(_walked(problem, tensors), problem.axes)


def sampling_of(
    problem: ResampleProblem, tensors: Tensors, axes: Sequence[MapAxis]
) -> tuple[Sampling, tuple[int, ...], Values]:
    """What is compiled in, the result's shape as the kernel sees it, and the arguments."""
    rank = max(len(axes), _LEAST_RANK)
    views = viewed(_walked(problem, tensors), axes, rank)
    taps = {origin: tensors[f"indices{origin}"].shape[1] for origin in problem.axes}
    unrolls = not sizes.is_free(*taps.values()) and set(taps.values()) <= {1, 2, 4}
    unrolls = unrolls and math.prod(taps.values()) <= _MAX_UNROLLED_TAPS
    tables = []
    for axis, (_, _, origin) in enumerate(axes, rank - len(axes)):
        if origin is not None:
            weights = tensors.get(f"weights{origin}")
            unrolled = taps[origin] if unrolls or weights is None else None
            tables.append(TapTable(axis, origin, weights and SCALARS[weights.dtype], unrolled))
    sampling = Sampling(
        tuple(tables),
        Access.of("src", views["src"], rank - 1),
        SCALARS[tensors["fill"].dtype] if "fill" in tensors else None,
        SCALARS[problem.sum_type],
        Fusion.of(problem.epilogue, views, rank - 1),
    )
    values = stride_values({**tensors, **views}) | parameter_values(problem.epilogue)
    values |= {f"taps{origin}": count for origin, count in taps.items()}
    return sampling, views["dst"].shape, values


def _walked(problem: ResampleProblem, tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in ("dst", "src", *problem.epilogue.operands)}


class Footprint:
    """The source elements that the result at `position` sums, along the axes of `tables`.

    The unrolled tables are read here, once for all the sums that follow.
    """

    def __init__(
        self,
        k: ir.Builder,
        sampling: Sampling,
        tables: Sequence[TapTable],
        position: Sequence[ir.Expr],
    ) -> None:
        self.k = k
        self.position = position
        self.scalar = sampling.sum_type
        self.strides = sampling.src.bind(k)[1]
        self.looped = [table for table in tables if table.unrolled is None]
        firsts = {t.axis: k.let("first", t.source_index(k, position[t.axis], 0)) for t in tables}
        self.inside = k.let("inside", ir.all_of(first >= 0 for first in firsts.values()))
        weighted = [table for table in tables if table.weights]
        start = [firsts.get(axis, at) for axis, at in enumerate(position)]
        for table in weighted:
            start[table.axis] = ir.index(0)
        self.start = k.let("start", ir.dot(start, self.strides))
        self.terms: list[tuple[ir.Expr, ir.Expr]] = []  # each is a distance and a weight
        if weighted:
            one = ir.select(self.inside, ir.Const(1, ir.Type(self.scalar)), 0)
            self.terms = [(ir.Const(0, k.index_type), one)]
        for table in weighted:
            if table.unrolled:
                self.terms = [
                    t for i in range(table.unrolled) for t in self._times(self.terms, table, i)
                ]

    def sum(self, lanes: int, read: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
        """`read` loads the source at an offset. The sum is 0 unless the result is `inside`."""
        k = self.k
        total = k.mutable("total", ir.Const(0, ir.Type(self.scalar, lanes)))
        for at, weight in self.each_term():
            value = ir.cast(read(at), self.scalar)
            k.assign(total, value if weight is None else ir.fma(weight, value, total))
        return total

    def each_term(self) -> Iterator[tuple[ir.Expr, ir.Expr | None]]:
        """Writes the caller's body for each offset and weight. A lone, plain tap has no weight."""
        k = self.k
        if not self.terms:
            with k.when(self.inside):
                yield self.start, None
            return
        terms = self.terms
        with ExitStack() as nest:
            for table in self.looped:
                terms = self._times(terms, table, nest.enter_context(k.loop("tap", table.taps(k))))
            for distance, weight in terms:
                with k.when(ir.unequal(weight, 0)):
                    yield self.start + distance, weight

    def _times(
        self, terms: list[tuple[ir.Expr, ir.Expr]], table: TapTable, tap: ir.Value
    ) -> list[tuple[ir.Expr, ir.Expr]]:
        """The terms, each moved and weighted by one tap of one more axis."""
        k, result = self.k, self.position[table.axis]
        step = k.let("step", table.source_index(k, result, tap) * self.strides[table.axis])
        factor = k.let("factor", table.weight(k, result, tap, self.scalar))
        return [(k.let("distance", d + step), k.let("weight", w * factor)) for d, w in terms]
