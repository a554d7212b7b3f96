"""What is compiled into a kernel of matrix products, and the parts of one of its jobs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...._problems.problem import Gemm
from ....ir import _dsl as ir
from ..._epilogue import Fusion
from ..._plan import Tensors, is_ragged
from ..._target import Target
from ..shared import jobs
from ..shared.microkernel import Tile
from ..shared.source import Source

CACHE_WAY = 4096  # rows this far apart fall into one set of the first-level cache
WAYS = 8  # the lines in such a set


class GemmVariant(NamedTuple):
    batch_rank: int
    summing: bool  # the result is the sum of several products
    picked: tuple[str, ...]  # which of "src" and "weights" have offsets
    tile: Tile
    a: Source
    b: Source | None  # None where it is packed already
    b_by_columns: bool  # each column of B is dense, as in the weights of a linear layer
    fusion: Fusion
    staged: bool  # the tile reads a copy of A's rows
    ragged_k: bool
    ragged_n: bool
    a_by_columns: bool  # each column of A is dense, and is staged vector by vector
    sliced: bool = False  # a job takes one round, and the result has an axis for those

    @classmethod
    def of(
        cls, problem: Gemm, tensors: Tensors, tile: Tile, target: Target, packed: bool
    ) -> "GemmVariant":
        last_axis = len(tensors["src"].shape) - 1
        a = Source.of_rows(tensors, last_axis, tile.instruction)
        b = None if packed else Source.of("weights", tensors, last_axis)
        row_bytes = tensors["src"].strides[-2] * tile.staged.size
        crowded = not is_ragged(row_bytes, CACHE_WAY) and row_bytes != 0
        # They fit that set, unless the tile is tall or the following rows are prefetched into it.
        crowded = crowded and (tile.rows >= WAYS or not packed)
        plain_floats = tile.depth == 1 and tile.scalar.is_float and not a.zero_point
        dense_columns = tensors["weights"].strides[-2] == 1
        return cls(
            batch_rank=len(problem.batch),
            summing=problem.terms is not None,
            picked=tuple(name for name in ("src", "weights") if f"{name}_offsets" in tensors),
            tile=tile,
            a=a,
            b=b,
            b_by_columns=b is not None
            and not b.is_dense
            and dense_columns
            and tile.scalar.is_float,
            fusion=Fusion.of(problem.epilogue, tensors, len(problem.batch) + 1).after_products(
                tensors, target
            ),
            staged=crowded or not a.is_ready(tile.staged) or is_ragged(problem.k, tile.depth),
            ragged_k=is_ragged(problem.k, tile.lanes * (1 + tile.takes_float_pairs)),
            ragged_n=is_ragged(problem.n, tile.width),
            a_by_columns=plain_floats and not a.is_dense and tensors["src"].strides[-2] == 1,
        )


class GemmBlock(NamedTuple):
    """The part of the result that a job computes."""

    slice: list[ir.Expr]  # the number of its round, if it takes only one
    batch: list[ir.Expr]
    top: ir.Expr
    left: ir.Expr
    rows: ir.Expr
    panels: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, variant: GemmVariant, job: ir.Expr) -> "GemmBlock":
        counts = k.arguments("count", variant.sliced + variant.batch_rank + 2)
        *leading, outer, inner = jobs.unflatten(k, job, counts)
        # With packed weights a worker keeps to its rows, which it wrote in a model's layer before.
        band, chunk = (inner, outer) if variant.b else (outer, inner)
        top = k.let("top", band * k.argument("rows"))
        left = k.let("left", chunk * k.argument("panels") * variant.tile.width)
        rows = k.let("rows", ir.minimum(k.argument("rows"), k.argument("m") - top))
        remaining = ir.ceil_div(k.argument("n") - left, variant.tile.width)
        panels = k.let("panels", ir.minimum(k.argument("panels"), remaining))
        return cls(leading[: variant.sliced], leading[variant.sliced :], top, left, rows, panels)


class GemmStep(NamedTuple):
    """A block's way through `words` words of the inner axis, from `first` on, in one product."""

    block: GemmBlock
    a: list[ir.Expr]  # the batch coordinates of the two matrices
    b: list[ir.Expr]
    term: ir.Expr
    first: ir.Expr
    words: ir.Expr

    @classmethod
    def of(
        cls, k: ir.Builder, variant: GemmVariant, block: GemmBlock, number: ir.Expr
    ) -> "GemmStep":
        """A step past the last has no words."""
        exists = number < k.argument("steps")
        term, part = jobs.unflatten(k, number, (0, k.argument("steps_per_term")))
        first = k.let("first_word", part * k.argument("depth"))
        words = ir.minimum(k.argument("depth"), k.argument("words") - first)
        words = k.let("words", ir.select(exists, words, 0))
        a, b = _matrices(k, variant, block, term, exists)
        return cls(block, a, b, term, first, words)

    def in_term(self, k: ir.Builder, variant: GemmVariant, term: ir.Expr) -> "GemmStep":
        """The same words of another term."""
        a, b = _matrices(k, variant, self.block, term, ir.TRUE)
        return self._replace(a=a, b=b, term=term)


class Round(NamedTuple):
    """`pieces` pieces from number `first` on, all as long as the first, which is the `head`."""

    k: ir.Builder
    variant: GemmVariant
    head: GemmStep
    first: ir.Expr
    pieces: ir.Expr

    @classmethod
    def of(cls, k: ir.Builder, variant: GemmVariant, block: GemmBlock, number: ir.Expr) -> "Round":
        most = k.argument("round_pieces")
        first = k.let("first_piece", (block.slice[0] if variant.sliced else number) * most)
        pieces = ir.minimum(most, k.argument("steps") - first) if variant.summing else ir.index(1)
        return cls(
            k, variant, GemmStep.of(k, variant, block, first), first, k.let("pieces", pieces)
        )

    @contextmanager
    def each_piece(self) -> Iterator[tuple[ir.Expr, GemmStep]]:
        """Gives a piece's number within the round, and the piece."""
        if not self.variant.summing:
            yield ir.index(0), self.head
            return
        with self.k.loop("piece", self.pieces) as i:  # several pieces are whole terms
            yield i, self.head.in_term(self.k, self.variant, self.head.term + i)

    def piece(self, i: ir.Expr) -> GemmStep:
        """Piece `i`, or the last one."""
        if not self.variant.summing:
            return self.head
        term = self.head.term + ir.minimum(i, self.pieces - 1)
        return self.head.in_term(self.k, self.variant, term)


def _matrices(
    k: ir.Builder, variant: GemmVariant, block: GemmBlock, term: ir.Expr, exists: ir.Expr
) -> list[list[ir.Expr]]:
    def matrix(name: str) -> list[ir.Expr]:
        if name not in variant.picked:
            return [term] if variant.summing else block.batch
        offsets = k.buffer(f"{name}_offsets", ir.Scalar.S64)
        return [k.let("picked", ir.load(offsets, term, mask=exists))]

    return [matrix("src"), matrix("weights")]
