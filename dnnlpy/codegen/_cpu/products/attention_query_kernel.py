"""The kernel of attention for very few queries, as in a decoder's step.

A job is one query. The lanes run along the rows of the keys and the values, which are read once,
where they lie. While it reads one of the two, it prefetches the other.
"""

import math
import operator

from ....ir import _dsl as ir
from ..._attention import masked, reference_score
from ..._math import quick_exp
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared.source import lanes_below
from ..shared.transpose import transposed
from .attention_operands import AttentionVariant, Head, across_lanes

_BLOCK = 128  # keys
_TOGETHER = 4  # keys that share each load of the query, or of the sums


@kernel_writer
def kernel(variant: AttentionVariant) -> ir.Kernel:
    k = ir.Builder("attention_by_query")
    worker = jobs.worker(k)
    with jobs.each_job(k, worker) as job:
        number, query = jobs.unflatten(k, job, (0, k.argument("query_count")))
        stage = _Query(k, variant, Head(k, variant, worker, number), query)
        with k.loop("key", stage.key_end, step=_BLOCK) as first:
            stage.add_block(first, k.let("end", ir.minimum(first + _BLOCK, stage.key_end)))
        stage.finish()
    return jobs.finish(k, variant.tile.lanes, reserved_regs=8)


class _Query:
    """The work on one query. Making it stages the query, and clears its sums."""

    def __init__(self, k: ir.Builder, variant: AttentionVariant, head: Head, query: ir.Expr):
        self.k = k
        self.variant = variant
        self.tile = tile = variant.tile
        self.head = head
        self.query = query
        self.depth, self.width = k.argument("depth"), k.argument("width")
        self.key_end: ir.Expr = k.argument("key_count")
        if variant.is_causal:
            self.key_end = k.let("key_end", ir.minimum(self.key_end, query + 1))
        self.zero = ir.Const(0, tile.type)
        self.scores = k.allocate("scores", tile.scalar, _BLOCK)
        self.largest = k.mutable("largest", ir.Const(-math.inf, tile.type))  # in every lane
        self.total = k.mutable("total", self.zero)  # each lane has a part
        staged, start = head.scratch("staged_query")
        with k.loop("c", self.depth, step=tile.lanes) as c:
            line = head.read(variant.queries, query, c, self.depth)
            k.store(staged, start + c, line * k.argument("scale", tile.scalar))
        for name in ("sums", "block_sums"):
            sums, start = head.scratch(name)
            with k.loop("c", self.width, step=tile.lanes) as c:
                k.store(sums, start + c, self.zero)

    def add_block(self, first: ir.Expr, end: ir.Expr) -> None:
        k, lanes = self.k, self.tile.lanes
        earlier = k.let("earlier", self.largest)
        with k.loop("key", end, start=first, step=lanes) as key:
            scores = k.let("scores", self._scores(key, end))
            k.store(self.scores, key - first, scores)
            k.assign(self.largest, _larger(scores, self.largest))
        k.assign(self.largest, ir.broadcast(across_lanes(k, self.largest, _larger), lanes))
        reference = k.let("reference", reference_score(self.largest))
        decay = k.let("decay", quick_exp(earlier - reference))
        part = k.mutable("part", self.zero)
        with k.loop("i", end - first, step=lanes) as i:
            weights = k.let("weights", quick_exp(ir.load(self.scores, i, lanes) - reference))
            k.store(self.scores, i, weights)
            k.assign(part, part + weights)
        k.assign(self.total, ir.fma(self.total, decay, part))
        self._multiply_values(first, end, decay)

    def finish(self) -> None:
        k, lanes = self.k, self.tile.lanes
        factor = k.let("factor", self.head.reciprocal(across_lanes(k, self.total, operator.add)))
        sums, start = self.head.scratch("sums")
        with k.loop("c", self.width, step=lanes) as c:
            self.head.store(self.query, c, ir.load(sums, start + c, lanes), factor)

    def _scores(self, first: ir.Expr, end: ir.Expr) -> ir.Expr:
        """Those of a vector of keys. They are -inf from `end` on."""
        k, head, variant, lanes = self.k, self.head, self.variant, self.tile.lanes
        staged, start = head.scratch("staged_query")
        square = k.allocate("square", self.tile.scalar, lanes * lanes)
        with k.loop("i", lanes, step=_TOGETHER) as i:
            head.prefetch(
                variant.values, first + i, ir.minimum(first + i + _TOGETHER, end), self.width
            )
            keys = [k.let("key", ir.minimum(first + i + j, end - 1)) for j in range(_TOGETHER)]
            sums = [k.mutable("sum", self.zero) for _ in keys]
            with k.loop("c", self.depth, step=lanes) as c:
                query = k.let("query", ir.load(staged, start + c, lanes))
                for key, total in zip(keys, sums, strict=True):
                    line = head.read(variant.keys, key, c, self.depth)
                    k.assign(total, ir.fma(query, line, total))
            for j, total in enumerate(sums):
                k.store(square, (i + j) * lanes, total)
        parts = transposed(k, [ir.load(square, i * lanes, lanes) for i in range(lanes)])
        scores = sum(parts[1:], start=parts[0])
        if mask := variant.mask:
            entries = head.read(mask, self.query, first, end, is_ragged=True)
            scores = masked(k, scores, entries, mask.access.scalar)
        return ir.select(lanes_below(first, lanes, end), scores, -math.inf)

    def _multiply_values(self, first: ir.Expr, end: ir.Expr, decay: ir.Expr) -> None:
        """A block is summed from 0, so that a long sum stays accurate."""
        k, head, lanes = self.k, self.head, self.tile.lanes
        parts, part_start = head.scratch("block_sums")

        def add(key: ir.Expr, count: int) -> None:
            weights = [k.let("weight", ir.load(self.scores, key - first + j)) for j in range(count)]
            with k.loop("c", self.width, step=lanes) as c:
                total = ir.load(parts, part_start + c, lanes)
                for j, weight in enumerate(weights):
                    line = head.read(self.variant.values, key + j, c, self.width)
                    total = ir.fma(weight, line, total)
                k.store(parts, part_start + c, total)

        whole = k.let("whole", end - (end - first) % _TOGETHER)
        with k.loop("key", whole, start=first, step=_TOGETHER) as key:
            ahead = k.let("ahead", key + _BLOCK)
            last = ir.minimum(ahead + _TOGETHER, self.key_end)
            head.prefetch(self.variant.keys, ahead, last, self.depth)
            add(key, _TOGETHER)
        with k.loop("key", end, start=whole) as key:
            add(key, 1)
        sums, start = head.scratch("sums")
        with k.loop("c", self.width, step=lanes) as c:
            part = ir.load(parts, part_start + c, lanes)
            k.store(sums, start + c, ir.fma(ir.load(sums, start + c, lanes), decay, part))
            k.store(parts, part_start + c, self.zero)


def _larger(score: ir.Expr, largest: ir.Expr) -> ir.Expr:
    """A NaN is passed over here, and spoils the total later."""
    return ir.select(score > largest, score, largest)
