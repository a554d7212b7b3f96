"""Judges each tile's source by the rule of `codegen/_outliers.py`.

The source's transform also finds the tile's peak. Then a few *anchors* are tested: elements chosen
so that every window holds one. If each anchor is near the peak, as in nearly all tiles, the tile is
accurate. Only the other tiles are read a second time.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable

from ....ir import _dsl as ir
from ..._bilinear import Form
from ..._outliers import FLOAT_OCTAVES, SCALED_OCTAVES, least_near, magnitude
from ..shared import jobs
from ..shared.across_lanes import across_lanes
from .tile_transform import Reader
from .tiles import TileBlock, WinogradVariant

_ANCHOR_CHANNELS = 16  # enough to nearly always hold a value near the peak, even after a ReLU
_NEAR = 8  # bits, which is more than a row has results
_S32 = ir.Type(ir.Scalar.S32)

# The flags of a tile, in the order in which `_judge_windows` gives them.
_HAS_ZERO_WINDOWS, _IS_SPOILED = 1, 2


def scratch_layout(variant: WinogradVariant, block: int) -> dict[str, int]:
    return {"verdicts_size": block * (math.prod(variant.results[:-1]) + 1)}


class Verdict:
    """What was found of a block's tile: a word for each row of results, and then its flags."""

    def __init__(self, block: TileBlock, number: ir.Expr) -> None:
        k = self._k = block.k
        self._rows = block.variant.results[:-1]
        self._buffer = k.buffer("verdicts", _S32.scalar)
        count = math.prod(self._rows)
        self._start = block.worker * k.argument("verdicts_size") + number * (count + 1)
        self._flags_at = self._start + count

    @property
    def is_spoiled(self) -> ir.Expr:
        """Whether the tile must be summed directly."""
        return ir.unequal(ir.load(self._buffer, self._flags_at) & _IS_SPOILED, 0)

    @property
    def has_zero_windows(self) -> ir.Expr:
        return ir.unequal(ir.load(self._buffer, self._flags_at) & _HAS_ZERO_WINDOWS, 0)

    def zero_windows(self, row: list[ir.Expr]) -> ir.Expr:
        """Bit i is set if the window of the row's result i is all 0.

        Only a tile that has zero windows has these words.
        """
        return ir.load(self._buffer, self._start + jobs.flatten(row, self._rows))

    def set_zero_windows(self, row: list[ir.Expr], bits: ir.Expr) -> None:
        self._k.store(self._buffer, self._start + jobs.flatten(row, self._rows), bits)

    def set_flags(self, flags: ir.Expr) -> None:
        self._k.store(self._buffer, self._flags_at, flags)


class TileJudge:
    """For one tile. All that its transform reads must pass `watch`, before `judge` is called."""

    def __init__(self, block: TileBlock, read: Reader) -> None:
        self._block = block
        self._k = block.k
        self.read = read
        self._zero = ir.Const(0, ir.Type(_S32.scalar, block.variant.tile.lanes))
        self._peaks = block.k.mutable("peaks", self._zero)

    def watch(self, value: ir.Expr) -> ir.Expr:
        value = self._k.let("x", value)
        self._k.assign(self._peaks, ir.maximum(self._peaks, magnitude(value)))
        return value

    def judge(self, corner: list[ir.Expr], verdict: Verdict) -> None:
        """Only the windows of results within the array count."""
        k = self._k
        variant = self._block.variant
        peak = k.let("peak", across_lanes(k, self._peaks, ir.maximum))
        near = k.let("near", least_near(peak, SCALED_OCTAVES if variant.pairs else FLOAT_OCTAVES))
        counts = [k.let("count", count) for count in self._block.results_within(corner)]
        channels = k.let("channels", ir.minimum(k.argument("in_channels"), _ANCHOR_CHANNELS))
        anchors = list(itertools.product(*map(_anchors, variant.forms, counts)))
        largest = self._largest([list(anchor) for anchor in anchors], channels)
        is_clear = ir.all_of(_any(each >= near) for each in largest)
        verdict.set_flags(ir.Const(0, _S32))
        with k.when(~is_clear & (peak > 0)):
            self._judge_windows(near, counts, verdict)

    def _largest(self, elements: list[list[ir.Expr]], channels: ir.Expr) -> list[ir.Var]:
        """For each of these elements, its largest magnitudes lane by lane."""
        k = self._k
        largest = [k.mutable("largest", self._zero) for _ in elements]
        with k.group(ir.MASK_GROUP), k.loop("c", channels, step=self._zero.type.lanes) as c:
            for each, element in zip(largest, elements, strict=True):
                k.assign(each, ir.maximum(each, magnitude(self.read(element, c))))
        return largest

    def _judge_windows(self, near: ir.Expr, counts: list[ir.Expr], verdict: Verdict) -> None:
        """A row of windows is one word, so that nothing here branches on the data.

        Bit i is set if window i holds a value other than 0, and bit `_NEAR + i` if that is near
        the peak.
        """
        k = self._k
        *outer, last = self._block.variant.forms
        spans = [form.span for form in outer]
        words = k.allocate("words", _S32.scalar, math.prod(spans))
        with k.loops("row", spans) as row:
            elements = [[*row, ir.index(i)] for i in range(last.span)]
            lanes = []
            for i, x in enumerate(self._largest(elements, k.argument("in_channels"))):
                bits = ir.Const(_windows_holding(last, i), x.type)
                lanes += [ir.select(x > 0, bits, 0), ir.select(x >= near, bits * 2**_NEAR, 0)]
            k.store(words, jobs.flatten(row, spans), across_lanes(k, _union(lanes), operator.or_))
        within = k.let("within", _word([counts[-1] > i for i in range(last.results)]))
        flags = k.mutable("flags", ir.Const(0, _S32))
        with k.loops("row", counts[:-1]) as row:
            first = jobs.flatten([r * f.stride for r, f in zip(row, outer, strict=True)], spans)
            taps = itertools.product(*(range(form.taps) for form in outer))
            word = k.let(
                "word", _union(ir.load(words, first + jobs.flatten(t, spans)) for t in taps)
            )
            nonzero = k.let("nonzero", word & within)
            is_spoiled = nonzero > (word // 2**_NEAR & within)
            verdict.set_zero_windows(row, within - nonzero)
            k.assign(flags, flags | _word([nonzero < within, is_spoiled]))
        verdict.set_flags(flags)


def _windows_holding(form: Form, element: int) -> int:
    """Along one axis, a bit for each result whose window holds that element."""
    return sum(1 << r for r in range(form.results) if 0 <= element - r * form.stride < form.taps)


def _word(conditions: list[ir.Expr]) -> ir.Expr:
    """Bit i is set where condition i holds."""
    return _union(ir.select(each, ir.Const(1 << i, _S32), 0) for i, each in enumerate(conditions))


def _union(words: Iterable[ir.Expr]) -> ir.Expr:
    return functools.reduce(operator.or_, words)


def _anchors(form: Form, count: ir.Expr) -> list[ir.Expr]:
    """Along one axis, elements of which each of the first `count` windows holds one.

    Each is the first element of some window, and so also lies in the few windows before that one.
    """
    sharing = (form.taps - 1) // form.stride + 1
    lasts = range(sharing - 1, form.results + sharing - 1, sharing)
    return [ir.minimum(last, count - 1) * form.stride for last in lasts]


def _any(mask: ir.Expr) -> ir.Expr:
    return ir.unequal(ir.to_bits(mask), 0)
