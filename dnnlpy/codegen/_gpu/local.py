"""The portable tile: a work-group stages both matrices in local memory. OpenCL C 1.2 suffices."""

from ...ir import _dsl as ir
from .._plan import ceil_div
from .operands import TileWalk, load_aligned, multiply_add
from .tiling import RUN, USUAL_SUMS

_NEIGHBOURS = 8  # work-items side by side, whose stores fill 128 bytes of floats
_BANKS = 32  # of local memory


def local_tile(walk: TileWalk, item: ir.Expr) -> None:
    """Each step loads the next slices, multiplies the present ones, then swaps them."""
    k = walk.k
    tiling = walk.layout.tiling
    scalar = walk.layout.arithmetic.sums
    stage = _LocalStager(walk, item)
    across = tiling.columns // tiling.item_columns
    down = tiling.rows // tiling.item_rows
    x, y = _corner(k, item, across, down)
    columns: list[ir.Value] = [x + i * across * RUN for i in range(tiling.item_columns // RUN)]
    rows = [y + i * down * RUN for i in range(tiling.item_rows // RUN)]
    zero = ir.Const(0, ir.Type(scalar, RUN))
    sums = [[k.mutable("sum", zero) for _ in columns] for _ in range(tiling.item_rows)]
    long_sums = walk.long_sums(sums)

    start, stop = (k.let("edge", edge) for edge in walk.span())
    half = k.mutable("half", 0)
    with k.loop("at", stop + tiling.depth, start, tiling.depth) as at:
        with k.when(at < stop), k.group(ir.MASK_GROUP):
            stage.fetch(at)
        with k.when(at > start):
            if walk.layout.long:
                present = at - tiling.depth
                place = (
                    (ir.Const(0, at.type), present) if walk.layout.folded else walk.split(present)
                )
                long_sums.carry(walk.begins_block(*place))
            left_at, right_at = (k.let("slice", base) for base in stage.bases(1 - half))
            with k.loop("i", tiling.depth, unroll=tiling.depth) as i:
                left_row = left_at + stage.line(i)
                right_row = right_at + i * tiling.columns
                a = [k.let("a", ir.load(stage.left, left_row + row, RUN)) for row in rows]
                b = [k.let("b", ir.load(stage.right, right_row + col, RUN)) for col in columns]
                b = [k.let("b", stage.swapped(vector)) for vector in b]
                for r, row_sums in enumerate(sums):
                    for right, total in zip(b, row_sums, strict=True):
                        left = ir.shuffle(a[r // RUN], r % RUN)
                        k.assign(total, multiply_add(left, right, total))
        stage.keep(half)
        k.run("dn_barrier")
        k.assign(half, 1 - half)

    long_sums.finish()
    for r, row_sums in enumerate(sums):
        walk.store(rows[r // RUN] + r % RUN, columns, row_sums)


def _corner(k: ir.Builder, item: ir.Expr, across: int, down: int) -> tuple[ir.Expr, ir.Expr]:
    """A work-item's first column and row.

    Neighbours take two rows in turn, and pairs lie side by side. Then each vector that a work-item
    reads from local memory is also read by one of the next two, and such reads are merged.
    """
    near = min(across, _NEIGHBOURS)
    pair = 2 - down % 2
    x = item // pair % near + item // (near * down) * near
    y = item // (pair * near) % (down // pair) * pair + item % pair
    return k.let("x", x * RUN), k.let("y", y * RUN)


class _LocalStager:
    """Moves slices from global memory through registers into one half of local memory."""

    def __init__(self, walk: TileWalk, item: ir.Expr) -> None:
        k = walk.k
        tiling = walk.layout.tiling
        scalar = walk.layout.arithmetic.sums
        self.walk = walk
        self.pitch = tiling.rows
        self.skew = _BANKS * RUN // tiling.depth  # spreads the transposing stores over the banks
        self.left = k.allocate("left", scalar, 2 * (tiling.depth * self.pitch + _BANKS), "local")
        self.right = k.allocate("right", scalar, 2 * tiling.depth * tiling.columns, "local")

        def share(first: ir.Expr, step: int, count: int) -> list[tuple[ir.Expr, ir.Expr, ir.Var]]:
            """This item's places among `count`, whether each exists, and a register for it."""
            places = [first + i * step for i in range(ceil_div(count, step))]
            zero = ir.Const(0, ir.Type(scalar, RUN))
            return [
                (at, at < count if count % step else ir.TRUE, k.mutable("staged", zero))
                for at in places
            ]

        runs = tiling.depth // RUN
        self.run = k.let("run", item % runs * RUN)
        self.rows = share(k.let("row", item // runs), tiling.items // runs, tiling.rows)
        self.loaders = [walk.operands.loader(walk.clamped(row)) for row, _, _ in self.rows]
        self.panel = share(item * RUN, tiling.items * RUN, tiling.depth * tiling.columns)

    def line(self, i: ir.Expr) -> ir.Expr:
        """Where the left slice holds element i of each row."""
        return i * self.pitch + i // RUN * self.skew

    def swapped(self, weights: ir.Expr) -> ir.Expr:
        """A large tile's weights lie in local memory with their neighbours swapped.

        NVIDIA's registers form two banks, the even and the odd. Vectors of sums and of weights both
        begin at even registers, so each product would otherwise read one bank twice. The swap takes
        a few registers, which in a smaller tile would cost a whole work-group on each core.
        """
        is_large = self.walk.layout.tiling.item_sums > USUAL_SUMS
        return ir.shuffle(weights, 1, 0, 3, 2) if is_large else weights

    def bases(self, half: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        return half * (self.left.size // 2), half * (self.right.size // 2)

    def fetch(self, at: ir.Expr) -> None:
        walk = self.walk
        if walk.layout.folded:
            term, inner = walk.split(at + self.run)
            packed, panel = walk.packed(ir.Const(0, at.type), at)
        else:
            term, inner = walk.split(at)
            packed, panel = walk.packed(term, inner)
            inner = walk.k.let("inner", inner + self.run)
        for loader, (_, _, staged) in zip(self.loaders, self.rows, strict=True):
            walk.k.assign(staged, walk.load(loader, term, inner, RUN))
        for place, exists, staged in self.panel:
            with walk.k.when(exists):
                walk.k.assign(staged, load_aligned(packed, panel + place, RUN))

    def keep(self, half: ir.Expr) -> None:
        k = self.walk.k
        left_at, right_at = self.bases(half)
        for row, exists, staged in self.rows:
            for lane in range(RUN):
                at = left_at + self.line(self.run) + lane * self.pitch + row
                k.store(self.left, at, ir.shuffle(staged, lane), mask=exists)
        for place, exists, staged in self.panel:
            k.store(self.right, right_at + place, self.swapped(staged), mask=exists)
