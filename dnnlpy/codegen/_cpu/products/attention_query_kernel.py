"""The two kernels of attention for very few queries, as in a decoder's step.

In the first, a job takes one block of keys through a softmax of its own. It does so for a *team*:
one query of each of a few heads that share those keys. The lanes run along the rows of the keys and
the values, which are read where they lie. While it reads one of the two, it prefetches the other.

Each query gets a *part* from each block: its sums, a vector of its largest score, and a vector that
adds up to its weights' total. The second kernel merges a query's parts.
"""

import math
import operator
from collections.abc import Sequence

from ....ir import _dsl as ir
from ..._attention import masked, reference_score
from ..._math import larger, quick_exp
from ..._recipe import kernel_writer
from ..shared import jobs
from ..shared.across_lanes import across_lanes
from ..shared.source import lanes_below
from .attention_operands import AttentionVariant, Head

MAX_BLOCK = 1024  # keys


@kernel_writer
def block_kernel(variant: AttentionVariant, team: int, vectors: int, is_narrow: bool) -> ir.Kernel:
    """The sums of so many `vectors` of each query's result stay in registers.

    A head that `is_narrow` would leave most lanes empty, so they run down its columns instead.
    """
    k = ir.Builder("attention_by_query")
    worker = jobs.worker(k)
    group, queries = k.argument("group"), k.argument("query_count")
    with jobs.each_job(k, worker) as job:
        extents = (0, k.argument("blocks"), k.argument("teams"), queries)
        shared, block, which, query = jobs.unflatten(k, job, extents)
        # A last team that is short of heads repeats one.
        members = (ir.minimum(which * team + i, group - 1) for i in range(team))
        numbers = [k.let("number", shared * group + member) for member in members]
        heads = [Head(k, variant, worker, number) for number in numbers]
        sight, size = heads[0].sight, k.argument("block")
        first = k.let("first", ir.maximum(block * size, sight.start(query)))
        end = k.let("end", ir.minimum((block + 1) * size, sight.end(query)))
        with k.when(first < end):
            parts = [_part(k, number * queries + query, block) for number in numbers]
            stage = _Block(k, variant, heads, query, first, end)
            stage.weigh_keys(parts, is_narrow)
            if is_narrow:
                stage.sum_columns(parts)
            else:
                stage.sum_values(parts, vectors)
    return jobs.finish(k, variant.tile.lanes, reserved_regs=8)


@kernel_writer
def merge_kernel(variant: AttentionVariant) -> ir.Kernel:
    k = ir.Builder("attention_merge")
    worker = jobs.worker(k)
    tile, lanes = variant.tile, variant.tile.lanes
    parts, width, size = k.buffer("parts", tile.scalar), k.argument("width"), k.argument("block")
    with jobs.each_job(k, worker) as row:
        number, query = jobs.unflatten(k, row, (0, k.argument("query_count")))
        head = Head(k, variant, worker, number)
        start, end = k.let("start", head.sight.start(query)), k.let("end", head.sight.end(query))
        first = k.let("first", start // size)
        stop = k.let("stop", ir.select(start < end, ir.ceil_div(end, size), 0))
        sink = ir.broadcast(head.sight.largest, lanes)
        largest = k.mutable("largest", sink)
        with k.loop("block", stop, first) as block:
            at = _statistics(k, _part(k, row, block), lanes)
            k.assign(largest, larger(ir.load(parts, at, lanes), largest))
        reference = k.let("reference", reference_score(largest))
        total = k.mutable("total", quick_exp(sink - reference) * (head.sight.total / lanes))
        sums, own = head.scratch("sums")
        with k.loop("c", width, step=lanes) as c:
            k.store(sums, own + c, ir.Const(0, tile.type))
        with k.loop("block", stop, first) as block:
            part = _part(k, row, block)
            at = _statistics(k, part, lanes)
            share = k.let("share", quick_exp(ir.load(parts, at, lanes) - reference))
            k.assign(total, ir.fma(ir.load(parts, at + lanes, lanes), share, total))
            with k.loop("c", width, step=lanes) as c:
                line = ir.load(parts, part + c, lanes)
                k.store(sums, own + c, ir.fma(line, share, ir.load(sums, own + c, lanes)))
        factor = k.let("factor", head.reciprocal(across_lanes(k, total, operator.add)))
        with k.loop("c", width, step=lanes) as c:
            head.store(query, c, ir.load(sums, own + c, lanes), factor, variant.ragged)
    return jobs.finish(k, lanes)


def _part(k: ir.Builder, row: ir.Expr, block: ir.Expr) -> ir.Expr:
    return k.let("part", (row * k.argument("blocks") + block) * k.argument("pitch"))


def _statistics(k: ir.Builder, part: ir.Expr, lanes: int) -> ir.Expr:
    """Where a part's largest score lies. Its total follows."""
    return part + k.argument("pitch") - 2 * lanes


class _Block:
    """A team's work on the keys from `first` to `end`. Making it stages the queries."""

    def __init__(
        self, k: ir.Builder, variant: AttentionVariant, heads: list[Head], query: ir.Expr,
        first: ir.Expr, end: ir.Expr,
    ) -> None:  # fmt: skip
        self.k = k
        self.variant = variant
        self.tile = tile = variant.tile
        self.heads = heads
        self.query = query
        self.first, self.end = first, end
        self.depth, self.width = k.argument("depth"), k.argument("width")
        self.zero = ir.Const(0, tile.type)
        self.parts = k.buffer("parts", tile.scalar)
        self.scores = [k.allocate("scores", tile.scalar, MAX_BLOCK) for _ in heads]
        self.staged, start = heads[0].scratch("staged_queries")
        self.start = k.let("start", start)
        with k.loop("c", self.depth, step=tile.lanes) as c:
            for i, head in enumerate(heads):
                line = head.read(variant.queries, query, c, self.depth)
                k.store(self.staged, self._staged_at(i, c), line * k.argument("scale", tile.scalar))

    def weigh_keys(self, parts: list[ir.Expr], is_narrow: bool) -> None:
        """Leaves the weights in `scores`, and their statistics in the parts."""
        k, lanes, first, end = self.k, self.tile.lanes, self.first, self.end
        tops = [k.mutable("largest", ir.Const(-math.inf, self.tile.type)) for _ in self.heads]
        with k.loop("key", end, start=first, step=lanes) as key:
            products = self._products_by_columns(key) if is_narrow else self._products_by_rows(key)
            for head, own, scores, top in zip(self.heads, products, self.scores, tops, strict=True):
                found = self._scores(head, key, own)
                k.store(scores, key - first, found)
                k.assign(top, larger(found, top))
        for scores, top, part in zip(self.scores, tops, parts, strict=True):
            largest = k.let("largest", ir.broadcast(across_lanes(k, top, larger), lanes))
            reference = k.let("reference", reference_score(largest))
            total = k.mutable("total", self.zero)
            with k.loop("i", end - first, step=lanes) as i:
                weights = k.let("weights", quick_exp(ir.load(scores, i, lanes) - reference))
                k.store(scores, i, weights)
                k.assign(total, total + weights)
            k.store(self.parts, _statistics(k, part, lanes), largest)
            k.store(self.parts, _statistics(k, part, lanes) + lanes, total)

    def sum_values(self, parts: list[ir.Expr], vectors: int) -> None:
        k, head, variant, lanes = self.k, self.heads[0], self.variant, self.tile.lanes
        # Meanwhile the memory is asked for the first half of the next keys. More gains nothing.
        ahead = k.let(
            "ahead", ir.select(self.end < head.sight.end(self.query), self.end, self.first)
        )
        with k.loop("c", self.width, step=vectors * lanes) as c:
            sums = [[k.mutable("sum", self.zero) for _ in range(vectors)] for _ in parts]
            with k.loop("key", self.end, start=self.first) as key:
                done = c * k.argument("block") + (key - self.first) * (vectors * lanes)
                head.prefetch_vectors(variant.keys, ahead, done // 2, max(vectors // 2, 1))
                weights = [k.let("weight", ir.load(s, key - self.first)) for s in self.scores]
                for v in range(vectors):
                    line = k.let("line", head.read(variant.values, key, c + v * lanes, self.width))
                    for weight, own in zip(weights, sums, strict=True):
                        k.assign(own[v], ir.fma(weight, line, own[v]))
            for part, own in zip(parts, sums, strict=True):
                for v, total in enumerate(own):
                    k.store(self.parts, part + c + v * lanes, total)

    def sum_columns(self, parts: list[ir.Expr]) -> None:
        """As `sum_values`, for a result that is narrower than a vector."""
        k, lanes = self.k, self.tile.lanes
        results = [k.mutable("result", self.zero) for _ in parts]
        with k.loop("c", self.width) as c:
            sums = [k.mutable("sum", self.zero) for _ in parts]
            with k.loop("key", self.end, start=self.first, step=lanes) as key:
                column = self.heads[0].read_column(self.variant.values, key, c, self.end)
                for scores, total in zip(self.scores, sums, strict=True):
                    weights = ir.load(scores, key - self.first, lanes)
                    k.assign(total, ir.fma(weights, column, total))
            for result, total in zip(results, sums, strict=True):
                whole = ir.broadcast(across_lanes(k, total, operator.add), lanes)
                k.assign(result, ir.select(lanes_below(0, lanes, c), result, whole))
        for part, result in zip(parts, results, strict=True):
            k.store(self.parts, part, result)

    def _scores(self, head: Head, first: ir.Expr, products: ir.Expr) -> ir.Expr:
        """A query's, for a vector of keys. They are -inf past the block's end."""
        scores = head.sight.capped(products)
        if mask := self.variant.mask:
            entries = head.read(mask, self.query, first, self.end, is_ragged=True)
            scores = masked(self.k, scores, entries, mask.access.scalar)
        is_real = lanes_below(first, self.tile.lanes, self.end)
        return self.k.let("scores", ir.select(is_real, scores, -math.inf))

    def _products_by_columns(self, first: ir.Expr) -> Sequence[ir.Expr]:
        """Each query's products with a vector of keys."""
        k = self.k
        sums = [k.mutable("sum", self.zero) for _ in self.heads]
        with k.loop("c", self.depth) as c:
            column = k.let("keys", self.heads[0].read_column(self.variant.keys, first, c, self.end))
            for i, total in enumerate(sums):
                query = ir.load(self.staged, self._staged_at(i, ir.index(0)) + c)
                k.assign(total, ir.fma(query, column, total))
        return sums

    def _products_by_rows(self, first: ir.Expr) -> Sequence[ir.Expr]:
        """As `_products_by_columns`."""
        k, lanes, end = self.k, self.tile.lanes, self.end
        together = 4 if len(self.heads) <= 2 else 2  # keys that share each load of a query
        squares = [k.allocate("square", self.tile.scalar, lanes * lanes) for _ in self.heads]
        with k.loop("i", lanes, step=together) as i:
            keys = [k.let("key", ir.minimum(first + i + j, end - 1)) for j in range(together)]
            for square, sums in zip(squares, self._products(keys), strict=True):
                for j, total in enumerate(sums):
                    k.store(square, (i + j) * lanes, total)
        rows = ([ir.load(square, i * lanes, lanes) for i in range(lanes)] for square in squares)
        return [_sums_of_lanes(k, each) for each in rows]

    def _products(self, keys: list[ir.Expr]) -> list[list[ir.Var]]:
        """For each query and key, a vector whose lanes add up to their score."""
        k, head, lanes = self.k, self.heads[0], self.tile.lanes
        sums = [[k.mutable("sum", self.zero) for _ in keys] for _ in self.heads]
        # The block's values are asked for in a few runs side by side, which memory serves faster.
        run = k.let("run", (self.end - self.first) // len(keys))
        place = k.let("place", self.first + (keys[0] - self.first) // len(keys))
        with k.loop("c", self.depth, step=lanes) as c:
            lines = [k.let("line", head.read(self.variant.keys, n, c, self.depth)) for n in keys]
            for i in range(len(keys)):
                head.prefetch_vectors(self.variant.values, place + i * run, c, 1)
            for i, own in enumerate(sums):
                query = k.let("query", ir.load(self.staged, self._staged_at(i, c), lanes))
                for line, total in zip(lines, own, strict=True):
                    k.assign(total, ir.fma(query, line, total))
        return sums

    def _staged_at(self, member: int, column: ir.Expr) -> ir.Expr:
        """The team's queries are interleaved, vector by vector."""
        return self.start + column * len(self.heads) + member * self.tile.lanes


def _sums_of_lanes(k: ir.Builder, vectors: Sequence[ir.Expr]) -> ir.Expr:
    """Lane `i` gets the sum of vector `i`'s lanes. Each round halves the number of vectors."""
    lanes = len(vectors)
    vectors = [k.let("line", vector) for vector in vectors]
    for size in (2**i for i in range(lanes.bit_length() - 1)):
        lower = [lane + (lanes - size) * bool(lane & size) for lane in range(lanes)]
        picks = [[ir.index(lane + shift) for lane in lower] for shift in (0, size)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        halves = ([ir.call("dn_pick", *pair, *each) for each in picks] for pair in pairs)
        vectors = [k.let("halved", a + b) for a, b in halves]
    return vectors[0]
