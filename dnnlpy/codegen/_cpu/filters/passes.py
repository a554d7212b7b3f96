"""The passes of a separable filter: across staged rows, and along one."""

from collections.abc import Callable

from ....ir import _dsl as ir
from .stage import FilterStage

RADIX = 4
MAX_DIRECT_TAPS = 7  # a longer box is built from levels
_MAX_TERMS = 64  # enough for a window of 2^31


def _correlated(
    stage: FilterStage, name: str, start: ir.Expr, offset: Callable[[ir.Expr], ir.Expr]
) -> list[ir.Var]:
    """One block of weighted sums along the axis `name`. A tap lies at `start + offset(tap)`."""
    k = stage.k
    size = stage.windows[name].size
    start = k.let("start", start)

    def at(tap: ir.Expr) -> ir.Expr:
        return k.let("at", start + offset(tap))

    first = k.let("middle", size // 2) if stage.variant.is_folded else ir.index(0)
    totals = stage.totals(at(first), stage.weight(name, first))
    if not stage.variant.is_folded:
        with k.loop("tap", size, 1) as tap:
            stage.add(totals, at(tap), stage.weight(name, tap))
        return totals
    symmetry = k.argument(f"{name}_symmetry", stage.math.work)
    with k.loop("tap", first) as tap:
        weight = stage.weight(name, tap)
        pairs = zip(stage.load(at(tap)), stage.load(at(size - 1 - tap)), strict=True)
        for total, (near, far) in zip(totals, pairs, strict=True):
            k.assign(total, stage.math.combined(total, ir.fma(symmetry, far, near), weight))
    return totals


class Ring:
    """The latest rows along y, or planes along z: as many as a window holds, each in a slot.

    Without weights it takes three operations a result for a window of any length, by van Herk's
    method. The axis is cut into runs as long as the window. A window is then the end of one run,
    whose slots have been turned into totals up to its end, and the start of the next, whose total
    so far is kept after the last slot. Nothing is subtracted, so an element reaches only the
    results of its own windows.
    """

    def __init__(self, stage: FilterStage, name: str, first: ir.Expr, slot_size: ir.Expr) -> None:
        k = stage.k
        self.stage = stage
        self.name = name
        self.size = stage.windows[name].size
        self.slot_size = k.let("slot_size", slot_size)
        self.start = k.let("ring", stage.region(f"{name}_ring"))
        self.end = k.let("ring_end", self.start + self.size * self.slot_size)
        # Runs start at fixed places of the axis, so that no sum depends on the tiles.
        slot = (first + k.argument(f"{name}_phase")) % self.size
        self.newest = k.mutable("newest", self.start + slot * self.slot_size)

    def after(self, slot: ir.Expr) -> ir.Expr:
        following = slot + self.slot_size
        return ir.select(ir.equal(following, self.end), self.start, following)

    def advance(self) -> None:
        self.stage.k.assign(self.newest, self.after(self.newest))

    def filter(self, row: ir.Value, length: ir.Expr, is_full: ir.Expr, to: ir.Expr) -> None:
        """Takes in the row at offset `row` of the newest slot.

        If the ring `is_full`, the result of the window that ends there is left at `to`.
        """
        if self.stage.math.weights is None:
            self._scan(row, length, to)
            return
        with self.stage.k.when(is_full):
            self._correlate(row, length, to)

    def _correlate(self, row: ir.Value, length: ir.Expr, to: ir.Expr) -> None:
        stage = self.stage
        k = stage.k
        oldest = k.let("oldest", self.after(self.newest))
        to = k.let("to", to)
        span = k.let("span", self.end - self.start)

        def slot(tap: ir.Expr) -> ir.Expr:
            place = oldest + tap * self.slot_size
            return ir.select(place < self.end, place, place - span)

        with stage.each_block(length) as x:
            stage.store(to + x, _correlated(stage, self.name, row + x, slot))

    def _scan(self, row: ir.Value, length: ir.Expr, to: ir.Expr) -> None:
        stage = self.stage
        k = stage.k
        neutral = stage.region("neutral")
        newest = k.let("newest", self.newest + row)
        running = k.let("running", self.end + row)
        ends_run = k.let("ends_run", ir.equal(newest + self.slot_size, running))
        so_far = k.let("so_far", ir.select(ir.equal(self.newest, self.start), neutral, running))
        run_before = k.let("run_before", ir.select(ends_run, neutral, newest + self.slot_size))
        to = k.let("to", to)
        with stage.each_block(length) as x:
            totals = stage.totals(so_far + x)
            stage.add(totals, newest + x)
            stage.store(running + x, totals)
            stage.add(totals, run_before + x)
            stage.store(to + x, totals)
        with k.when(ends_run), k.loop("back", self.size - 1, 1) as back:
            slot = k.let("slot", newest - back * self.slot_size)
            with stage.each_block(length) as x:
                totals = stage.totals(slot + x)
                stage.add(totals, slot + self.slot_size + x)
                stage.store(slot + x, totals)


def levels_for(size: int) -> int:
    """How many levels `AlongRow` builds for a box of this length."""
    return 0 if size <= MAX_DIRECT_TAPS else 1 + levels_for(size // RADIX)


class AlongRow:
    """The pass along x, over the staged row "line".

    Without weights, the cost grows only with the logarithm of the window's length. Each level is a
    row of totals of RADIX windows of the level below, and the whole window is a few terms from each
    level.
    """

    def __init__(self, stage: FilterStage) -> None:
        k = stage.k
        self.stage = stage
        self.line = k.let("line", stage.region("line"))
        if stage.math.weights is not None:
            return
        self.terms = k.allocate("terms", ir.Scalar.S64, _MAX_TERMS)
        self.count = k.mutable("count", 0)
        self.levels = k.argument("levels", low=0)
        left = k.mutable("left", stage.windows["x"].size)  # windows of this level
        spacing = k.mutable("spacing", stage.channels)
        with k.loop("level", self.levels + 1) as level:
            taken = k.let("taken", ir.select(level < self.levels, left % RADIX, left))
            with k.loop("term", left, left - taken) as term:
                k.store(self.terms, self.count, self._level(level) + term * spacing)
                k.assign(self.count, self.count + 1)
            k.assign(left, left // RADIX)
            k.assign(spacing, spacing * RADIX)

    def _level(self, level: ir.Expr) -> ir.Expr:
        return self.line + ir.select(ir.equal(level, 0), self.stage.skew, level * self.stage.pitch)

    def build_levels(self, length: ir.Expr) -> None:
        """`length` is that of the line, without its skew."""
        stage = self.stage
        k = stage.k
        if stage.math.weights is not None:
            return
        spacing = k.mutable("spacing", stage.channels)
        with k.loop("level", self.levels) as level:
            below = k.let("below", self._level(level))
            with stage.each_block(length - RADIX * spacing + stage.channels) as x:
                totals = stage.totals(below + x)
                for term in range(1, RADIX):
                    stage.add(totals, below + term * spacing + x)
                stage.store(self._level(level + 1) + x, totals)
            k.assign(spacing, spacing * RADIX)

    def totals(self, x: ir.Expr) -> list[ir.Var]:
        """The block of results from `x` on."""
        stage = self.stage
        k = stage.k
        if stage.math.weights is None:
            totals = stage.totals(ir.load(self.terms, 0) + x)
            with k.loop("term", self.count, 1) as term:
                stage.add(totals, k.let("term", ir.load(self.terms, term) + x))
            return totals
        return _correlated(stage, "x", self.line + stage.skew + x, lambda tap: tap * stage.channels)
