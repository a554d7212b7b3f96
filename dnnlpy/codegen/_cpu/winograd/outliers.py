"""Judges each tile's source by the rule of `codegen/_outliers.py`.

The source's transform finds the tile's peak on its way. A few anchors, which are elements such that
every window holds one, then clear nearly all tiles. Only the others are read a second time.
"""

import itertools
import math

from ....ir import _dsl as ir
from ..._bilinear import Form
from ..._outliers import FLOAT_OCTAVES, SCALED_OCTAVES, least_near, magnitude
from ..shared import jobs
from .tile_transform import Reader, across_lanes
from .tiles import TileBlock, WinogradVariant

_ANCHOR_CHANNELS = 32  # so many nearly always hold a value near the peak, even after a ReLU
_S32 = ir.Type(ir.Scalar.S32)

# What an element or a window holds. These are flags, so that a tile's can be joined.
_ZEROS, _SMALL, _NEAR_PEAK = 1, 2, 4


def scratch_layout(variant: WinogradVariant, block: int) -> dict[str, int]:
    return {"verdicts_size": block * (math.prod(variant.results) + 1)}


class Verdict:
    """What the windows of a block's tile hold: a word for each result, then one for them all."""

    def __init__(self, block: TileBlock, number: ir.Expr) -> None:
        k = self._k = block.k
        self._results = block.variant.results
        self._buffer = k.buffer("verdicts", _S32.scalar)
        count = math.prod(self._results)
        self._start = block.worker * k.argument("verdicts_size") + number * (count + 1)
        self._whole = self._start + count

    @property
    def is_spoiled(self) -> ir.Expr:
        """Whether the tile must be summed directly."""
        return ir.unequal(ir.load(self._buffer, self._whole) & _SMALL, 0)

    @property
    def has_zero_windows(self) -> ir.Expr:
        return ir.unequal(ir.load(self._buffer, self._whole) & _ZEROS, 0)

    def is_zero(self, result: list[ir.Expr]) -> ir.Expr:
        """Only for a tile that has zero windows, and a result within the array."""
        return ir.equal(ir.load(self._buffer, self._at(result)), _ZEROS)

    def set_window(self, result: list[ir.Expr], holds: ir.Expr) -> None:
        self._k.store(self._buffer, self._at(result), holds)

    def set_tile(self, holds: ir.Expr) -> None:
        self._k.store(self._buffer, self._whole, holds)

    def _at(self, result: list[ir.Expr]) -> ir.Expr:
        return self._start + jobs.flatten(result, self._results)


class TileJudge:
    """For one tile. Its source's transform must read through `watch`, before `judge` is called."""

    def __init__(self, block: TileBlock, read: Reader) -> None:
        self._block = block
        self._k = block.k
        self._read = read
        self._zero = ir.Const(0, ir.Type(_S32.scalar, block.variant.tile.lanes))
        self._peaks = block.k.mutable("peaks", self._zero)

    def watch(self, element: list[ir.Expr], channel: ir.Expr) -> ir.Expr:
        value = self._k.let("x", self._read(element, channel))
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
        verdict.set_tile(ir.Const(_NEAR_PEAK, _S32))
        with k.when(~is_clear & (peak > 0)):
            self._judge_windows(near, counts, verdict)

    def _largest(self, elements: list[list[ir.Expr]], channels: ir.Expr) -> list[ir.Var]:
        """For each of these elements, its largest magnitudes lane by lane."""
        k = self._k
        largest = [k.mutable("largest", self._zero) for _ in elements]
        with k.group(ir.MASK_GROUP), k.loop("c", channels, step=self._zero.type.lanes) as c:
            for each, element in zip(largest, elements, strict=True):
                k.assign(each, ir.maximum(each, magnitude(self._read(element, c))))
        return largest

    def _judge_windows(self, near: ir.Expr, counts: list[ir.Expr], verdict: Verdict) -> None:
        k = self._k
        forms = self._block.variant.forms
        spans = [form.span for form in forms]
        holds = k.allocate("holds", _S32.scalar, math.prod(spans))
        with k.loops("element", spans) as element:
            (largest,) = self._largest([element], k.argument("in_channels"))
            below = ir.select(_any(largest > 0), ir.Const(_SMALL, _S32), _ZEROS)
            kind = ir.select(_any(largest >= near), _NEAR_PEAK, below)
            k.store(holds, jobs.flatten(element, spans), kind)
        tile = k.mutable("tile", ir.Const(0, _S32))
        with k.loops("result", counts) as result:
            first = [r * form.stride for r, form in zip(result, forms, strict=True)]
            start = k.let("start", jobs.flatten(first, spans))
            window = k.mutable("window", ir.Const(_ZEROS, _S32))
            with k.loops("tap", [form.taps for form in forms]) as tap:
                kind = ir.load(holds, start + jobs.flatten(tap, spans))
                k.assign(window, ir.maximum(window, kind))
            verdict.set_window(result, window)
            k.assign(tile, tile | window)
        verdict.set_tile(tile)


def _anchors(form: Form, count: ir.Expr) -> list[ir.Expr]:
    """Along one axis, elements of which each of the first `count` windows holds one.

    Each is the first element of some window, and so also lies in the few windows before that one.
    """
    sharing = (form.taps - 1) // form.stride + 1
    lasts = range(sharing - 1, form.results + sharing - 1, sharing)
    return [ir.minimum(last, count - 1) * form.stride for last in lasts]


def _any(mask: ir.Expr) -> ir.Expr:
    return ir.unequal(ir.to_bits(mask), 0)
