"""The work of attention's kernel on one panel of queries, a block of keys at a time.

On bfloat16, a word holds two columns of a query or a key. In the second product it holds two keys'
weights or values. That rounds the weights to bfloat16, so only a result of that type gets it.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from ....ir import _dsl as ir
from ..._attention import masked, reference_score
from ..._math import quick_exp
from ..matrix.registers import SIDE, TileRegisters
from ..shared.pack import pair
from ..shared.source import Source
from ..shared.transpose import transpose, transposed
from .attention_operands import AttentionVariant, Head
from .attention_products import PanelProduct


class QueryPanel:
    """The work on the queries from `first` on. Making one stages them, and clears their sums.

    It takes no more than so many `keys`.
    """

    def __init__(
        self,
        k: ir.Builder,
        variant: AttentionVariant,
        head: Head,
        first: ir.Expr,
        registers: TileRegisters | None,
        keys: ir.Expr,
    ):
        self.k = k
        self.variant = variant
        self.tile = tile = variant.tile
        self.head = head
        self.first = first
        self.registers = registers
        self.queries = k.let("queries", ir.minimum(tile.width, k.argument("query_count") - first))
        self.key_end = k.let("key_end", ir.minimum(keys, head.sight.end(first + self.queries - 1)))
        self.largest, self.totals, self.decays = (
            k.allocate(name, tile.scalar, tile.width) for name in ("largest", "totals", "decays")
        )
        for at in range(0, tile.width, tile.lanes):
            k.store(self.largest, at, ir.broadcast(head.sight.largest, tile.lanes))
            k.store(self.totals, at, ir.broadcast(head.sight.total, tile.lanes))
            k.store(self.decays, at, ir.Const(0, tile.type))
        self.words = ir.ceil_div(k.argument("depth"), tile.depth)  # of a query or a key
        self.scale = k.argument("scale", tile.scalar)
        head.prefetch(variant.queries, first, first + self.queries, k.argument("depth"))
        sums, start = head.scratch("sums")
        with k.loop("i", k.argument("sums_size"), step=tile.lanes) as i:
            k.store(sums, start + i, ir.Const(0, tile.type))
        with k.loop("lane", self.queries, step=tile.lanes) as lane:
            self._stage_columns("staged_queries", lane, self.words, self._query_words)

    def stage_keys_and_values(self, first_key: ir.Expr, count: ir.Expr, slot: ir.Expr) -> None:
        """Converts their rows into scratch memory from row `slot` on, padded to whole vectors."""
        k, head, variant, lanes = self.k, self.head, self.variant, self.tile.lanes
        width = k.argument("width")
        head.prefetch(variant.keys, first_key, first_key + count, k.argument("depth"))
        head.prefetch(variant.values, first_key, first_key + count, width)
        if variant.in_place:
            return
        keys, start = self._staged("key", slot)
        with k.loop("row", count) as row:
            for c, is_ragged in head.each_vector(self.words):
                line = self._read_words(variant.keys, first_key + row, c, is_ragged)
                k.store(keys, start + row * k.argument("key_pitch") + c, line)
        tile = variant.value_tile
        values, start = self._staged("value", slot)
        pitch = k.argument("value_pitch")
        steps = k.let("steps", ir.ceil_div(count, tile.depth))
        with k.loop("step", steps) as step:
            key = step * tile.depth
            for c, is_ragged in head.each_vector(width):
                line = head.read(variant.values, first_key + key, c, width, is_ragged=is_ragged)
                if tile.takes_float_pairs:
                    end = ir.select(key + 1 < count, width, 0)
                    second = head.read(variant.values, first_key + key + 1, c, end, is_ragged=True)
                    line = pair(line, second)
                k.store(values, start + step * pitch + c, line)
        if tile.matrix:  # AMX wants the steps of a row side by side
            with self._spare_steps(steps) as step, k.loop("c", width, step=lanes) as c:
                k.store(values, start + step * pitch + c, ir.Const(0, tile.type))
            with k.loop("step", steps, step=lanes) as step, k.loop("c", width, step=lanes) as c:
                square = values, k.let("at", start + step * pitch + c), pitch
                transpose(k, lanes, square, square)

    def add_block(self, first_key: ir.Expr, count: ir.Expr, slot: ir.Expr) -> None:
        k, lanes = self.k, self.tile.lanes
        self._multiply_keys(first_key, count, slot)
        with k.loop("lane", self.queries, step=lanes) as lane:
            earlier = k.let("earlier", ir.load(self.largest, lane, lanes))
            largest = k.mutable("largest", earlier)
            self._mask_and_find_largest(lane, first_key, count, largest)
            k.store(self.largest, lane, largest)
            reference = k.let("reference", reference_score(largest))
            decay = k.let("decay", quick_exp(earlier - reference))
            k.store(self.decays, lane, decay)
            part = self._exponentiate(lane, count, reference)
            k.store(self.totals, lane, ir.fma(ir.load(self.totals, lane, lanes), decay, part))
        self._multiply_values(first_key, count, slot)

    def finish(self) -> None:
        """Divides the sums by their totals, and transposes them into the rows of the result."""
        k, tile, width = self.k, self.tile, self.k.argument("width")
        sums, start = self.head.scratch("sums")
        factors = k.allocate("factors", tile.scalar, tile.lanes)
        with k.loop("lane", self.queries, step=tile.lanes) as lane:
            k.store(factors, 0, self.head.reciprocal(ir.load(self.totals, lane, tile.lanes)))
            with k.loop("c", width, step=tile.lanes) as c:
                square = sums, k.let("at", start + c * tile.width + lane), tile.width
                transpose(k, tile.lanes, square, square)
            with k.loop("r", ir.minimum(tile.lanes, self.queries - lane)) as r:
                factor = k.let("factor", ir.load(factors, r))
                for c, is_ragged in self.head.each_vector(width):
                    row = ir.load(sums, start + (c + r) * tile.width + lane, tile.lanes)
                    self.head.store(self.first + lane + r, c, row, factor, is_ragged)

    def _multiply_keys(self, first_key: ir.Expr, count: ir.Expr, slot: ir.Expr) -> None:
        k = self.k
        tile = self.tile
        keys, key_start, pitch = self._rows("key", self.variant.keys, first_key, slot)
        scores, start = self.head.scratch("scores")

        def row(key: ir.Expr) -> ir.Expr:
            return key_start + ir.minimum(key, count - 1) * pitch

        def take(key: ir.Expr, lane: int, total: ir.Expr) -> None:
            score = total * self.scale if tile.takes_float_pairs else total
            k.store(scores, start + key * tile.width + lane, score)

        queries, panel = self.head.scratch("staged_queries")
        is_wide = self.queries > tile.lanes
        product = PanelProduct(
            keys, row, count, pitch, None, queries, panel, self.words, is_wide, take
        )
        product.run(k, tile, self.registers)

    def _mask_and_find_largest(
        self, lane: ir.Expr, first_key: ir.Expr, count: ir.Expr, largest: ir.Var
    ) -> None:
        """A NaN is passed over here, and spoils its row's total later."""
        k, head, tile, mask = self.k, self.head, self.tile, self.variant.mask
        rules = self.variant.rules
        scores, start = head.scratch("scores")

        # A maximum takes four cycles on Intel's CPUs, so four of them take turns.
        others = [k.mutable("largest", largest) for _ in range(3)]

        def each_key(entry: Callable[[ir.Expr], ir.Expr] | None) -> None:
            with k.loop("key", count, unroll=4) as key:
                at = k.let("at", start + key * tile.width + lane)
                score = head.sight.capped(ir.load(scores, at, tile.lanes))
                if mask and entry:
                    score = masked(k, score, entry(key), mask.access.scalar)
                score = k.let("score", head.sight.hidden(score, self.first + lane, first_key + key))
                if mask or rules.is_causal or not rules.are_plain:
                    k.store(scores, at, score)
                larger = ir.select(score > largest, score, largest)
                turned = [*others, k.let("larger", larger)]
                for kept, value in zip([largest, *others], turned, strict=True):
                    k.assign(kept, value)
            for other in others:
                k.assign(largest, ir.select(other > largest, other, largest))

        if not mask:
            each_key(None)
            return
        with k.when(ir.equal(mask.strides(k)[-2], 0)):  # a padding mask is the same for all queries
            each_key(lambda key: head.element(mask, ir.index(0), first_key + key))
        with k.otherwise():

            def read(query: ir.Expr, key: ir.Expr) -> ir.Expr:
                return head.read(mask, query, first_key + key, first_key + count, is_ragged=True)

            self._stage_columns("staged_mask", lane, count, read)
            staged, mask_start = head.scratch("staged_mask")
            each_key(lambda key: ir.load(staged, mask_start + key * tile.width + lane, tile.lanes))

    def _exponentiate(self, lane: ir.Expr, count: ir.Expr, reference: ir.Expr) -> ir.Expr:
        """Turns scores into the weights of the second product, in place, and gives their total."""
        k = self.k
        tile = self.variant.value_tile
        scores, start = self.head.scratch("scores")
        start = k.let("start", start + lane)
        with k.when(count % tile.depth > 0):  # a key of no weight fills the last pair
            k.store(scores, start + count * tile.width, ir.Const(-math.inf, tile.type))
        part = k.mutable("part", ir.Const(0, tile.type))
        with k.loop("step", ir.ceil_div(count, tile.depth), unroll=2) as step:
            weights = []
            for i in range(tile.depth):
                score = ir.load(scores, start + (step * tile.depth + i) * tile.width, tile.lanes)
                weight = k.let("weight", quick_exp(score - reference))
                weights.append(_to_bfloat16(k, weight) if tile.takes_float_pairs else weight)
            word = pair(*weights) if tile.takes_float_pairs else weights[0]
            k.store(scores, start + step * tile.width, word)
            k.assign(part, part + sum(weights[1:], start=weights[0]))
        return part

    def _multiply_values(self, first_key: ir.Expr, count: ir.Expr, slot: ir.Expr) -> None:
        """A row of the microkernel is a column of the values, and a step is a key or two."""
        k = self.k
        tile = self.variant.value_tile
        values, value_start, pitch = self._rows("value", self.variant.values, first_key, slot)
        carried, start = self.head.scratch("sums")
        width, is_wide = k.argument("width"), self.queries > tile.lanes

        def row(column: ir.Expr) -> ir.Expr:
            return value_start + (
                ir.minimum(column, width - 1) if self.variant.in_place else column
            )

        def take(column: ir.Expr, lane: int, total: ir.Expr) -> None:
            at = start + column * tile.width + lane
            decay = ir.load(self.decays, lane, tile.lanes)
            k.store(carried, at, ir.fma(ir.load(carried, at, tile.lanes), decay, total))

        weights, panel = self.head.scratch("scores")
        steps = k.let("steps", ir.ceil_div(count, tile.depth))
        if tile.matrix:
            with self._spare_steps(steps) as step:
                for lane in range(0, tile.width, tile.lanes):
                    k.store(weights, panel + step * tile.width + lane, ir.Const(0, tile.type))
        product = PanelProduct(
            values, row, width, pitch, pitch, weights, panel, steps, is_wide, take
        )
        product.run(k, tile, self.registers)

    def _spare_steps(self, steps: ir.Expr) -> AbstractContextManager[ir.Expr]:
        """Loops over those that AMX takes after so many, which must be zeros in both operands."""
        return self.k.loop("spare", ir.ceil_div(steps, SIDE) * SIDE, start=steps)

    def _stage_columns(
        self, name: str, lane: ir.Expr, count: ir.Expr, read: Callable[[ir.Expr, ir.Expr], ir.Expr]
    ) -> None:
        """Stages `count` words of the queries from `lane` on, as steps. `read` gives a vector."""
        k = self.k
        tile = self.tile
        staged, start = self.head.scratch(name)
        rows = (ir.minimum(lane + r, self.queries - 1) for r in range(tile.lanes))
        queries = [k.let("query", self.first + row) for row in rows]
        with k.loop("c", count, step=tile.lanes) as c:
            for i, line in enumerate(transposed(k, [read(query, c) for query in queries])):
                k.store(staged, start + (c + i) * tile.width + lane, line)

    def _query_words(self, query: ir.Expr, first: ir.Expr) -> ir.Expr:
        """Halves would be rounded if they were scaled, so their scores are scaled instead."""
        words = self._read_words(self.variant.queries, query, first, self.variant.ragged)
        return words if self.tile.takes_float_pairs else words * self.scale

    def _read_words(self, source: Source, row: ir.Expr, first: ir.Expr, is_ragged: bool) -> ir.Expr:
        """A vector of the words of a query or a key."""
        tile = self.tile
        depth = self.k.argument("depth")
        if not tile.takes_float_pairs:
            return self.head.read(source, row, first, depth, is_ragged=is_ragged)
        columns = (first * tile.depth + i * tile.lanes for i in range(tile.depth))
        parts = (self.head.read(source, row, column, depth, tile.staged) for column in columns)
        words = ir.Type(tile.scalar, tile.lanes // tile.depth)
        return ir.vector(*(ir.bitcast(part, words) for part in parts))

    def _rows(
        self, name: str, source: Source, first_key: ir.Expr, slot: ir.Expr
    ) -> tuple[ir.Buffer, ir.Expr, ir.Expr]:
        """Where a block's keys or values lie, staged or not, and the pitch of their rows."""
        k = self.k
        if not self.variant.in_place:
            return *self._staged(name, slot), k.argument(f"{name}_pitch")
        buffer, strides = source.access.bind(k)
        return buffer, k.let("start", self.head.place(source, first_key, ir.index(0))), strides[-2]

    def _staged(self, name: str, slot: ir.Expr) -> tuple[ir.Buffer, ir.Expr]:
        """The staged keys or values, and where the block at row `slot` starts."""
        buffer, start = self.head.scratch(f"staged_{name}s")
        return buffer, self.k.let("start", start + slot * self.k.argument(f"{name}_pitch"))


def _to_bfloat16(k: ir.Builder, weight: ir.Expr) -> ir.Expr:
    """Rounds to eight digits, as Veltkamp's splitting does. The result is still float32."""
    rounded = ir.fma(weight, -(2.0**16), weight * (2.0**16 + 1))
    # A subnormal or a NaN may still have low bits, which would land in the other half of its pair.
    bits = ir.bitcast(rounded, ir.Type(ir.Scalar.U32, weight.type.lanes)) & 0xFFFF0000
    return k.let("rounded", ir.bitcast(bits, weight.type))
