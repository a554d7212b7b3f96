"""Lets attention skip the keys that pad a short text of a batch, where that changes no result.

They are the last keys, and a mask that all queries share hides them. A causal mask that a model
writes out hides the last keys from one panel of queries, and those are skipped too.

A mask only lowers a score, though. So keys are skipped only if a bound on their scores shows that
each weight is exactly 0, and if their values are finite, since 0 times infinity is NaN.
"""

import math

from ....ir import _dsl as ir
from ..._attention import masked
from ..._math import larger
from ..shared.across_lanes import across_lanes
from ..shared.source import Source, lanes_below
from .attention_operands import AttentionVariant, Head

_NO_WEIGHT = -750.0  # the exponential of less is 0, in float64 too


class Padding:
    """The keys from `start` on, in the head that `find` was last given."""

    def __init__(self, k: ir.Builder, variant: AttentionVariant) -> None:
        self._k = k
        self._variant = variant
        self._zero = ir.Const(0, ir.Type(variant.tile.scalar))
        self.start = k.mutable("padding_start", k.argument("key_count"))
        self._ceiling = k.mutable("ceiling", self._zero)  # of its masked scores, or NaN
        self._bound = k.mutable("bound", self._zero)  # of all the head's scores, once it is needed
        self._is_bounded = k.mutable("is_bounded", ir.FALSE)

    def find(self, head: Head) -> None:
        k, variant, mask = self._k, self._variant, self._variant.mask
        if mask is None or not variant.rules.are_plain:
            k.assign(self.start, head.sight.keys)
            return
        k.assign(self._is_bounded, ir.FALSE)
        keys = k.argument("key_count")
        first = k.mutable("first_hidden", keys)
        highest = k.mutable("highest", ir.Const(-math.inf, self._zero.type))
        goes_on = k.mutable("goes_on", ir.equal(mask.strides(k)[-2], 0) & (keys > 0))
        with k.repeat_while(goes_on):
            entry = head.element(mask, ir.index(0), first - 1)
            lowering = k.let("lowering", masked(k, self._zero, entry, mask.access.scalar))
            hides = k.let("hides", lowering < _NO_WEIGHT)
            with k.when(hides):
                k.assign(first, first - 1)
                k.assign(highest, ir.select(lowering > highest, lowering, highest))
            k.assign(goes_on, hides & (first > 1))
        # Blocks of keys begin at whole vectors.
        lanes = variant.tile.lanes
        k.assign(self.start, ir.minimum(ir.ceil_div(first, lanes) * lanes, keys))
        with k.when(self.start < keys):
            k.assign(self._ceiling, self._largest_score(head, self.start) + highest)

    def start_for(self, head: Head, first: ir.Expr, mask: Source) -> ir.Expr:
        """The first of the last keys that a panel's own rows of the mask hide from it."""
        k, tile, keys = self._k, self._variant.tile, self._k.argument("key_count")
        end = k.let("end", ir.minimum(first + tile.width, k.argument("query_count")))
        start = k.mutable("first_hidden", ir.ceil_div(keys, tile.lanes) * tile.lanes)
        highest = k.mutable("highest", ir.Const(-math.inf, self._zero.type))
        goes_on = k.mutable("goes_on", ir.unequal(mask.strides(k)[-2], 0) & (keys > 0))
        with k.repeat_while(goes_on):
            key = k.let("key", start - tile.lanes)
            tops = k.mutable("tops", ir.broadcast(highest, tile.lanes))
            with k.loop("query", end, start=first) as query:
                entries = head.read(mask, query, key, keys, is_ragged=True)
                lowering = masked(k, ir.Const(0, tile.type), entries, mask.access.scalar)
                lowering = k.let("lowering", ir.select(lowering < _NO_WEIGHT, lowering, 0))
                k.assign(tops, larger(lowering, tops))
            is_real = lanes_below(key, tile.lanes, keys)
            top = across_lanes(k, k.let("tops", ir.select(is_real, tops, highest)), larger)
            with k.when(top < _NO_WEIGHT):
                k.assign(start, key)
                k.assign(highest, top)
            k.assign(goes_on, (top < _NO_WEIGHT) & (key > 0))
        with k.when(start < keys):
            with k.when(~self._is_bounded):
                k.assign(self._bound, self._largest_score(head, ir.index(0)))
                k.assign(self._is_bounded, ir.TRUE)
            k.assign(self._ceiling, self._bound + highest)
            k.assign(start, ir.select(self._ceiling < _NO_WEIGHT, start, keys))
        return ir.minimum(start, keys)

    def has_weight(self, largest: ir.Buffer, queries: ir.Expr) -> ir.Expr:
        """Whether a padding key may get any weight, given the queries' largest scores so far."""
        k = self._k
        found = k.mutable("has_weight", ir.FALSE)
        with k.loop("query", queries) as query:
            is_lost = k.let("is_lost", self._ceiling - ir.load(largest, query) < _NO_WEIGHT)
            k.assign(found, ir.select(is_lost, found, ir.TRUE))
        return found

    def _largest_score(self, head: Head, first_key: ir.Expr) -> ir.Expr:
        """A bound on the scores of the keys from that one on, or NaN if a value is not finite."""
        k, variant = self._k, self._variant
        keys, depth = k.argument("key_count"), k.argument("depth")
        query = self._peak(head, variant.queries, ir.index(0), k.argument("query_count"), depth)
        key = self._peak(head, variant.keys, first_key, keys, depth)
        value = self._peak(head, variant.values, first_key, keys, k.argument("width"))
        scale = ir.call("fabs", k.argument("scale", variant.tile.scalar))
        terms = 2 * ir.cast(depth, variant.tile.scalar)  # doubled, to allow for rounding
        # Either the query or the sum is scaled, and the bound must overflow if that does.
        return query * scale * terms * key + 0 * (query * key * terms) + 0 * value

    def _peak(
        self, head: Head, source: Source, first: ir.Expr, end: ir.Expr, columns: ir.Expr
    ) -> ir.Expr:
        """The largest magnitude in these rows. It is not finite if one of them is not."""
        k, tile = self._k, self._variant.tile
        # Magnitudes are in the order of their bits, and those of NaN come last.
        bits = ir.Type(ir.Scalar.S64 if tile.scalar.size == 8 else ir.Scalar.S32, tile.lanes)
        peaks = k.mutable("peaks", ir.Const(0, bits))
        head.prefetch(source, first, end, columns)
        with k.loop("row", end, start=first) as row, k.loop("c", columns, step=tile.lanes) as c:
            magnitudes = ir.call("fabs", head.read(source, row, c, columns))
            k.assign(peaks, ir.maximum(peaks, ir.bitcast(magnitudes, bits)))
        return ir.bitcast(across_lanes(k, peaks, ir.maximum), self._zero.type)
