"""The best k elements of one row, by a heap. The CPU's and the GPU's kernels share this.

Elements are compared by *keys*: signed integers, of which the larger is the better. The heap lies
in the row's own part of the result "indices", and has the worst of its *entries* at the root. An
entry holds a 32-bit key and an index in one int64, or where these do not fit, only the index.
"""

import math
from typing import NamedTuple

import numpy as np

from .._problems.top_k import TopKProblem
from .._problems.types import FLOATS
from ..ir import _dsl as ir
from ._epilogue import Access
from ._plan import Tensors, stride_values

_S32, _S64 = ir.Scalar.S32, ir.Scalar.S64
_SIGNED = {2: ir.Scalar.S16, 4: _S32, 8: _S64}
_INDICES = 2**32  # how many a packed entry can tell apart


class TopKVariant(NamedTuple):
    src: Access
    dst: Access
    indices: Access
    largest: bool
    infinity: int | None  # its bits, if the elements are floats
    is_packed: bool

    @classmethod
    def of(cls, problem: TopKProblem, tensors: Tensors, lane_axis: int) -> "TopKVariant":
        src = tensors["src"]
        size, infinity = src.dtype.itemsize, None
        if src.dtype in FLOATS:
            infinity = np.array(math.inf, src.dtype).view(f"i{size}").item()
        return cls(
            Access.of("src", src, lane_axis),
            Access.of("dst", tensors["dst"], 1),
            Access.of("indices", tensors["indices"], 1),
            problem.largest,
            infinity,
            size <= 4 and src.shape[1] <= _INDICES,
        )

    def key(self, k: ir.Builder, x: ir.Expr) -> ir.Expr:
        scalar, lanes = x.type
        wide = _S64 if scalar.size == 8 else _S32
        if self.infinity is None and scalar.limits[1] <= wide.limits[1]:
            key = ir.cast(x, wide)
        else:
            signed = _SIGNED[scalar.size]
            bits = k.let("bits", ir.cast(ir.bitcast(x, ir.Type(signed, lanes)), wide))
            rest = k.let("rest", bits & signed.limits[1])
            if self.infinity is None:  # an unsigned integer, less half its range
                key = ir.select(bits < 0, rest, rest + signed.limits[0])
            else:
                number = ir.select(bits < 0, -rest, rest)
                key = ir.select(rest > self.infinity, self.infinity + 1, number)
        return k.let("key", key if self.largest else -1 - k.let("ascending", key))


def values_of(tensors: Tensors) -> dict[str, int]:
    _, length, inner = tensors["src"].shape
    return stride_values(tensors) | {"length": length, "inner": inner, "k": tensors["dst"].shape[1]}


def _lane_bits(k: ir.Builder, mask: ir.Expr) -> ir.Expr:
    """As `ir.to_bits`, which would take the lanes out one by one."""
    weights = (ir.Const(1 << lane, ir.Type(_S32)) for lane in range(mask.type.lanes))
    bits = k.let("bits", ir.select(mask, ir.vector(*weights), 0))
    while half := bits.type.lanes // 2:
        low, high = (ir.shuffle(bits, *range(first, first + half)) for first in (0, half))
        bits = k.let("bits", low | high)
    return bits


class RowHeap:
    """Writes the selection in the row at `outer` and `inner`."""

    def __init__(self, k: ir.Builder, variant: TopKVariant, outer: ir.Expr, inner: ir.Expr) -> None:
        self.k = k
        self.variant = variant
        self.size = k.argument("k", low=1)
        self.rows: dict[str, tuple[ir.Buffer, ir.Expr, ir.Expr]] = {}
        for access in (variant.src, variant.dst, variant.indices):
            buffer, strides = access.bind(k)
            first = k.let("first", outer * strides[0] + inner * strides[2])
            self.rows[access.name] = buffer, first, strides[1]

    def select(self, lanes: int) -> None:
        self._fill()
        self._scan(lanes)
        self._sort()

    def _fill(self) -> None:
        """With the row's first elements."""
        with self.k.loop("filled", self.size) as filled:
            place = self.k.let("place", self.size - 1 - filled)
            self._sink(self._entry(place), place, self.size)

    def _scan(self, lanes: int) -> None:
        """Few elements beat the root, so a whole vector of them is tested at once."""
        k, length = self.k, self.k.argument("length")
        worst = k.mutable("worst", self._key_of(self._load("indices", 0)))

        def offer(index: ir.Expr) -> None:
            with k.when(self._key_at(index) > worst):  # a tie goes to the earlier element
                self._sink(self._entry(index), ir.index(0), self.size)
                k.assign(worst, self._key_of(self._load("indices", 0)))

        if lanes == 1:
            with k.loop("index", length, self.size) as index:
                offer(index)
            return
        with k.loop("x", length, self.size, lanes) as x:
            pending = k.mutable("pending", ir.Const(0, ir.Type(_S32)))
            with k.when(x + lanes <= length):
                beats = k.let("beats", self._key_at(x, lanes) > worst)
                with k.when(ir.call("any", beats, returns=ir.TRUE.type)):
                    k.assign(pending, _lane_bits(k, beats))
            with k.otherwise():
                rest = (length - x, ir.index(lanes))
                k.assign(pending, ir.call("dn_low_bits", *rest, returns=pending.type))
            with k.repeat_while(ir.unequal(pending, 0)):
                later = k.let("later", pending & (pending - 1))
                lane = k.let("lane", ir.call("popcount", pending - later - 1))
                offer(k.let("index", x + lane))
                k.assign(pending, later)

    def _sort(self) -> None:
        """Each root in turn gives the result at the place that the heap no longer needs."""
        k = self.k
        with k.loop("taken", self.size) as taken:
            last = k.let("last", self.size - 1 - taken)
            index = k.let("index", self._index_of(self._load("indices", 0)))
            self._sink(self._load("indices", last), ir.index(0), last)
            self._store("indices", last, index)
            self._store("dst", last, self._load("src", index))

    def _sink(self, entry: ir.Expr, start: ir.Expr, size: ir.Expr) -> None:
        """Stores the entry at `start` or below it. The children on its way move up."""
        k = self.k
        hole, child = k.mutable("hole", start), k.mutable("child", 2 * start + 1)
        with k.repeat_while(child < size):
            left = self._load("indices", child)
            right = self._load("indices", ir.minimum(child + 1, size - 1))
            # A branch here would be mispredicted half of the time.
            k.assign(child, child + ir.cast(self._is_worse(right, left), _S64))
            worse = ir.minimum(left, right) if self.variant.is_packed else None
            worse = self._load("indices", child) if worse is None else k.let("worse", worse)
            with k.when(self._is_worse(worse, entry)):
                self._store("indices", hole, worse)
                k.assign(hole, child)
                k.assign(child, 2 * hole + 1)
            with k.otherwise():
                k.assign(child, size)
        self._store("indices", hole, entry)

    def _entry(self, index: ir.Expr) -> ir.Expr:
        if not self.variant.is_packed:
            return index
        key = self.k.let("high", ir.cast(self._key_at(index), _S64) * _INDICES)
        return self.k.let("entry", key | (_INDICES - 1 - index))

    def _index_of(self, entry: ir.Expr) -> ir.Expr:
        return _INDICES - 1 - (entry & (_INDICES - 1)) if self.variant.is_packed else entry

    def _key_of(self, entry: ir.Expr) -> ir.Expr:
        if not self.variant.is_packed:
            return self._key_at(entry)
        return ir.shuffle(ir.bitcast(entry, ir.Type(_S32, 2)), 1)

    def _is_worse(self, a: ir.Expr, b: ir.Expr) -> ir.Expr:
        if self.variant.is_packed:
            return a < b
        a_key, b_key = self._key_at(a), self._key_at(b)
        return (a_key < b_key) | (ir.equal(a_key, b_key) & (a > b))

    def _key_at(self, index: ir.Expr, lanes: int = 1) -> ir.Expr:
        return self.variant.key(self.k, self._load("src", index, lanes))

    def _load(self, name: str, place: ir.Value, lanes: int = 1) -> ir.Expr:
        buffer, first, stride = self.rows[name]
        return self.k.let("loaded", ir.load(buffer, first + place * stride, lanes, stride))

    def _store(self, name: str, place: ir.Expr, value: ir.Expr) -> None:
        buffer, first, stride = self.rows[name]
        self.k.store(buffer, first + place * stride, value)
