"""The sub-group tile: each work-item owns rows, and all share weights that come by block reads.

One step multiplies 32 bytes of a work-item's row by a fragment of 8 columns, 32 bytes of each.
That is the shape of dpas, with the weights as its first operand; dp4a and mad take the same step
word by word, with each weight broadcast from the work-item that holds it.
"""

from ...ir import _dsl as ir
from . import compensation
from .operands import TileWalk
from .tiling import FRAGMENT_BYTES, FRAGMENT_COLUMNS, RUN, Arithmetic

_WORDS = FRAGMENT_BYTES // 4
_S32 = ir.Scalar.S32
_U32 = ir.Scalar.U32
_LONGEST_LOAD = 16  # in bytes


def sub_group_tile(walk: TileWalk, item: ir.Expr) -> None:
    k = walk.k
    layout = walk.layout
    tiling = walk.layout.tiling
    arithmetic = layout.arithmetic
    depth = layout.depth
    rows = [item + i * tiling.items for i in range(tiling.item_rows)]
    loaders = [walk.operands.loader(walk.clamped(row)) for row in rows]
    columns: list[ir.Value] = [*range(0, tiling.columns, FRAGMENT_COLUMNS)]
    zero = ir.Const(0, ir.Type(arithmetic.sums, FRAGMENT_COLUMNS))
    sums = [[k.mutable("sum", zero) for _ in columns] for _ in rows]
    long_sums = walk.long_sums(sums)
    lanes = RUN if layout.folded else _LONGEST_LOAD // arithmetic.src.size
    offsets = range(0, depth, lanes)

    def step(runs: list[tuple[ir.Expr, ir.Expr]], packed: ir.Buffer, panel: ir.Expr) -> None:
        left = []
        for loader in loaders:
            parts = (k.let("run", walk.load(loader, *run, lanes)) for run in runs)
            left.append(k.let("a", ir.vector(*(_as_words(part) for part in parts))))
        multiply = _whole_fragment if arithmetic.instruction.is_collective else _word_by_word
        for i, column in enumerate(columns):
            fragment = ir.address(packed, panel + column * depth)
            multiply(k, arithmetic, fragment, left, [row_sums[i] for row_sums in sums])

    if layout.folded:
        start, stop = walk.span()
        with k.loop("at", stop, start, depth) as at, k.group(ir.MASK_GROUP):
            if layout.long:
                long_sums.carry(walk.begins_block(ir.Const(0, at.type), at))
            runs = [walk.split(at + offset) for offset in offsets]
            step(runs, *walk.packed(ir.Const(0, at.type), at))
    else:
        with k.loop("term", walk.operands.terms) as term, k.group(ir.MASK_GROUP):
            with k.loop("inner", k.argument("padded"), step=depth) as inner:
                if layout.long:
                    long_sums.carry(walk.begins_block(term, inner))
                step([(term, inner + offset) for offset in offsets], *walk.packed(term, inner))

    long_sums.finish()
    for row, row_sums in zip(rows, sums, strict=True):
        compensation.compensate(walk, row, row_sums)
        walk.store(row, columns, row_sums)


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
