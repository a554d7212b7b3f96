"""Which element a kernel reads for a place that may lie in the padding."""

from collections.abc import Sequence

from ..ir import _dsl as ir


def locate(
    k: ir.Builder, place: list[ir.Expr], extents: Sequence[ir.Expr], padding_mode: str
) -> tuple[list[ir.Expr], ir.Expr]:
    """The source element at a place of the padded array, and a mask that excludes zero padding."""
    pairs = zip(place, extents, strict=True)
    if padding_mode == "zeros":
        return place, ir.all_of((x >= 0) & (x < extent) for x, extent in pairs)
    return [_source_index(k, x, extent, padding_mode) for x, extent in pairs], ir.TRUE


def _source_index(k: ir.Builder, x: ir.Expr, extent: ir.Expr, padding_mode: str) -> ir.Expr:
    if padding_mode == "replicate":
        return k.let("index", ir.minimum(ir.maximum(x, 0), extent - 1))
    period, turn = {
        "circular": (extent, extent),
        "symmetric": (2 * extent, 2 * extent - 1),
        "reflect": (ir.maximum(2 * extent - 2, 1), 2 * extent - 2),
    }[padding_mode]
    index = k.mutable("index", x)
    with k.when((index < 0) | (index >= extent)):  # which spares the interior a division
        k.assign(index, folded(k, index, extent, period, turn))
    return k.let("index", index)


def folded(k: ir.Builder, x: ir.Expr, extent: ir.Expr, period: ir.Expr, turn: ir.Expr) -> ir.Expr:
    """Place `x` of an axis that repeats. Past `extent`, a period runs backwards from `turn`."""
    phase = k.let("phase", (x % period + period) % period)
    return ir.select(phase < extent, phase, turn - phase)
