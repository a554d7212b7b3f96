"""A product as its tiles see it.

Each sum runs over `terms` (taps, or the matrices of a batch), and within a term over `inner`
elements (channels), which are padded with zeros to `padded`. A loader gathers the left matrix as
the kernel runs. The right one is packed beforehand.
"""

from collections.abc import Callable
from typing import NamedTuple

from ... import _sizes as sizes
from ...ir import _dsl as ir
from .._epilogue import Access
from .._instructions import general
from .._long_sums import BLOCK, LongSums
from .._plan import ceil_div, is_ragged, round_up
from .index import Divisor, unravel
from .tiling import LONGEST_PLAIN_SUM, RUN, Arithmetic, Tiling

PACKED = "packed"

Loader = Callable[[ir.Expr, ir.Expr, int, ir.Expr], ir.Expr]  # of term, inner, lanes and mask
Storer = Callable[[ir.Expr, ir.Expr, ir.Expr], None]  # of column, sums and mask
Runs = Callable[[ir.Expr], tuple[ir.Expr, ir.Expr]]  # where a term begins, and if it is real


class DenseRows(NamedTuple):
    """A left matrix whose terms an instruction can read as they are stored."""

    buffer: ir.Buffer
    runs: Callable[[ir.Expr], Runs]  # of a row
    pitch: ir.Expr | None = None  # between rows, if it suits 2D block reads


class ProductOperands(NamedTuple):
    """One matrix product in a kernel. `loader` and `storer` take a row of the result."""

    terms: ir.Expr
    packed_row: Callable[[ir.Expr], ir.Expr]  # where a term begins in the packed matrix
    loader: Callable[[ir.Expr], Loader]
    storer: Callable[[ir.Expr], Storer]
    span: tuple[ir.Expr, ir.Expr] | None = None  # the part of a folded sum to take, if not all
    # Whether a row's term is real, not padding. It is given if the sums need compensation.
    is_real: Callable[[ir.Expr, ir.Expr], ir.Expr] | None = None
    dense: DenseRows | None = None


class ProductLayout(NamedTuple):
    """What a kernel knows of its product's shape."""

    arithmetic: Arithmetic
    tiling: Tiling
    folded: bool  # terms are so short that one step takes several
    ragged_inner: bool
    ragged_columns: bool
    short_inner: int = 0  # `inner`, where it is folded and one run holds it
    long: bool = False  # its sums are taken in blocks

    @classmethod
    def of(
        cls,
        arithmetic: Arithmetic,
        tiling: Tiling,
        terms: int,
        inner: int,
        n: int,
        folded: bool = False,
    ) -> "ProductLayout":
        # The compiler finds dp4a by its pattern, which a byte known to be 0 would break.
        by_pattern = arithmetic.instruction.depth > 1 and not arithmetic.instruction.is_collective
        short = folded and not by_pattern and not sizes.is_free(inner) and inner <= RUN
        long = arithmetic.sums.is_float and terms * inner > LONGEST_PLAIN_SUM
        layout = cls(arithmetic, tiling, folded, False, False, inner if short else 0, long)
        ragged = not sizes.are_same(inner, layout.padded(inner))
        return layout._replace(ragged_inner=ragged, ragged_columns=is_ragged(n, layout.store_lanes))

    @property
    def depth(self) -> int:
        return self.tiling.depth or self.arithmetic.fragment_depth

    @property
    def store_lanes(self) -> int:
        return 8 if self.arithmetic.sub_group else RUN

    @property
    def interleave(self) -> int:
        """How many neighbours in a sum stay together in the packed matrix."""
        return self.depth if self.arithmetic.sub_group else 1

    def padded(self, inner: int) -> int:
        return round_up(inner, RUN if self.folded else self.depth)

    def values(self, matrices: int, length: int, inner: int, n: int) -> dict[str, int]:
        """The arguments for so many packed matrices, each with `length` rows that count."""
        pitch = round_up(length, self.depth)
        return {
            "inner": inner,
            "padded": self.padded(inner),
            "block_terms": sizes.floor_log2(sizes.maximum(BLOCK // sizes.maximum(inner, 1), 1))[1],
            "n": n,
            "blocks": ceil_div(n, self.tiling.columns),
            "columns": self.tiling.columns,
            "interleave": self.interleave,
            "matrices": matrices,
            "pitch": pitch,
            "packed_rows": matrices * pitch,
        }


class TileWalk(NamedTuple):
    """What both kinds of tile share: stepping through the sum, loading and storing."""

    k: ir.Builder
    layout: ProductLayout
    operands: ProductOperands
    first_row: ir.Expr
    block: ir.Expr

    def span(self) -> tuple[ir.Expr, ir.Expr]:
        """The flat indices of the sum."""
        whole = self.operands.terms * self.k.argument("padded")
        return self.operands.span or (ir.Const(0, whole.type), whole)

    def split(self, at: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The term and the inner index of a flat one."""
        if isinstance(self.operands.terms, ir.Const):  # there is only one
            return ir.Const(0, at.type), at
        if self.layout.short_inner:
            return self.k.let("term", at // RUN), ir.Const(0, at.type)
        term, inner = unravel(self.k, at, [Divisor.argument(self.k, "padded")])
        return term, inner

    def long_sums(self, sums: list[list[ir.Var]]) -> LongSums:
        return LongSums(self.k, [total for row in sums for total in row], self.layout.long)

    def begins_block(self, term: ir.Expr, inner: ir.Expr) -> ir.Expr:
        """Whether a block of a long sum begins here. No tiling moves these places.

        A folded sum counts as one term. Otherwise a block is part of a term, or `block_terms`
        whole ones, which is a power of two.
        """
        at_term = ir.equal(term & (self.k.argument("block_terms") - 1), 0)
        return ir.equal(inner % BLOCK, 0) & (ir.TRUE if self.layout.folded else at_term)

    def clamped(self, row: ir.Expr) -> ir.Expr:
        """Rows past the last repeat it, so that their loads need no mask."""
        return self.k.let("row", ir.minimum(self.first_row + row, self.k.argument("m") - 1))

    def load(self, loader: Loader, term: ir.Expr, inner: ir.Expr, lanes: int) -> ir.Expr:
        mask = term < self.operands.terms if self.layout.folded else ir.TRUE
        if self.layout.ragged_inner:
            mask &= ir.ramp(inner, lanes) < (self.layout.short_inner or self.k.argument("inner"))
        return loader(term, inner, lanes, mask)

    def packed(self, term: ir.Expr, inner: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        """Where the tile's columns lie for the step that begins there."""
        row = self.block * self.k.argument("packed_rows") + self.operands.packed_row(term) + inner
        buffer = self.k.buffer(PACKED, self.layout.arithmetic.weights)
        return buffer, self.k.let("panel", row * self.layout.tiling.columns)

    def store(self, row: ir.Expr, columns: list[ir.Value], sums: list[ir.Var]) -> None:
        """Stores a row's vectors of sums, which begin at those columns of the tile."""
        k = self.k
        row = self.k.let("row", self.first_row + row)
        with k.when(row < k.argument("m")):
            storer = self.operands.storer(row)
            for offset, value in zip(columns, sums, strict=True):
                column = k.let("column", self.block * self.layout.tiling.columns + offset)
                with k.when(column < k.argument("n")):
                    mask = ir.ramp(column, value.type.lanes) < k.argument("n")
                    storer(column, value, mask if self.layout.ragged_columns else ir.TRUE)


class LeftMatrix(NamedTuple):
    """The left matrix's array, and the type that the instruction takes it in."""

    access: Access
    has_zero_point: bool
    scalar: ir.Scalar

    @property
    def keeps_zero_point(self) -> bool:
        """An instruction that takes bytes gets them as stored, and the sums are compensated."""
        return self.has_zero_point and self.scalar.size == 1

    def dense_rows(
        self,
        k: ir.Builder,
        step: ir.Expr,
        runs: Callable[[ir.Expr], Runs],
        pitch: ir.Expr | None = None,
    ) -> DenseRows | None:
        """None unless neighbours in a sum, which lie `step` apart, can be read as words."""
        is_dense = isinstance(step, ir.Const) and step.value == 1
        if is_dense and self.access.scalar is self.scalar:
            return DenseRows(self.access.bind(k)[0], runs, pitch)
        return None

    def load(
        self, k: ir.Builder, at: ir.Expr, step: ir.Expr, channel: ir.Expr, lanes: int, mask: ir.Expr
    ) -> ir.Expr:
        """The elements less their zero point, and 0 where the mask is false."""
        buffer, _ = self.access.bind(k)
        value = ir.cast(ir.load(buffer, at, lanes, step, mask), self.scalar)
        if not self.has_zero_point or self.keeps_zero_point:
            return value
        zeros = k.buffer("src_zero_point", ir.Scalar.S32)
        stride = k.argument("src_zero_point_stride0")
        return value - ir.cast(ir.load(zeros, channel * stride, lanes, stride, mask), self.scalar)


def load_aligned(buffer: ir.Buffer, at: ir.Expr, lanes: int) -> ir.Expr:
    """From a plan's own memory, where a vector is known to be aligned to its size."""
    loaded = ir.Type(buffer.scalar, lanes)
    return ir.call(f"dn_load_aligned_{loaded}", ir.address(buffer, at), returns=loaded, pure=False)


def multiply_add(a: ir.Expr, b: ir.Expr, sums: ir.Expr) -> ir.Expr:
    """For operands that have the type of the sums."""
    return general("gpu", sums.type.scalar)(a, b, sums)
