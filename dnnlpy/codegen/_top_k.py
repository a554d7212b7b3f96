"""The best k elements of one row, by a heap. The CPU's and the GPU's kernels share this.

Elements are compared by *keys*: signed integers, of which the larger is the better. The heap lies
in the row's own part of the result "indices", and has the worst of its *entries* at the root. An
entry holds a 32-bit key and an index in one int64, or where these do not fit, only the index.
"""

import math
import operator
from collections.abc import Callable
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
_GROUPS = 1024  # into which a long row is dealt, to find a floor for its best keys
_LEAST_FOR_FLOOR = 64  # a smaller heap changes too seldom to repay another pass over the row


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
    return _folded(k, operator.or_, k.let("bits", ir.select(mask, ir.vector(*weights), 0)))


def _folded(k: ir.Builder, combine: Callable[..., ir.Expr], x: ir.Expr) -> ir.Expr:
    """All the lanes, combined into one."""
    while half := x.type.lanes // 2:
        low, high = (ir.shuffle(x, *range(first, first + half)) for first in (0, half))
        x = k.let("folded", combine(low, high))
    return x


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
        floor = self._floor(lanes) if lanes > 1 and self.variant.is_packed else None

        def to_beat() -> ir.Expr:
            root = self._key_of(self._load("indices", 0))
            return root if floor is None else ir.maximum(root, floor)

        worst = k.mutable("worst", to_beat())

        def offer(index: ir.Expr) -> None:
            with k.when(self._key_at(index) > worst):  # a tie goes to the earlier element
                self._sink(self._entry(index), ir.index(0), self.size)
                k.assign(worst, to_beat())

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

    def _floor(self, lanes: int) -> ir.Expr:
        """A key that only elements of no interest fail to exceed. It keeps most out of the heap.

        If the best keys of k groups exceed it, so do k elements. It is found bit by bit.
        """
        k, length, words = self.k, self.k.argument("length"), ir.Type(_S32, lanes)
        floor = k.mutable("floor", _S32.limits[0])
        suits = (self.size >= _LEAST_FOR_FLOOR) & (2 * self.size <= _GROUPS)
        with k.when(suits & (length >= 2 * _GROUPS)):
            best = k.allocate("best", _S32, _GROUPS)
            with k.loop("x", _GROUPS, step=lanes) as x:
                k.store(best, x, self._key_at(x, lanes))
            with k.loop("x", length & -lanes, _GROUPS, lanes) as x:
                group = k.let("group", x % _GROUPS)
                k.store(
                    best, group, ir.maximum(ir.load(best, group, lanes), self._key_at(x, lanes))
                )
            step = k.mutable("step", 2**31)
            with k.repeat_while(step > 0):
                trial = k.let("trial", ir.cast(floor + step, _S32))
                counts = k.mutable("counts", ir.Const(0, words))
                with k.loop("x", _GROUPS, step=lanes, unroll=2) as x:
                    k.assign(counts, counts + ir.cast(ir.load(best, x, lanes) > trial, _S32))
                is_passed = _folded(k, operator.add, counts) >= self.size
                k.assign(floor, ir.select(is_passed, floor + step, floor))
                k.assign(step, step // 2)
        return k.let("floor", ir.cast(floor, _S32))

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
