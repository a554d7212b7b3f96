"""The sub-group tile: each work-item owns rows, and all share weights that come by block reads.

One step multiplies 32 bytes of a work-item's row by a fragment of 8 columns, 32 bytes of each.
That is the shape of dpas, with the weights as its first operand; dp4a and mad take the same step
word by word, with each weight broadcast from the work-item that holds it.

dpas is so quick that every other instruction counts. So each term first goes through an interior
loop, which has no masks and no branches. The general loop takes what that leaves: the last few
channels, and whole terms in which some row of the sub-group meets padding or is not aligned.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...ir import _dsl as ir
from .._long_sums import BLOCK
from . import compensation
from .operands import DenseRows, TileWalk
from .tiling import FRAGMENT_BYTES, FRAGMENT_COLUMNS, RUN, Arithmetic

_WORDS = FRAGMENT_BYTES // 4
_S32 = ir.Scalar.S32
_U32 = ir.Scalar.U32
_LONGEST_LOAD = 16  # in bytes
_INTERIOR_STEPS = 2  # together they read a cache line of each row


def sub_group_tile(walk: TileWalk, item: ir.Expr) -> None:
    k = walk.k
    layout = walk.layout
    tiling = walk.layout.tiling
    arithmetic = layout.arithmetic
    depth = layout.depth
    size = arithmetic.sub_group
    first = k.let("first", item // size * (size * tiling.item_rows) + item % size)
    rows = [first + i * size for i in range(tiling.item_rows)]
    loaders = [walk.operands.loader(walk.clamped(row)) for row in rows]
    columns: list[ir.Value] = [*range(0, tiling.columns, FRAGMENT_COLUMNS)]
    zero = ir.Const(0, ir.Type(arithmetic.sums, FRAGMENT_COLUMNS))
    sums = [[k.mutable("sum", zero) for _ in columns] for _ in rows]
    long_sums = walk.long_sums(sums)
    lanes = RUN if layout.folded else _LONGEST_LOAD // arithmetic.src.size
    offsets = range(0, depth, lanes)
    dense = walk.operands.dense if arithmetic.instruction.is_collective else None

    def gather(runs: list[tuple[ir.Expr, ir.Expr]]) -> list[ir.Expr]:
        left = []
        for loader in loaders:
            parts = (k.let("run", walk.load(loader, *run, lanes)) for run in runs)
            left.append(k.let("a", ir.vector(*(_as_words(part) for part in parts))))
        return left

    def step(left: list[ir.Expr], packed: ir.Buffer, panel: ir.Expr) -> None:
        multiply = _whole_fragment if arithmetic.instruction.is_collective else _word_by_word
        for i, column in enumerate(columns):
            fragment = ir.address(packed, panel + column * depth)
            multiply(k, arithmetic, fragment, left, [row_sums[i] for row_sums in sums])

    def carry(term: ir.Expr, inner: ir.Expr) -> None:
        if layout.long:
            long_sums.carry(walk.begins_block(term, inner))

    @contextmanager
    def blocks(term: ir.Expr, end: ir.Expr) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """Cuts a term where a long sum is carried, which keeps that out of the interior loop."""
        if not layout.long:
            yield ir.Const(0, end.type), end
            return
        with k.loop("block", end, step=BLOCK) as start:
            carry(term, start)
            yield start, ir.minimum(start + BLOCK, end)

    if layout.folded:
        start, stop = walk.span()
        with k.loop("at", stop, start, depth) as at, k.group(ir.MASK_GROUP):
            carry(ir.Const(0, at.type), at)
            left = gather([walk.split(at + offset) for offset in offsets])
            step(left, *walk.packed(ir.Const(0, at.type), at))
    else:
        with k.loop("term", walk.operands.terms) as term, k.group(ir.MASK_GROUP):
            done: ir.Expr = ir.Const(0, term.type)
            if dense:
                done, read = _interior(walk, dense, rows, term)
                with blocks(term, done) as (start, stop):
                    with k.loop("inner", stop, start, _INTERIOR_STEPS * depth) as inner:
                        packed, panel = walk.packed(term, inner)
                        for offset in range(0, _INTERIOR_STEPS * depth, depth):
                            step(read(inner, offset), packed, panel + offset * tiling.columns)
            with k.loop("inner", k.argument("padded"), done, depth) as inner:
                carry(term, inner)
                left = gather([(term, inner + offset) for offset in offsets])
                step(left, *walk.packed(term, inner))

    long_sums.finish()
    for row, row_sums in zip(rows, sums, strict=True):
        compensation.compensate(walk, row, row_sums)
        walk.store(row, columns, row_sums)


def _interior(
    walk: TileWalk, dense: DenseRows, rows: list[ir.Expr], term: ir.Expr
) -> tuple[ir.Expr, Callable[[ir.Expr, int], list[ir.Expr]]]:
    """How many of the term's elements the interior loop takes, and how it reads each row's."""
    k = walk.k
    size = dense.buffer.scalar.size
    whole = k.argument("inner") & -(_INTERIOR_STEPS * walk.layout.depth)

    def is_aligned(at: ir.Expr, alignment: int) -> ir.Expr:
        low_bits = ir.call("dn_low_address", ir.address(dense.buffer, at), returns=ir.Type(_S32))
        return ir.equal(low_bits & (alignment - 1), 0)

    def words(function: str, *arguments: ir.Expr) -> ir.Expr:
        return k.let("a", ir.call(function, *arguments, returns=ir.Type(_S32, _WORDS), pure=False))

    if dense.pitch is not None:
        start = k.let("start", dense.runs(ir.Const(0, term.type))(term)[0])
        surface = ir.address(dense.buffer, start), whole * size, k.argument("m"), dense.pitch * size
        first_lane = ir.Const(0, ir.Type(_U32))
        top = ir.call("sub_group_broadcast", walk.first_row + rows[0], first_lane, pure=False)
        top = k.let("top", top)
        tops = [top + i * walk.layout.arithmetic.sub_group for i in range(len(rows))]
        return k.let("done", ir.select(is_aligned(start, 64), whole, 0)), lambda inner, offset: [
            words("dn_read_rows_2d", *surface, (inner + offset) // (4 // size), y) for y in tops
        ]

    runs = [dense.runs(walk.clamped(row))(term) for row in rows]
    suits = ir.cast(ir.all_of(is_real & is_aligned(at, 4) for at, is_real in runs), _S32)
    all_suit = ir.unequal(ir.call("sub_group_all", suits, pure=False), 0)
    starts = [k.let("start", at * size) for at, _ in runs]
    base = ir.address(dense.buffer, 0)
    return k.let("done", ir.select(all_suit, whole, 0)), lambda inner, offset: [
        words("dn_read_row", base, at + inner * size + offset * size) for at in starts
    ]


def _as_words(run: ir.Expr) -> ir.Expr:
    return run if run.type.scalar.size == 4 else ir.bitcast(run, ir.Type(_S32, run.type.size // 4))


def _block_read(fragment: ir.Expr, result: ir.Type) -> ir.Expr:
    """Element i of the fragment goes to work-item i % size, as its component i // size."""
    scalar = ir.Scalar.U16 if result.scalar.size == 2 else _U32
    read = ir.Type(scalar, result.lanes)
    return ir.bitcast(ir.call(f"dn_block_read_{read}", fragment, returns=read, pure=False), result)


def _whole_fragment(
    k: ir.Builder,
    arithmetic: Arithmetic,
    fragment: ir.Expr,
    left: list[ir.Expr],
    sums: list[ir.Var],
) -> None:
    def carrier(scalar: ir.Scalar, bits: int) -> ir.Type:
        return ir.Type(ir.Scalar(f"{'u' if scalar is ir.Scalar.U8 else 's'}{bits}"), 8)

    held = carrier(arithmetic.weights, 8 * FRAGMENT_BYTES // arithmetic.sub_group)
    weights = k.let("weights", _block_read(fragment, held))
    for words, total in zip(left, sums, strict=True):
        row = ir.bitcast(words, carrier(arithmetic.src, 32))
        k.assign(total, arithmetic.instruction(weights, row, total))


def _word_by_word(
    k: ir.Builder,
    arithmetic: Arithmetic,
    fragment: ir.Expr,
    left: list[ir.Expr],
    sums: list[ir.Var],
) -> None:
    size = arithmetic.sub_group
    held = ir.Type(arithmetic.sums, FRAGMENT_COLUMNS * _WORDS // size)
    weights = k.let("weights", _block_read(fragment, held))

    def word(i: int) -> ir.Expr:
        owner = ir.Const(i % size, ir.Type(_U32))
        return ir.call("sub_group_broadcast", ir.shuffle(weights, i // size), owner, pure=False)

    for i in range(_WORDS):
        b = k.let("b", ir.vector(*(word(c * _WORDS + i) for c in range(FRAGMENT_COLUMNS))))
        for words, total in zip(left, sums, strict=True):
            k.assign(total, arithmetic.instruction(ir.shuffle(words, i), b, total))
