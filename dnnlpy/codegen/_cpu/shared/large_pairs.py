"""Keeps AVX2's product of bytes exact, whatever the weights.

That instruction adds two products in 16 bits, and saturates if the two weights add up to more than
128 in size. So after packing, each vector of words that holds such a *large pair* loses the second
weight of every pair to a list. One weight alone cannot saturate, and a kernel adds the list's
products after the others. Few vectors of trained weights have such a pair.
"""

import dataclasses
from collections.abc import Callable, Sequence

from ...._problems.problem import SMALL_WEIGHT
from ....ir import _dsl as ir
from ..._plan import Plan
from ..._recipe import kernel_writer
from ..._target import Target
from . import jobs
from .microkernel import Sums, Tile
from .pack import PACKED, Packing

# Each vector of columns has its own list, with room for all its words.
_WEIGHTS = "listed_weights"  # the vectors of second weights
_WORDS = "listed_words"  # the word of the panel that each came from
_COUNTS = "listed_counts"  # for each word of the panel, and for its end: how many came before it
_FIRSTS = 0x00FF_00FF  # the first weight of both pairs in a word


def after_packing(plan: Plan, packing: Packing, tile: Tile, target: Target) -> Plan:
    """The plan, with the launch that moves those weights from the panels to the lists."""
    lists = packing.panels * tile.vectors
    values = {"panel_words": packing.panel_words}
    moving = jobs.launch(_kernel(tile._replace(rows=0)), values, lists, target)
    table = lists * (packing.panel_words + 1) * tile.scalar.size
    packed = {**plan.packed, _WEIGHTS: table * tile.lanes, _WORDS: table, _COUNTS: table}
    return dataclasses.replace(plan, prepare=(*plan.prepare, moving), packed=packed)


def add_listed(
    k: ir.Builder,
    tile: Tile,
    sums: Sums,
    a: ir.Buffer,
    rows: Sequence[ir.Expr],
    column: ir.Expr,
    words: tuple[ir.Value, ir.Value],
    place: Callable[[ir.Expr], ir.Expr],
) -> None:
    """Adds the products that the panel lacks in that range of `words`, from a packed `column` on.

    `place` says how far from its row's start a word lies in A.
    """
    weights, numbers, counts = _buffers(k, tile)
    for v in range(tile.vectors):
        start = k.let("list", (column // tile.lanes + v) * (k.argument("panel_words") + 1))
        begin, end = (start + _index(ir.load(counts, start + word)) for word in words)
        with k.loop("entry", end, start=begin) as entry:
            at = k.let("at", place(_index(ir.load(numbers, entry))))
            vector = k.let("b", ir.load(weights, entry * tile.lanes, tile.lanes))
            for row, totals in zip(rows, sums, strict=True):
                word = ir.bitcast(ir.load(a, row + at, tile.depth), ir.Type(tile.scalar))
                k.assign(totals[v], tile.instruction(word, vector, totals[v]))


@kernel_writer
def _kernel(tile: Tile) -> ir.Kernel:
    k = ir.Builder("list_large_pairs")
    packed = k.buffer(PACKED, tile.scalar)
    weights, numbers, counts = _buffers(k, tile)
    words = k.argument("panel_words")
    with jobs.each_job(k, jobs.worker(k)) as number:
        panel, v = jobs.unflatten(k, number, (0, tile.vectors))
        start = k.let("list", number * (words + 1))
        count = k.mutable("count", 0)
        with k.loop("word", words) as w:
            k.store(counts, start + w, ir.cast(count, tile.scalar))
            at = k.let("at", (panel * words + w) * tile.width + v * tile.lanes)
            vector = k.let("vector", ir.load(packed, at, tile.lanes))
            with k.when(_has_large_pair(k, vector)):
                k.store(packed, at, vector & _FIRSTS)
                k.store(weights, (start + count) * tile.lanes, vector & ~_FIRSTS)
                k.store(numbers, start + count, ir.cast(w, tile.scalar))
                k.assign(count, count + 1)
        k.store(counts, start + words, ir.cast(count, tile.scalar))
    return jobs.finish(k, tile.lanes)


def _has_large_pair(k: ir.Builder, words: ir.Expr) -> ir.Expr:
    """Two weights of opposite signs never saturate, and their sum is small too."""
    bits = ir.bitcast(words, ir.Type(ir.Scalar.U32, words.type.lanes))
    raised = (ir.cast((bits // 256**i + 128) & 255, ir.Scalar.S32) for i in range(4))
    w = [k.let("weight", each - 128) for each in raised]
    pairs = w[0] + w[1], w[2] + w[3]
    largest = ir.maximum(ir.maximum(*pairs), -ir.minimum(*pairs))
    return ir.unequal(ir.to_bits(largest > 2 * SMALL_WEIGHT), 0)


def _buffers(k: ir.Builder, tile: Tile) -> list[ir.Buffer]:
    return [k.buffer(name, tile.scalar) for name in (_WEIGHTS, _WORDS, _COUNTS)]


def _index(value: ir.Expr) -> ir.Expr:
    return ir.cast(value, ir.Scalar.S64)
